"""A chat model's predictions: the `answer` that greedy decoding gives, and whether the model has `finished` it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from engine import log, models
from engine.data.index import Builder, Rows, encode
from engine.data.values import BadRow
from engine.errors import UserError
from engine.models import generation
from engine.sft import questions
from engine.sft import rows as chat_rows
from engine.sft.format import ChatFormat, saved_templates
from engine.sft.options import Chat
from engine.sft.rows import Row
from engine.sft.stopping import stop_at_every_end

from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

_MAX_NEW_TOKENS = 512
_ANY_LENGTH = 1 << 20  # of a model that has no limit to its positions


class Predictor:
    """For a checkpoint of lora_sft.py, or any causal LM."""

    names = chat_rows.NAMES

    def __init__(
        self, checkpoint: str, max_new_tokens: int | None = None, parse_special_tokens: bool = False, **loading: Any
    ) -> None:
        saved = models.open_checkpoint(checkpoint, models.Inference, fast=False, **loading)
        is_prompt = saved.adapter and saved.adapter.config.is_prompt_learning
        if is_prompt or not saved.generates:
            raise UserError(f"{checkpoint} is no causal LM: for a reranker or an embedder, give --task")
        as_trained = Chat(
            day=saved.trained_with.get("day"),
            parse_special_tokens=parse_special_tokens or saved.trained_with.get("parse_special_tokens", False),
        )
        self.saved = saved
        self.chat = ChatFormat(saved.source.tokenizer, as_trained, saved_templates(saved.folder))
        self.positions = saved.source.max_length(None, _ANY_LENGTH)
        self.max_new_tokens = max_new_tokens or _MAX_NEW_TOKENS

    def unanswered(self, record: dict[str, Any]) -> tuple[str, Row]:
        """The name of the record's format, and a row that holds what is asked."""
        return questions.unanswered(record)

    def read(self, record: dict[str, Any] | list[Any], place: str, builder: Builder) -> list[int]:
        """The prompt's token ids."""
        name, row = self.unanswered(chat_rows.name_columns(record) if isinstance(record, list) else record)
        question = questions.question(name, row, self.chat)
        builder.recognised(place.rpartition(":")[0], question.format)
        for doubt in questions.doubts(question, record, self.chat):
            if doubt.kind not in self.saved.trained_with.get("accept", ()):  # what the run accepted is not asked again
                builder.doubt_file(place.rpartition(":")[0], doubt)
        encode(question.text)  # which refuses what is not valid text
        text, _ = self.chat.tokenizer.clip(question.text, self.positions)
        ids, _ = self.chat.tokenizer.markup(text)
        if len(ids) >= self.positions:
            raise BadRow(f"the prompt leaves no room for an answer within the model's {self.positions:,} positions")
        return ids

    def _load(self) -> PreTrainedModel:
        """The model with its adapter in place. Of its own settings for generation it keeps only where to stop."""
        saved = self.saved
        model = models.base(saved.load(lambda source: models.load(source, saved.cfg, AutoModelForCausalLM)))
        model.generation_config = GenerationConfig(eos_token_id=model.generation_config.eos_token_id)
        stop_at_every_end(model, self.chat)
        return model

    def _room(self, prompt: list[int]) -> int:
        """How long its answer may be."""
        return min(self.max_new_tokens, self.positions - len(prompt))

    def _batches(self, prompts: Sequence[list[int]]) -> Iterator[list[list[int]]]:
        """Neighbours that have the same room, and that fit the token budget when they have used it all."""
        batch: list[list[int]] = []
        for prompt in prompts:
            longest = max(map(len, [*batch, prompt])) + self._room(prompt)
            fits = (len(batch) + 1) * longest <= self.saved.token_budget(on_cpu=4096)
            if batch and not (fits and self._room(prompt) == self._room(batch[0])):
                yield batch
                batch = []
            batch.append(prompt)
        yield batch

    def _generate(self, model: PreTrainedModel, prompts: list[list[int]]) -> Iterator[dict[str, Any]]:
        for prompt, (answer,) in zip(prompts, generation.sample(model, prompts, self._room(prompts[0])), strict=True):
            yield {"answer": questions.answer_text(self.chat, prompt, answer), "finished": answer.finished}

    def predict(self, inputs: Sequence[Any], rows: Rows) -> Iterator[dict[str, Any]]:
        """An answer's reasoning and tool calls are in it as the model wrote them."""
        model = self._load()
        unfinished = 0
        with closing(log.Progress("answering", len(inputs))) as progress:
            for batch in self._batches(inputs):
                for prediction in self._generate(model, batch):
                    unfinished += not prediction["finished"]
                    yield prediction
                progress.advance(len(batch))
        if unfinished:
            log.warn(f"--max-new-tokens {self.max_new_tokens} cut off {log.counted(unfinished, 'answer')}")

"""A chat model's predictions: the `answer` that greedy decoding gives, and whether the model has `finished` it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from engine import log, models
from engine.config import Options
from engine.data.doubts import Doubt
from engine.data.index import Builder, Rows, encode
from engine.data.values import BadRow
from engine.errors import UserError
from engine.models import lora
from engine.models.export import is_causal_lm
from engine.packing import pad
from engine.serving import questions
from engine.serving.request import Opened, Prediction, Record, Request
from engine.sft.format import ChatFormat, saved_templates
from engine.sft.options import Chat
from engine.sft.stopping import stop_at_every_end

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

_MAX_NEW_TOKENS = 512
_ANY_LENGTH = 1 << 20  # of a model that has no limit to its positions


def _chat_format(opened: Opened, request: Request) -> ChatFormat:
    """With the templates, the day and the reading of special tokens that were trained."""
    settings = Chat(
        day=opened.trained_with.get("day"),
        parse_special_tokens=request.parse_special_tokens or opened.trained_with.get("parse_special_tokens", False),
    )
    return ChatFormat(opened.source.tokenizer, settings, saved_templates(opened.folder))


class Answers:
    """For a checkpoint of lora_sft.py or lora_dpo.py, or any causal LM."""

    names = questions.NAMES

    def __init__(self, request: Request) -> None:
        self.opened = Opened(request)
        source = self.opened.source
        is_prompt = self.opened.adapter and self.opened.adapter.config.is_prompt_learning
        if is_prompt or not is_causal_lm(source):
            raise UserError(f"{request.checkpoint} is no causal LM: for a reranker or an embedder, give --task")
        self.chat = _chat_format(self.opened, request)
        self.positions = source.max_length(None, _ANY_LENGTH)
        self.max_new_tokens = request.max_new_tokens or _MAX_NEW_TOKENS

    def read(self, record: Record, place: str, builder: Builder) -> list[int]:
        """The prompt's token ids."""
        question = questions.question(record, self.chat)
        builder.recognised(place.rpartition(":")[0], question.format)
        if not question.is_conversation:
            for doubt in self._doubts(record, question.text):
                builder.doubt_file(place.rpartition(":")[0], doubt)
        encode(question.text)  # which refuses what is not valid text
        text, _ = self.chat.tokenizer.clip(question.text, self.positions)
        ids, _ = self.chat.tokenizer.markup(text)
        if len(ids) >= self.positions:
            raise BadRow(f"the prompt leaves no room for an answer within the model's {self.positions:,} positions")
        return ids

    def _doubts(self, record: Record, prompt: str) -> Iterator[Doubt]:
        """About a prompt that is continued as plain text. What the run accepted in its own data is not asked again."""
        accepted = self.opened.trained_with.get("accept", ())
        is_spelt = bool(self.chat.spelt_tokens(record))
        if is_spelt and "special-tokens" not in accepted:
            problem = "a prompt holds a special token, which is taken as its spelling"
            yield Doubt("special-tokens", problem, "if it is already rendered, give --parse-special-tokens")
        added = self.chat.tokenizer.stock.added_tokens_decoder.values()
        is_rendered = is_spelt or any(token.special and token.content in prompt for token in added)
        is_as_in_training = isinstance(record, dict) and not {"completion", "chosen"}.isdisjoint(record)
        if self.chat.templates and not (is_rendered or is_as_in_training or "no-template" in accepted):
            problem = "this is a chat model, and a prompt is continued as plain text, with no template"
            yield Doubt("no-template", problem, "to ask it as a question give --columns question=FIELD")

    def _load(self) -> PreTrainedModel:
        """The model with its adapter in place. Of its own settings for generation it keeps only where to stop."""
        cfg = Options(**self.opened.flags)
        model = models.load(self.opened.source, cfg, AutoModelForCausalLM)
        adapted = lora.attach(model, cfg, self.opened.adapter).eval()
        torch.nn.Module.to(adapted, self.opened.world.device)  # transformers' own `to` refuses some quantised models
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
            fits = (len(batch) + 1) * longest <= self.opened.budget
            if batch and not (fits and self._room(prompt) == self._room(batch[0])):
                yield batch
                batch = []
            batch.append(prompt)
        yield batch

    def _generate(self, model: PreTrainedModel, prompts: list[list[int]]) -> Iterator[Prediction]:
        def padded_on_the_left(rows: list[list[int]]) -> torch.Tensor:
            return torch.tensor(pad([row[::-1] for row in rows], 0), device=model.device).flip(1)

        ids = padded_on_the_left(prompts)
        mask = padded_on_the_left([[1] * len(prompt) for prompt in prompts])
        written = model.generate(
            ids, attention_mask=mask, do_sample=False, max_new_tokens=self._room(prompts[0]), pad_token_id=0
        )
        for prompt, answer in zip(prompts, written[:, ids.shape[1] :].cpu().numpy(), strict=True):
            ends = np.flatnonzero(np.isin(answer, model.generation_config.eos_token_id))
            kept = answer[: ends[0]] if len(ends) else answer
            yield {"answer": self._text_after(prompt, kept.tolist()), "finished": bool(len(ends))}

    def _text_after(self, prompt: list[int], answer: list[int]) -> str:
        """Decoded on its own, an answer would lose the space before its first word in some vocabularies."""
        decode = self.chat.tokenizer.stock.decode
        return decode(prompt + answer)[len(decode(prompt)) :]

    def predict(self, inputs: Sequence[Any], rows: Rows) -> Iterator[Prediction]:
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

"""A chat model's predictions: the `answer` that greedy decoding gives, and whether the model has `finished` it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from engine import log, models
from engine.data.index import Builder, Rows, encode
from engine.data.values import BadRow, as_text
from engine.errors import Doubt, UserError
from engine.packing import pad
from engine.sft import rows as chat_rows
from engine.sft.format import ChatFormat, saved_templates
from engine.sft.messages import refuse_media
from engine.sft.options import Chat
from engine.sft.rows import Row
from engine.sft.stopping import stop_at_every_end

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

_MAX_NEW_TOKENS = 512
_ANY_LENGTH = 1 << 20  # of a model that has no limit to its positions
_DUMMY_ANSWER = {"role": "assistant", "content": "…"}  # the answer without which no row is made


class Question(NamedTuple):
    """The name of a record's format, and its prompt as `Tokenizer.markup` takes it."""

    format: str
    text: str
    is_conversation: bool


def _question(name: str, row: Row, chat: ChatFormat) -> Question:
    """The prompt that training would have shown before the row's last answer."""
    if "messages" not in row:
        transcript = chat.completion(row["prompt"], "")
        return Question(name, transcript.text[: transcript.spans[0].start], False)

    messages = list(row["messages"])
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or messages[-1]["role"] == "system":
        raise BadRow("there is no user's turn to answer")
    variables = chat.protected({**row.get("chat_template_kwargs", {}), "tools": row["tools"]})
    render = chat.template_for(row).bound(variables)
    return Question(name, render(chat.protected(messages), prompt=True), True)


def _unanswered(record: dict[str, Any]) -> tuple[str, Row]:
    """The format's name, and a row whose `messages` or `prompt` hold what is asked."""
    refuse_media(record)
    # Looking at them also keeps them from being reported as unread.
    answers = [record.get(name) for name in ("completion", *chat_rows.ANSWERS)]
    name = chat_rows.recognise(record)
    if name not in (chat_rows.MESSAGES, chat_rows.SHAREGPT) and any(map(_is_turns, answers)):
        name = chat_rows.PROMPT_MESSAGES
    if name == chat_rows.SELF_INSTRUCT:
        raise BadRow("a row gets one answer, so give each of its instances a row with the instruction and its input")
    if name and name not in (chat_rows.TEXTS, chat_rows.PLAIN_TEXT):
        return name, chat_rows.conversation(record, [*chat_rows.turns_of(record, name), _DUMMY_ANSWER])
    for field in ("prompt", "text"):
        if field in record:
            return chat_rows.PLAIN_TEXT, {"prompt": as_text(record[field], field)}
    raise BadRow(f"nothing to answer among the fields {', '.join(map(repr, record))}: give --columns question=FIELD")


def _is_turns(answer: object) -> bool:
    return isinstance(answer, list) and any(isinstance(turn, dict) and "role" in turn for turn in answer)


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
        return _unanswered(record)

    def read(self, record: dict[str, Any] | list[Any], place: str, builder: Builder) -> list[int]:
        """The prompt's token ids."""
        name, row = self.unanswered(chat_rows.name_columns(record) if isinstance(record, list) else record)
        question = _question(name, row, self.chat)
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

    def _doubts(self, record: dict[str, Any] | list[Any], prompt: str) -> Iterator[Doubt]:
        """About a prompt that is continued as plain text. What the run accepted in its own data is not asked again."""
        accepted = self.saved.trained_with.get("accept", ())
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

"""Rows to token ids under the model's chat template, and which of the tokens are taught."""

from datetime import date
from pathlib import Path
from typing import Any

from engine import files, log
from engine.batches import Piece
from engine.data.values import BadRow
from engine.errors import UserError
from engine.models.text import Tokenizer
from engine.packing import Packer, Tokens

import jinja2
import numpy as np

Rendered = tuple[list[int], list[bool]]


class Renderer:
    def __init__(self, tokenizer: Tokenizer, template_file: str | None) -> None:
        self.tokenizer, self.template = tokenizer, tokenizer.stock.chat_template
        if template_file:
            self.template = files.read_text(template_file, "--chat-template")
        if isinstance(self.template, dict):
            self.template = self.template["default"]
        self.fingerprint = files.digest(self.template)[:16]

    def save(self, folder: Path) -> None:
        if self.template:
            (folder / "chat_template.jinja").write_text(self.template, encoding="utf-8")

    def _protected(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._protected(key): self._protected(part) for key, part in value.items()}
        if isinstance(value, list):
            return [self._protected(part) for part in value]
        return self.tokenizer.protect(value) if isinstance(value, str) else value

    def _taught(self, text: str, spans: list[tuple[int, int]]) -> Rendered:
        ids, offsets = self.tokenizer.markup(text)
        ends = np.array([end for _, end in offsets], dtype=np.int64)
        starts = np.minimum([start for start, _ in offsets], ends - 1)  # a trimmed space has no width
        return ids, np.any([(ends > start) & (starts < end) for start, end in spans], axis=0).tolist()

    def conversation(self, messages: list[Any], tools: Any = None, first: int = 0) -> Rendered:
        """What the assistant says from message `first` on is taught, up to and including its end-of-turn token."""
        return self._taught(*self._render(messages, tools, first))

    def check(self, messages: list[Any], tools: Any = None, first: int = 0) -> list[str]:
        """Raises BadRow if the template refuses the row, and else says what it loses."""
        text, spans = self._render(messages, tools, first)
        given = {"tools": tools, "reasoning_content": any("reasoning_content" in message for message in messages)}
        losses = [f"the chat template leaves out {key}" for key in given if given[key] and key not in self.template]
        if not all(self.tokenizer.pattern.search(text, *span) for span in spans):
            losses.append("the chat template ends a turn with no special token, so the model may not learn to stop")
        return losses

    def _render(self, messages: list[Any], tools: Any, first: int) -> tuple[str, list[tuple[int, int]]]:
        if not self.template:
            raise UserError("the data holds conversations, and the model has no chat template: give --chat-template")
        if any("tool_calls" in message for message in messages) and "tool_calls" not in self.template:
            raise BadRow("the chat template would drop this row's tool_calls")
        messages, options = self._protected(messages), {"tools": self._protected(tools), "chat_template": self.template}

        options["strftime_now"] = date(2025, 1, 1).strftime  # a run resumed tomorrow must see the same tokens

        def render(count: int, prompt: bool = False) -> str:
            try:
                apply = self.tokenizer.stock.apply_chat_template
                return (
                    apply(messages[:count], tokenize=False, add_generation_prompt=prompt, **options) if count else "\0"
                )
            except jinja2.TemplateSyntaxError as error:
                raise UserError(f"line {error.lineno} of the chat template is not valid: {error}") from None
            except (jinja2.TemplateError, TypeError, ValueError) as error:
                raise BadRow(f"the chat template refuses it: {error}") from None

        text, spans, end = render(len(messages)), [], 0
        for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
            before, through = render(at, prompt=True), render(at + 1)
            # Some templates write a turn differently once another follows it; then its text is looked for.
            said = messages[at]["content"].rpartition("</think>")[2].strip()
            previous = max(end, len(render(at)) if text.startswith(render(at)) else 0)
            start = len(before) if text.startswith(before) else text.find(said, previous)
            if start < 0:
                raise BadRow("the chat template drops or rewrites an assistant turn")
            if text.startswith(through):
                end = len(through.rstrip())
            else:
                end = max(start, text.find(said, start)) + len(said)
                found = self.tokenizer.pattern.search(text, end)
                between = text[end : found.start()] if found else ""
                if found and (not between.strip() or "tool_calls" in messages[at]):
                    end = found.end()
            spans += [(start, end)] * (at >= first and "weight" not in messages[at])
        return text, spans

    def completion(self, prompt: str, completion: str) -> Rendered:
        before = self.tokenizer.leading() + self.tokenizer.protect(prompt)
        text = before + self.tokenizer.protect(completion) + (self.tokenizer.stock.eos_token or "")
        return self._taught(text, [(len(before), len(text))])


class Encoder:
    """A piece's data is its sequence and the ids that its read positions must predict."""

    def __init__(self, renderer: Renderer, packer: Packer, max_length: Any) -> None:
        self.renderer, self.packer, self.max_length = renderer, packer, max_length
        self.fingerprint = files.digest(renderer.fingerprint, max_length)[:16]

    def cost(self, row: dict[str, Any]) -> float:
        return min(len(str(row)) / 4, self.max_length)

    def encode(self, row: dict[str, Any]) -> list[Piece]:
        whole, taught = self.renderer.conversation(**row) if "messages" in row else self.renderer.completion(**row)
        ids, read = np.array(whole[: self.max_length]), np.flatnonzero(taught[1 : self.max_length])
        cut, weight = len(whole) - len(ids), len(read)
        counts = {
            "tokens": len(ids),
            "rows cut": int(cut > 0),
            "tokens cut": cut,
            "rows cut to nothing": int(not weight),
        }
        read = read if weight else np.array([0])  # a row with nothing to learn keeps one position, with no weight
        tokens = Tokens(ids[: read[-1] + 1], read)  # nothing after the last label matters
        return [
            Piece((tokens, ids[np.minimum(read + 1, len(ids) - 1)]), self.packer.shape([tokens]), weight, counts=counts)
        ]

    def show(self, row: dict[str, Any]) -> None:
        tokens, targets = self.encode(row)[0].data
        decode = self.renderer.tokenizer.stock.decode
        log.say(f"\nthe first example:\n{decode([*tokens.ids, targets[-1]])}\n\nof which it learns:\n{decode(targets)}")

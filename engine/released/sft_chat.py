"""What `engine.sft.chat` had. A program written against it teaches the tokens that its release taught."""

from datetime import date
from pathlib import Path
from typing import Any

from engine import files, log
from engine.batches import Piece
from engine.models.text import Tokenizer
from engine.packing import Packer, Tokens
from engine.sft.encoder import tokenise
from engine.sft.messages import Message
from engine.sft.model import TokenLosses
from engine.sft.options import DAY_OF_0_1, Chat
from engine.sft.rows import Row
from engine.sft.rules_0_1 import FormatOf01
from engine.sft.template import Template

import numpy as np
from torch import nn

__all__ = ["Encoder", "Rendered", "Renderer"]

Rendered = tuple[list[int], list[bool]]


class Renderer:
    """Rows to token ids, and whether each is taught."""

    def __init__(self, tokenizer: Tokenizer, template_file: str | None) -> None:
        self._chat = FormatOf01(tokenizer, Chat(chat_template=template_file))
        self.tokenizer = tokenizer
        self.template = self._chat.template
        self.fingerprint = self._chat.fingerprint

    @property
    def chat(self) -> FormatOf01:
        """Today's part, under whatever `template` has been set to."""
        if self.template and self.template != self._chat.template:
            self._chat.template = self.template
            self._chat.templates = {"default": Template(self.template, self.tokenizer, date.fromisoformat(DAY_OF_0_1))}
        return self._chat

    def save(self, folder: Path) -> None:
        """Put the template beside a checkpoint's weights."""
        self.chat.save(folder)

    def conversation(self, messages: list[Message], tools: Any = None, first: int = 0) -> Rendered:
        """What the assistant says from message `first` on is taught."""
        return self._rendered({"messages": messages, "tools": tools, "first": first})

    def check(self, messages: list[Message], tools: Any = None, first: int = 0) -> list[str]:
        """Raises BadRow if the template refuses the row, and else says what it loses."""
        return self.chat.check({"messages": messages, "tools": tools, "first": first})

    def completion(self, prompt: str, completion: str) -> Rendered:
        """The completion and the end of the text are taught."""
        return self._rendered({"prompt": prompt, "completion": completion})

    def _rendered(self, row: Row) -> Rendered:
        tokens = tokenise(self.tokenizer, next(self.chat.transcripts(row)))
        return tokens.ids.tolist(), (tokens.messages >= 0).tolist()


class Encoder:
    """A piece's data is its sequence and the ids that its read positions must predict."""

    def __init__(self, renderer: Renderer, packer: Packer, max_length: int) -> None:
        self.renderer = renderer
        self.packer = packer
        self.max_length = max_length
        self.fingerprint = files.digest(renderer.fingerprint, max_length)[:16]

    @property
    def chat(self) -> FormatOf01:
        """For today's `build_model`."""
        return self.renderer.chat

    def token_losses(self, model: nn.Module) -> TokenLosses:
        """For today's `build_model`, which so gives the module that it gave in the release."""
        from engine.released.sft_model import LanguageModel  # which is built on this module

        return LanguageModel(model, self)

    def cost(self, row: Row) -> float:
        """An estimate of the tokens."""
        return min(len(str(row)) / 4, self.max_length)

    def encode(self, row: Row) -> list[Piece[tuple[Tokens, np.ndarray]]]:
        """One piece, made through the renderer's public methods, which a program may have overridden."""
        whole, taught = self.renderer.conversation(**row) if "messages" in row else self.renderer.completion(**row)
        ids = np.array(whole[: self.max_length])
        read = np.flatnonzero(taught[1 : self.max_length])
        weight = len(read)
        cut = len(whole) - len(ids)
        counts = {"tokens": len(ids), "rows cut": int(cut > 0), "tokens cut": cut}
        counts["rows cut to nothing"] = int(not weight)
        if not weight:
            read = np.array([0])
        tokens = Tokens(ids[: read[-1] + 1], read)
        targets = ids[np.minimum(read + 1, len(ids) - 1)]
        return [Piece((tokens, targets), self.packer.shape([tokens]), weight, counts=counts)]

    def show(self, row: Row) -> None:
        """Print what the model reads for a row, and what it learns."""
        tokens, targets = self.encode(row)[0].data
        decode = self.renderer.tokenizer.stock.decode
        log.say(f"\nthe first example:\n{decode([*tokens.ids, targets[-1]])}\n\nof which it learns:\n{decode(targets)}")

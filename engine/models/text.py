"""Tokenising in which users' text stays text: `[SEP]` or `<|im_end|>` in a document is never a special token."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from engine.errors import UserError

_MARK = "\ufdd0"  # a Unicode noncharacter, set aside for a program's own use
Offsets = list[tuple[int, int]]


class Tokenizer:
    """A model's tokenizer. Text with no special token in it gets exactly the stock ids."""

    def __init__(self, stock: Any) -> None:
        if not hasattr(stock, "backend_tokenizer"):
            raise UserError(f"{type(stock).__name__} is not backed by the tokenizers library, which zeroloop needs")
        self.stock, self._markup = stock, copy.deepcopy(stock.backend_tokenizer)
        self._markup.no_padding()
        self._markup.no_truncation()
        self._text = copy.deepcopy(self._markup)
        self._text.encode_special_tokens = True
        self.special = {
            i: token.content for i, token in self._markup.get_added_tokens_decoder().items() if token.special
        }
        longest_first = sorted(self.special.values(), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.frames = {texts: self._frame(texts) for texts in (1, 2)}

    def _encode_text(self, text: str) -> tuple[list[int], Offsets]:
        encoding = self._text.encode(text, add_special_tokens=False)
        if self.special.keys().isdisjoint(encoding.ids):
            return encoding.ids, encoding.offsets
        ids, offsets = [], []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # A unigram vocabulary holds its special tokens as ordinary pieces too; spell those out.
            spelt = self.special[token] if token in self.special and self.special[token] in text[start:end] else ""
            pieces = [self._text.token_to_id(char) or self.stock.unk_token_id for char in spelt] or [token]
            ids += pieces
            offsets += [(start, end)] * len(pieces)
        return ids, offsets

    def text(self, text: str) -> list[int]:
        """The ids of a user's text, with nothing added."""
        ids = self._text.encode_batch_fast([text], add_special_tokens=False)[0].ids  # skips the offsets
        return ids if self.special.keys().isdisjoint(ids) else self._encode_text(text)[0]

    def protect(self, text: str) -> str:
        """A user's text, made safe to put into a template that goes to `markup`."""
        return self.pattern.sub(lambda found: _MARK.join(found[0]), text)

    def markup(self, rendered: str) -> tuple[list[int], Offsets]:
        """Ids and character offsets of a rendered template: its own special tokens count, protected ones don't."""
        if _MARK not in rendered:
            encoding = self._markup.encode(rendered, add_special_tokens=False)
            return encoding.ids, encoding.offsets
        ids, offsets, start = [], [], 0
        for found in (*self.pattern.finditer(rendered), None):
            end = found.start() if found else len(rendered)
            places = [at for at in range(start, end) if rendered[at] != _MARK] + [end]
            run, spans = self._encode_text(rendered[start:end].replace(_MARK, ""))
            ids += run
            offsets += [(places[a], places[b]) for a, b in spans]
            if found:
                ids.append(self._markup.token_to_id(found[0]))
                offsets.append(found.span())
                start = found.end()
        return ids, offsets

    def _frame(self, texts: int) -> list[tuple[int | None, int]]:
        """How the tokenizer frames one text or a pair, as (id, type id); None stands where each text goes."""
        probe = self._markup.encode(*["a"] * texts)
        frame, seen = [], set()
        for token, kind, added, owner in zip(
            probe.ids, probe.type_ids, probe.special_tokens_mask, probe.sequence_ids, strict=True
        ):
            if added or owner not in seen:
                frame.append((token if added else None, kind))
                seen |= set() if added else {owner}
        return frame

    def framed(self, texts: Sequence[Any], limit: int) -> tuple[list[int], list[int], int]:
        """One text or a pair as a stock call frames it: ids, type ids, and how many tokens were cut to fit `limit`."""
        frame, parts = self.frames[len(texts)], [self.text(text) for text in texts]
        removed = cut_longest(parts, sum(map(len, parts)) + len(frame) - len(texts) - limit)
        runs = [(parts.pop(0) if token is None else [token], kind) for token, kind in frame]
        return [token for ids, _ in runs for token in ids], [kind for ids, kind in runs for _ in ids], removed

    def leading(self) -> str:
        """The special tokens that a stock call puts before a text."""
        tokens = [token for token, _ in self.frames[1]]
        return "".join(self._markup.id_to_token(token) for token in tokens[: tokens.index(None)])


def cut_longest(texts: list[list[int]], count: int) -> int:
    """Take up to `count` tokens off the ends of the longest texts, and return how many went."""
    before = sum(map(len, texts))
    room = max(0, before - max(count, 0))
    for at, ids in enumerate(sorted(texts, key=len)):
        del ids[room // (len(texts) - at) :]
        room -= len(ids)
    return before - sum(map(len, texts))

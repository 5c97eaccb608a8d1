"""Tokenising in which users' text stays text: `[SEP]` or `<|im_end|>` in a document is never a special token."""

import copy
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from engine import files
from engine.errors import UserError

from tokenizers import Encoding
from transformers import PreTrainedTokenizerBase

Offsets = list[tuple[int, int]]  # where each token starts and ends in its text, in characters

_MARK = "\ufdd0"  # a Unicode noncharacter, which is set aside for a program's own use
SHORT_TEXT = 1 << 16  # characters: a text of up to this many is always tokenised whole


class Slot(NamedTuple):
    """One place in a frame: what a tokenizer makes of a text or a pair, such as `[CLS] text [SEP] text [SEP]`."""

    token: int | None  # None where a text goes
    type_id: int


class Clipped(NamedTuple):
    """The start of a text, and an estimate of how many tokens the rest has."""

    text: str
    tokens_left_out: int


class _Prefetched:
    """The encodings of the last three batches: while one step's are in use, the next two steps' may be ready."""

    def __init__(self) -> None:
        self.batches: list[dict[str, Encoding]] = []

    def add(self, batch: dict[str, Encoding]) -> None:
        self.batches = [*self.batches[-2:], batch]  # a new list, as another thread may be reading the old one

    def get(self, text: str) -> Encoding | None:
        for batch in self.batches:
            if text in batch:
                return batch[text]
        return None


class Tokenizer:
    """A model's tokenizer. Text with no special token in it gets exactly the stock ids.

    `special` holds the special tokens by id, `pattern` finds them in a string, and `frames` holds the frames of one
    text and of two.
    """

    def __init__(self, stock: PreTrainedTokenizerBase) -> None:
        if not hasattr(stock, "backend_tokenizer"):
            raise UserError(f"{type(stock).__name__} is not backed by the tokenizers library, which zeroloop needs")
        self.stock = stock

        self._for_markup = copy.deepcopy(stock.backend_tokenizer)
        self._for_markup.no_padding()
        self._for_markup.no_truncation()
        self._for_text = copy.deepcopy(self._for_markup)
        self._for_text.encode_special_tokens = True

        added = self._for_markup.get_added_tokens_decoder()
        self.special: dict[int, str] = {number: token.content for number, token in added.items() if token.special}
        self._special_ids = frozenset(self.special)
        self.pattern = any_of(list(self.special.values()))
        self.frames = {texts: self._frame(texts) for texts in (1, 2)}
        self._texts = _Prefetched()
        self._markups = _Prefetched()

    @property
    def fingerprint(self) -> str:
        """The same for two tokenizers that give the same ids, and have the same chat template."""
        stock = self.stock
        return files.digest(self._for_markup.to_str(), stock.chat_template, stock.bos_token, stock.eos_token)[:16]

    def prefetch_texts(self, texts: Iterable[str]) -> None:
        """Tokenise in one parallel call what `text` is about to be given. This changes no result."""
        distinct = [text for text in set(texts) if len(text) <= SHORT_TEXT]
        encodings = self._for_text.encode_batch_fast(distinct, add_special_tokens=False)
        self._texts.add(dict(zip(distinct, encodings, strict=True)))

    def prefetch_markups(self, rendered: Iterable[str]) -> None:
        """The same for `markup`."""
        distinct = [text for text in set(rendered) if len(text) <= SHORT_TEXT]
        encodings = self._for_markup.encode_batch(distinct, add_special_tokens=False)
        self._markups.add(dict(zip(distinct, encodings, strict=True)))

    def text(self, text: str) -> list[int]:
        """The ids of a user's text, with nothing added."""
        encoding = self._texts.get(text) or self._for_text.encode_batch_fast([text], add_special_tokens=False)[0]
        ids = encoding.ids
        if self._special_ids.isdisjoint(ids):
            return ids
        return self._text_with_offsets(text)[0]

    def clip(self, text: str, limit: int) -> Clipped:
        """Enough of a text to give its first `limit` tokens, and more than that if it has more.

        Tokenising takes over a hundred bytes a character, so clip whatever may be huge. A short text is left as it is.
        """
        size = max(SHORT_TEXT, 16 * limit)
        while size < len(text):
            count = len(self.markup(text[:size])[0])
            if count > 2 * limit:  # the tokens next to the cut may differ from the whole text's, so stay far from it
                return Clipped(text[:size], round((len(text) - size) * count / size))
            size *= 2
        return Clipped(text, 0)

    def protect(self, text: str) -> str:
        """A user's text, made safe to put into a template that goes to `markup`."""
        return self.pattern.sub(lambda found: _MARK.join(found[0]), text)

    def markup(self, rendered: str) -> tuple[list[int], Offsets]:
        """Ids and character offsets of a rendered template: its own special tokens count, protected ones don't."""
        if _MARK not in rendered:
            encoding = self._markups.get(rendered) or self._for_markup.encode(rendered, add_special_tokens=False)
            return encoding.ids, encoding.offsets

        ids: list[int] = []
        offsets: Offsets = []

        def add_text(start: int, end: int) -> None:
            places = [at for at in range(start, end) if rendered[at] != _MARK] + [end]
            text_ids, text_offsets = self._text_with_offsets(rendered[start:end].replace(_MARK, ""))
            ids.extend(text_ids)
            offsets.extend((places[first], places[last]) for first, last in text_offsets)

        done = 0
        for found in self.pattern.finditer(rendered):
            add_text(done, found.start())
            ids.append(self._for_markup.token_to_id(found[0]))
            offsets.append(found.span())
            done = found.end()
        add_text(done, len(rendered))
        return ids, offsets

    def framed(self, texts: Sequence[str], limit: int) -> tuple[list[int], list[int], int]:
        """One text or a pair as a stock call frames it: ids, type ids, and how many tokens were cut to fit `limit`."""
        frame = self.frames[len(texts)]
        clipped = [self.clip(text, limit) for text in texts]
        parts = [self.text(start.text) for start in clipped]
        length = sum(map(len, parts)) + len(frame) - len(texts)
        removed = cut_longest(parts, length - limit) + sum(start.tokens_left_out for start in clipped)

        ids: list[int] = []
        type_ids: list[int] = []
        for slot in frame:
            filling = parts.pop(0) if slot.token is None else [slot.token]
            ids += filling
            type_ids += [slot.type_id] * len(filling)
        return ids, type_ids, removed

    def leading(self) -> str:
        """The special tokens that a stock call puts before a text."""
        tokens = [slot.token for slot in self.frames[1]]
        return "".join(self._for_markup.id_to_token(token) for token in tokens[: tokens.index(None)])

    def _text_with_offsets(self, text: str) -> tuple[list[int], Offsets]:
        encoding = self._for_text.encode(text, add_special_tokens=False)
        if self._special_ids.isdisjoint(encoding.ids):
            return encoding.ids, encoding.offsets

        # A unigram vocabulary holds its special tokens as ordinary pieces too. Those are spelt out.
        ids: list[int] = []
        offsets: Offsets = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            pieces = [token]
            if token in self.special and self.special[token] in text[start:end]:
                pieces = [self._for_text.token_to_id(char) or self.stock.unk_token_id for char in self.special[token]]
            ids += pieces
            offsets += [(start, end)] * len(pieces)
        return ids, offsets

    def _frame(self, texts: int) -> list[Slot]:
        sample = self._for_markup.encode(*["a"] * texts)
        frame = []
        texts_seen = set()
        columns = (sample.ids, sample.type_ids, sample.special_tokens_mask, sample.sequence_ids)
        for token, type_id, is_added, text_number in zip(*columns, strict=True):
            if is_added:
                frame.append(Slot(token, type_id))
            elif text_number not in texts_seen:
                frame.append(Slot(None, type_id))
                texts_seen.add(text_number)
        return frame


def any_of(tokens: Sequence[str]) -> re.Pattern[str]:
    """A pattern that finds any of these strings, and the longest where several start at one place."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def cut_longest(texts: list[list[int]], count: int) -> int:
    """Take up to `count` tokens off the ends of the longest texts, and return how many went."""
    before = sum(map(len, texts))
    room = max(0, before - max(count, 0))
    for done, ids in enumerate(sorted(texts, key=len)):
        fair_share = room // (len(texts) - done)
        del ids[fair_share:]
        room -= len(ids)
    return before - sum(map(len, texts))

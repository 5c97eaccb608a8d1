"""Filling a template with texts and pictures, so that it is still known which tokens spell which text."""

import functools
import itertools
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from engine.models.text import Offsets, Tokenizer
from engine.rerank.spec import FIELD, Spec
from engine.rerank.vision import VisionFamily
from engine.retrieval.groups import Item


class Run(NamedTuple):
    """Consecutive ids of a sequence that come from one place."""

    field: str | None  # the field whose text it spells; None for the template and pictures, which are never cut
    ids: list[int]


class _Span(NamedTuple):
    """Where a field's text lies among the characters that are tokenised together."""

    field: str
    start: int
    end: int


class _Writer:
    """Collects text, and tokenises all that lies between two breaks in one call, as a stock tokenizer would."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.runs: list[Run] = []
        self.text = ""
        self.spans: list[_Span] = []

    def add_markup(self, text: str) -> None:
        self.text += text

    def add_field(self, field: str, text: str) -> None:
        start = len(self.text)
        self.text += self.tokenizer.protect(text)
        self.spans.append(_Span(field, start, len(self.text)))

    def add_ids(self, ids: list[int]) -> None:
        self.tokenise()
        self.runs.append(Run(None, ids))

    def tokenise(self) -> None:
        ids, offsets = self.tokenizer.markup(self.text)
        ends = [end for _, end in offsets]
        done = 0
        for span in self.spans:
            first = max(done, bisect_right(ends, span.start))
            last = bisect_right(ends, span.end)
            if first < last and self.text[offsets[first][0] : span.start].strip():
                first += 1  # a token that reaches into the template belongs to the template
            self.runs.append(Run(None, ids[done:first]))
            self.runs.append(Run(span.field, ids[first:last]))
            done = max(first, last)
        self.runs.append(Run(None, ids[done:]))
        self.text = ""
        self.spans = []


class _RecordingTokenizer:
    """Records the texts that a real tokenizer would be given."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.protect = tokenizer.protect
        self.texts: list[str] = []
        self.markups: list[str] = []

    def markup(self, rendered: str) -> tuple[list[int], Offsets]:
        self.markups.append(rendered)
        return [], []


@dataclass(frozen=True)
class TemplateWriter:
    """Makes runs as `spec` says. `family` is None for a model that takes no pictures."""

    tokenizer: Tokenizer
    spec: Spec
    family: VisionFamily | None

    def pair(self, query: Item, document: Item, instruction: str | None = None) -> list[Run]:
        """One query and one document. Without an `instruction`, that of the spec holds."""
        if self.spec.template is None:
            return self._framed(query, document)
        instruction = instruction or self.spec.instruction
        template = self.spec.template
        if not instruction and self.spec.without_instruction:
            template = self.spec.without_instruction
        return self._filled(template, query, [document], instruction)

    def prefetch(self, pairs: Iterable[tuple[Item, Item, str | None]]) -> None:
        """Tokenise at once the texts for these calls of `pair`."""
        recorder = _RecordingTokenizer(self.tokenizer)
        dry_run = replace(self, tokenizer=cast(Tokenizer, recorder))
        for query, document, instruction in pairs:
            if self.spec.template is None:
                recorder.texts += self._texts(query, document)
            elif not query.pictures and not document.pictures:
                dry_run.pair(query, document, instruction)
        self.tokenizer.prefetch_texts(recorder.texts)
        self.tokenizer.prefetch_markups(recorder.markups)

    def listing(self, query: Item, documents: list[Item]) -> list[Run]:
        """The listwise prompt, with the documents numbered from 1."""
        assert self.spec.listwise is not None
        numbered = "".join(f"\nDocument {number}: {{document}}" for number in range(1, len(documents) + 1))
        return self._filled(self.spec.listwise.replace("{documents}", numbered), query, documents, "")

    def _texts(self, query: Item, document: Item) -> tuple[str, str]:
        return self._prepared("query", self.spec.query_prefix + query.text), self._prepared("document", document.text)

    @functools.cached_property
    def _frame(self) -> list[Run | None]:
        """None where a text goes. The others are never cut, so all pairs share them."""
        return [None if token is None else Run(None, [token]) for token, _ in self.tokenizer.frames[2]]

    def _framed(self, query: Item, document: Item) -> list[Run]:
        """One run for each entry of the tokenizer's frame for a pair."""
        query_text, document_text = self._texts(query, document)
        texts = [Run("query", self.tokenizer.text(query_text)), Run("document", self.tokenizer.text(document_text))]
        return [run or texts.pop(0) for run in self._frame]

    def _filled(self, template: str, query: Item, documents: list[Item], instruction: str) -> list[Run]:
        items = {"query": query, "instruction": Item(instruction)}
        if "{query_pictures}" in template:
            items["query"] = Item(query.text)
            items["query_pictures"] = Item("", query.pictures)
        next_documents = itertools.cycle(documents)  # a model's own template may show its one document twice

        writer = _Writer(self.tokenizer)
        for at, part in enumerate(FIELD.split(template)):
            is_field = at % 2 == 1
            if not is_field:
                writer.add_markup(part)
            elif part == "break":
                writer.tokenise()
            else:
                self._write(writer, part, next(next_documents) if part == "document" else items[part])
        writer.tokenise()
        return writer.runs

    def _write(self, writer: _Writer, field: str, item: Item) -> None:
        for picture in item.pictures:
            assert self.family is not None
            writer.add_markup(self.family.margin)
            writer.add_ids(self.family.ids(picture))
            writer.add_markup(self.family.margin)
        writer.add_field(field, self._prepared(field, item.text))

    def _prepared(self, field: str, text: str) -> str:
        return text.strip() if field in self.spec.trimmed else text

"""The one input builder: groups to token ids, truncated without harm to the template or to a picture."""

import itertools
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from typing import Any

from engine import log
from engine.batches import Piece
from engine.errors import UserError
from engine.models import Source
from engine.models.text import cut_longest
from engine.packing import Packer, Tokens
from engine.rerank import vision
from engine.rerank.groups import Group, Groups, Item
from engine.rerank.templates import FIELD, Spec

import numpy as np

Run = tuple[str | None, list[int]]  # a stretch of ids, and the field that they spell; None for what is never cut
PICTURES, SPLIT = "pictures", "split"  # a piece's needs


@dataclass(frozen=True)
class Part:
    """Some or all of a group's candidates, from `start` on."""

    sequences: list[Tokens]
    pictures: list[Any]
    labels: list[float]  # these two are the whole group's
    teacher: list[float] | None
    start: int = 0
    known: dict[int, Any] | None = None  # of a split group: each part's scores by its start, shared by the parts
    listed: bool = False  # one sequence, whose answer is a candidate's number

    @property
    def size(self) -> int:
        return len(self.labels) if self.listed else len(self.sequences)


class InputBuilder:
    """Encodes groups for one model. With `pointwise`, pairs are weighted equally and never wait for their group."""

    def __init__(self, source: Source, spec: Spec, packer: Packer, budget: Any, pointwise: bool = True) -> None:
        self.tokenizer, self.spec, self.packer = source.tokenizer, spec, packer
        self.budget, self.pointwise, self.frame = budget, pointwise, source.tokenizer.frames[2]
        self.family = vision.family(source, spec.image_tokens) if spec.scorer == "vision" else None
        self.has_types = spec.template is None and "token_type_ids" in source.tokenizer.stock.model_input_names
        self.reads_last = source.is_decoder
        self.fixed = sum(len(ids) for _, ids in self._runs(Group(Item(""), [], []), [Item("")], spec.template))
        room = spec.max_length - self.fixed
        if room < 2:
            raise UserError(f"--max-length {spec.max_length} leaves no room: the template takes {self.fixed} tokens")
        if spec.max_query_length and spec.max_query_length >= room:
            raise UserError(f"--max-query-length must be below the {room} tokens that the template leaves")
        self.query_cap = spec.max_query_length or room // 2

    def check(self, groups: Groups, listwise: int = 0) -> None:
        """Refuse now the pictures that would not fit later."""
        count, place = groups.rows.facts["most_pictures"]
        if count and not self.family:
            raise UserError(f"{place}: the row has a picture, and --model is not a vision-language model")
        if listwise and not self.spec.listwise:
            raise UserError("--listwise needs a causal or vision-language model with a token for each of 1 to 5")
        needed = count * max(listwise, 1) * self.family.longest if self.family else 0
        if listwise:
            empty = self._runs(Group(Item(""), [], []), [Item("")] * listwise, self.spec.listwise)
            needed += max(0, sum(len(ids) for _, ids in empty) - self.fixed)
        if self.fixed + needed + 2 > self.spec.max_length:
            raise UserError(
                f"{place or '--listwise'}: the template and pictures take up to {self.fixed + needed} tokens, and are "
                f"never cut: lower --image-tokens or raise --max-length {self.spec.max_length}"
            )

    def _runs(self, group: Group, docs: list[Item], template: str | None) -> list[Run]:
        if template is None:
            texts = iter([("query", group.query.text), ("0", docs[0].text)])
            framed = (next(texts) if token is None else (None, token) for token, _ in self.frame)
            return [(name, self.tokenizer.text(part) if name else [part]) for name, part in framed]  # type: ignore[arg-type,list-item]
        numbered = "".join(f"\nDocument {at + 1}: {{document}}" for at in range(len(docs)))
        fields = {"query": group.query, "instruction": Item(group.instruction or self.spec.instruction)}
        if "{query_pictures}" in template:
            fields |= {"query": Item(group.query.text), "query_pictures": Item("", group.query.pictures)}
        runs: list[Run] = []
        text, spans, order = "", list[tuple[str, int, int]](), itertools.count()

        def flush() -> None:
            nonlocal text
            ids, offsets = self.tokenizer.markup(text)
            ends, done = [end for _, end in offsets], 0
            for name, start, end in spans:  # a token that reaches into the template belongs to the template
                first, last = max(done, bisect_right(ends, start)), bisect_right(ends, end)
                first += first < last and bool(text[offsets[first][0] : start].strip())
                runs.extend([(None, ids[done:first]), (name, ids[first:last])])
                done = max(first, last)
            runs.append((None, ids[done:]))
            text = ""
            spans.clear()

        for at, word in enumerate(FIELD.split(template.replace("{documents}", numbered))):
            if at % 2 == 0:
                text += word
            elif word == "break":
                flush()
            else:
                name = str(next(order)) if word == "document" else word
                item = docs[int(name)] if word == "document" else fields[word]
                for picture in item.pictures:
                    flush()
                    runs.append((None, self.family.ids(picture)))  # type: ignore[union-attr]
                protected = self.tokenizer.protect(item.text)
                spans.append((name, len(text), len(text) + len(protected)))
                text += protected
        flush()
        return runs

    def tokens(self, group: Group, docs: list[Item], listed: bool = False) -> tuple[Tokens, int]:
        """One sequence, and how many tokens were cut from it."""
        if not self.family and any(item.pictures for item in (group.query, *docs)):
            raise UserError("a picture needs a vision-language model")
        runs = self._runs(group, docs, self.spec.listwise if listed else self.spec.template)
        whole = sum(len(ids) for _, ids in runs)
        for name, ids in runs:
            if name == "query" or (name == "instruction" and group.instruction not in (None, self.spec.instruction)):
                del ids[self.query_cap if name == "query" else self.spec.max_length // 2 :]
        over = sum(len(ids) for _, ids in runs) - self.spec.max_length
        for wanted in (str.isdigit, "query".__eq__, "instruction".__eq__) if over > 0 else ():
            over -= cut_longest([ids for name, ids in runs if name and wanted(name)], over)
        if over > 0:
            raise UserError(f"the template and pictures are {over} tokens over --max-length {self.spec.max_length}")
        row = np.array([token for _, ids in runs for token in ids], dtype=np.int64)
        types = np.repeat([kind for _, kind in self.frame], [len(ids) for _, ids in runs]) if self.has_types else None
        last = len(row) - 1
        while self.spec.scorer == "cross-encoder" and last and row[last] == self.packer.config.pad_token_id:
            last -= 1  # as the stock heads of causal models do
        positions = self.family.positions(row, _pictures(group, docs)) if self.family else None
        return Tokens(row, np.array([last if self.reads_last else 0]), types, positions), whole - len(row)

    def cost(self, group: Group) -> float:
        def estimate(item: Item) -> float:
            return len(item.text) / 4 + (len(item.pictures) * self.family.longest if self.family else 0)

        head = self.fixed + min(estimate(group.query), self.query_cap)
        docs = [min(estimate(doc), self.spec.max_length - head) for doc in group.docs]
        shares = self.packer.family and self.packer.family.causal
        return head * (1 if shares else len(docs)) + sum(docs) + sum(docs[at] for at in group.listed)

    def _piece(self, part: Part, cuts: list[int], weight: float) -> Piece:
        needs = frozenset([PICTURES] * bool(part.pictures) + [SPLIT] * (part.known is not None))
        counts = Counter({"tokens": sum(len(s.ids) for s in part.sequences), "pairs": part.size * (not part.listed)})
        counts.update({"sequences cut": sum(cut > 0 for cut in cuts), "tokens cut": sum(cuts)})
        return Piece(part, self.packer.shape(part.sequences), weight, needs, counts)

    def listed(self, group: Group) -> Piece:
        docs = [group.docs[at] for at in group.listed]
        sequence, cut = self.tokens(group, docs, listed=True)
        labels = [group.labels[at] for at in group.listed]
        best = [float(label == max(labels)) for label in labels]
        return self._piece(Part([sequence], _pictures(group, docs), best, None, listed=True), [cut], 1)

    def encode(self, group: Group) -> list[Piece]:
        """As few pieces as fit the token budget."""
        if not group.docs:  # a query for which the retriever found nothing
            return [self._piece(Part([self.tokens(Group(Item(""), [], []), [Item("")])[0]], [], [0.0], None), [], 0)]
        sequences, cuts = map(list, zip(*(self.tokens(group, [doc]) for doc in group.docs), strict=True))
        bounds, pieces = self.packer.bounds(sequences, self.budget), []
        known: Any = {} if len(bounds) > 1 and not self.pointwise else None
        for start, end in bounds:
            own = group.take(range(start, end)) if self.pointwise else group
            shown = _pictures(group, group.docs[start:end])
            part = Part(sequences[start:end], shown, own.labels, own.teacher, start * (not self.pointwise), known)
            pieces.append(self._piece(part, cuts[start:end], end - start if self.pointwise else 1 / len(bounds)))
        return pieces + ([self.listed(group)] if group.listed else [])

    def show(self, group: Group) -> None:
        ids = self.tokens(group, group.docs[:1])[0].ids
        ids = np.where(ids < 0, self.family.token, ids) if self.family else ids
        log.say(f"\nthe first pair, in {len(ids)} tokens:\n{self.tokenizer.stock.decode(ids.tolist())}")


def _pictures(group: Group, docs: list[Item]) -> list[Any]:
    return [picture for item in (group.query, *docs) for picture in item.pictures]

"""TREC runs and qrels from scored groups, and fusion with the retriever's scores."""

from collections import Counter
from collections.abc import Sequence
from urllib.parse import quote

from engine import files
from engine.retrieval.groups import Group, Item
from engine.retrieval.judgements import trec_order


def _id(item: Item) -> str:
    """One word. Without an id it is the content's digest: a place in the row would give the label away."""
    if item.id:
        return "".join(quote(char) if char.isspace() else char for char in item.id)
    return files.digest(item.text, [picture.digest for picture in item.pictures])[:12]


def _unique(name: str, seen: Counter[str]) -> str:
    """A name that comes again gets a suffix, which may be taken too."""
    seen[name] += 1
    return name if seen[name] == 1 else _unique(f"{name}-{seen[name]}", seen)


class Lines:
    """Formats groups one after another. An id that comes again, as a query or within one, gets a suffix."""

    def __init__(self) -> None:
        self.queries = Counter[str]()

    def ids(self, group: Group) -> tuple[str, list[str]]:
        """Those that the next group's query and documents have in the files."""
        seen = Counter[str]()
        return _unique(_id(group.query), self.queries), [_unique(_id(doc), seen) for doc in group.docs]

    def __call__(self, group: Group, scores: Sequence[float]) -> tuple[str, str]:
        """The group's lines of the run, and of the qrels."""
        query, docs = self.ids(group)
        ranked = enumerate(trec_order(scores, docs), 1)
        run = "".join(f"{query} Q0 {docs[at]} {rank} {scores[at]!r} zeroloop\n" for rank, at in ranked)
        if not any(group.grades):  # trec_eval would count a query with no positive as 0
            return run, ""
        return run, "".join(f"{query} 0 {doc} {grade}\n" for doc, grade in qrels(group, docs).items())


def qrels(group: Group, ids: list[str]) -> dict[str, int]:
    """The group's grades by the `ids` of its documents. The positives that it missed get ids that are not those."""
    seen = Counter(ids)
    missed = [_unique(f"missed-{at}", seen) for at in range(len(group.missed))]
    return dict(zip(ids + missed, group.grades, strict=True))


def _scaled(values: Sequence[float]) -> list[float]:
    low = min(values, default=0)
    span = max(values, default=0) - low
    return [(value - low) / (span or 1) for value in values]


def fuse(scores: Sequence[float], retriever: Sequence[float], weight: float) -> list[float]:
    """A weighted mean of the two, each scaled to run from 0 to 1 within the query."""
    pairs = zip(_scaled(scores), _scaled(retriever), strict=True)
    return [(1 - weight) * ours + weight * theirs for ours, theirs in pairs]

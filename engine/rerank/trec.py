"""TREC runs and qrels from scored groups, and fusion with the retriever's scores."""

from collections import Counter
from collections.abc import Sequence
from urllib.parse import quote

from engine import files
from engine.rerank.groups import Group, Item


def _word(name: str) -> str:
    return "".join(quote(char) if char.isspace() else char for char in name)


def _id(item: Item) -> str:
    """Without an id, the content's digest: a place in the row would give the label away."""
    return _word(item.id) if item.id else files.digest(item.text, [picture.digest for picture in item.pictures])[:12]


class Lines:
    """Formats groups one after another. An id that comes again, as a query or within one, gets a suffix."""

    def __init__(self) -> None:
        self.queries = Counter[str]()

    def __call__(self, group: Group, scores: Sequence[float]) -> tuple[str, str]:
        """The group's lines of the run, and of the qrels."""

        def unique(name: str, seen: Counter[str]) -> str:
            seen[name] += 1
            return name if seen[name] == 1 else f"{name}-{seen[name]}"

        query, seen = unique(_id(group.query), self.queries), Counter[str]()
        docs = [unique(_id(doc), seen) for doc in group.docs]
        ranked = sorted(zip(scores, docs, strict=True), reverse=True)  # ties fall as in trec_eval
        run = "".join(f"{query} Q0 {doc} {rank} {score!r} zeroloop\n" for rank, (score, doc) in enumerate(ranked, 1))
        names = [*docs, *(f"missed-{at}" for at in range(len(group.missed)))]
        qrels = "".join(f"{query} 0 {doc} {grade}\n" for doc, grade in zip(names, group.grades, strict=True))
        return run, qrels * any(group.grades)  # trec_eval would count a query with no positive as 0


def fuse(scores: Sequence[float], retriever: Sequence[float], weight: float) -> list[float]:
    """A weighted mean of the two, each scaled to run from 0 to 1 within the query."""

    def scaled(values: Sequence[float]) -> list[float]:
        low, high = min(values, default=0), max(values, default=0)
        return [(value - low) / (high - low or 1) for value in values]

    return [
        (1 - weight) * ours + weight * theirs for ours, theirs in zip(scaled(scores), scaled(retriever), strict=True)
    ]

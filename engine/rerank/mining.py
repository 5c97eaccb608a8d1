"""First-stage rankings over a corpus, and the rows that are made of them."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from engine import log
from engine.errors import UserError, require
from engine.rerank import pool
from engine.rerank.groups import Group, Groups, Item

import numpy as np


class Bm25:
    """Ranks a corpus's texts for a query."""

    def __init__(self, corpus: Sequence[Item]) -> None:
        bm25s = require("bm25s", "mine")
        self.corpus, self.index = corpus, bm25s.BM25()
        self.words = functools.partial(bm25s.tokenize, show_progress=False)
        words = self.words(item.text for item in corpus)
        if not any(words.ids):
            raise UserError("BM25 finds no word in the corpus: give a retriever's ranking as --run")
        self.index.index(words, show_progress=False)

    def __call__(self, group: Group, depth: int) -> Group:
        """The group with the best `depth` documents as its candidates, labelled by what it knew."""
        words = self.words([group.query.text], return_ids=False)[0]
        scores = self.index.get_scores(words) if words else np.zeros(len(self.corpus))
        if not scores.any():
            log.warn_once("BM25 matches no word of some queries, whose ranking is arbitrary; it splits text at spaces")
        best = np.argpartition(-scores, min(depth, len(scores)) - 1)[:depth]
        best = best[np.lexsort((best, -scores[best]))]
        docs, judged = [self.corpus[at] for at in best], list(zip(group.docs, group.labels, strict=True))
        labels = [max((label for known, label in judged if same(doc, known)), default=0.0) for doc in docs]
        missed = [label for known, label in judged if label > 0 and not any(same(doc, known) for doc in docs)]
        return replace(group, docs=docs, labels=labels, teacher=None, retriever=scores[best].tolist(), missed=missed)


@functools.lru_cache(4096)
def identity(item: Item) -> Any:
    """Corpora repeat texts under several ids, and a copy of a positive is no negative."""
    return " ".join(item.text.split()), tuple(picture.digest for picture in item.pictures)


def same(a: Item, b: Item) -> bool:
    return (a.id is not None and a.id == b.id) or identity(a) == identity(b)


def own_documents(groups: Groups) -> list[Item]:
    """Where there is no corpus: every document that the data holds."""
    return list({identity(doc): doc for group in groups for doc in group.docs}.values())


def with_known_positives(groups: Groups) -> Iterator[Group]:
    """Each group, with the positives of the other rows that have its query."""
    rows_of: defaultdict[int, list[int]] = defaultdict(list)
    for at, key in enumerate(keys := groups.rows.keys.tolist()):
        rows_of[key].append(at)
    for at, group in enumerate(groups):
        docs, labels = list(group.docs), list(group.labels)
        for other in (groups[row] for row in rows_of[keys[at]] if row != at):
            if (other.query, other.instruction) == (group.query, group.instruction):
                for doc, label in zip(other.docs, other.labels, strict=True):
                    if label > 0 and (doc, label) not in zip(docs, labels, strict=True):
                        docs.append(doc)
                        labels.append(label)
        yield replace(group, docs=docs, labels=labels, teacher=None, retriever=None)


def corpus(sources: Sequence[str], cfg: Any) -> list[str]:
    return [
        *cfg.corpus,
        *(file for source in sources for file in pool.beir_files(source, "train")[1].get("corpus", ())),
    ]


def with_window(judged: Group, ranked: Group, first: int, last: int) -> Group:
    """The known positives, then the documents at ranks `first` to `last` that are none of them."""
    positives = [(doc, label) for doc, label in zip(judged.docs, judged.labels, strict=True) if label > 0]
    window = (doc for doc in ranked.docs[first - 1 : last] if doc.text.strip() or doc.pictures)
    negatives = {identity(doc): doc for doc in window if not any(same(doc, known) for known, _ in positives)}
    docs, labels = [doc for doc, _ in positives] + list(negatives.values()), [label for _, label in positives]
    return Group(judged.query, docs, labels + [0.0] * len(negatives), instruction=judged.instruction)


def _json(item: Item) -> Any:
    parts = {"id": item.id, "text": item.text, "image": [picture.path for picture in item.pictures]}
    return {key: value for key, value in parts.items() if value} if item.id or item.pictures else item.text


def training_row(group: Group) -> dict[str, Any]:
    row: dict[str, Any] = {"query": _json(group.query)}
    for side, places in (("pos", np.flatnonzero(group.labels)), ("neg", np.flatnonzero(np.equal(group.labels, 0)))):
        part = group.take(places.tolist())
        row |= {side: list(map(_json, part.docs))} | ({f"{side}_scores": part.teacher} if group.teacher else {})
        row |= {"pos_labels": part.labels} if set(part.labels) - {0, 1} else {}
    return row | ({"instruction": group.instruction} if group.instruction else {})


def candidate_row(group: Group) -> dict[str, Any]:
    row = {"query": _json(group.query), "docs": list(map(_json, group.docs)), "labels": group.labels}
    more = {"retriever_scores": group.retriever, "missed": list(group.missed), "instruction": group.instruction}
    return row | {key: value for key, value in more.items() if value}

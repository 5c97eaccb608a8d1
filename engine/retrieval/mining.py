"""First-stage rankings over a corpus, and the rows that are made of them."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from engine import log
from engine.data import index, sets, sources
from engine.data.values import BadRow, is_number
from engine.distributed import World
from engine.errors import UserError, require
from engine.retrieval import formats, judgements, pool
from engine.retrieval.entries import Entry
from engine.retrieval.groups import Group, Groups, Item, Lookup, Sources
from engine.retrieval.labels import refuse_unclear

import numpy as np

Identity = tuple[str, tuple[str, ...]]
# Thai, Lao, Myanmar, Khmer, Japanese and Chinese have no spaces between words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_WORD = rf"[{_UNSPACED}]+|\b\w\w+\b"


def _spaced(text: str) -> str:
    """Where words aren't set apart, each character and each pair of neighbours stands for one."""

    def grams(run: re.Match[str]) -> str:
        pairs = (run[0][at : at + 2] for at in range(len(run[0]) - 1))
        return " ".join(["", *run[0], *pairs, ""])

    return _UNSPACED_RUN.sub(grams, text)


@functools.lru_cache(4096)
def identity(item: Item) -> Identity:
    """Corpora repeat texts under several ids, and a copy of a positive is no negative."""
    return " ".join(item.text.split()), tuple(picture.digest for picture in item.pictures)


def _marks(item: Item) -> list[Identity | str]:
    """Two documents that share a mark are the same one."""
    return [identity(item)] if item.id is None else [identity(item), item.id]


def same(a: Item, b: Item) -> bool:
    """Whether two documents have one id or one content."""
    return any(mark in _marks(b) for mark in _marks(a))


def _positives(group: Group) -> list[tuple[Item, float]]:
    return [(doc, label) for doc, label in zip(group.docs, group.labels, strict=True) if label > 0]


def _label_by(positives: Iterable[tuple[Item, float]], docs: Iterable[Item]) -> list[float]:
    """For each document, the best grade that it has among the positives; else 0."""
    grades: dict[Identity | str, float] = {}
    for positive, grade in positives:
        for mark in _marks(positive):
            grades[mark] = max(grade, grades.get(mark, 0.0))
    return [max(grades.get(mark, 0.0) for mark in _marks(doc)) for doc in docs]


def _is_query(doc: Item, query: Item) -> bool:
    return doc.pictures == query.pictures and judgements.is_own_entry(query.id, query.text, doc.id, doc.text)


def candidates(group: Group, docs: Sequence[Item], scores: Sequence[float], depth: int) -> Group:
    """The group with the first `depth` of a retriever's documents as its candidates, labelled by what it knew.

    The query's own entry is passed over, so give one document more.
    """
    positives = _positives(group)
    labels = _label_by(positives, docs)
    ranked = replace(group, docs=list(docs), labels=labels, teacher=None, retriever=list(scores))
    others = [at for at, doc in enumerate(docs) if labels[at] or not _is_query(doc, group.query)]
    ranked = ranked.take(others[:depth])
    found = {mark for doc in ranked.docs for mark in _marks(doc)}
    missed = [grade for doc, grade in positives if found.isdisjoint(_marks(doc))]
    return replace(ranked, missed=[*group.missed, *missed])


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the highest scores, the highest first."""
    best = np.argpartition(-scores, min(count, len(scores)) - 1)[:count]
    return best[np.lexsort((best, -scores[best]))]


class Bm25:
    """Ranks a corpus's texts for a query."""

    def __init__(self, corpus: Sequence[Item]) -> None:
        bm25s = require("bm25s", "mine")
        self.corpus = corpus
        self.words = functools.partial(bm25s.tokenize, token_pattern=_WORD, show_progress=False)
        words = self.words(_spaced(item.text) for item in corpus)
        if not any(words.ids):
            raise UserError("BM25 finds no word in the corpus: give a retriever's ranking as --run")
        self.index = bm25s.BM25()
        self.index.index(words, show_progress=False)

    def __call__(self, group: Group, depth: int) -> Group:
        """The group with the best `depth` documents as its candidates, labelled by what it knew."""
        (words,) = self.words([_spaced(group.query.text)], return_ids=False)
        scores = self.index.get_scores(words) if words else np.zeros(len(self.corpus))
        if not scores.any():
            log.warn_once("BM25 matches no word of some queries, whose ranking is arbitrary")
        best = _best(scores, depth)
        docs = [self.corpus[at] for at in best]
        if any(_is_query(doc, group.query) for doc in docs):
            best = _best(scores, depth + 1)
            docs = [self.corpus[at] for at in best]
        return candidates(group, docs, scores[best].tolist(), depth)


def _query_row(record: Any, place: str) -> Entry:
    if isinstance(record, list) and len(record) == 1:  # a table of one column, with no header
        if is_number(record[0]):
            raise BadRow("the row has a number and no text: if that is the query, add the header query")
        record = {"text": record[0]}
    query = pool.row_entry(record, "queries")
    if query.images:
        raise BadRow("a query with a picture needs a retriever's ranking, as --run")
    if "\t" in str(query.text) and place.rpartition(":")[0].endswith(".txt"):
        raise BadRow("the line holds a tab: if it has an id and a text, name the file .tsv")
    index.encode(query)  # which refuses what is not valid text
    return query


def read_queries(cfg: Sources, world: World) -> Groups:
    """`--queries` alone, as groups with no candidates. They need no ids, and a .txt file has one on each line."""

    def fill(builder: index.Builder, paths: Sequence[str]) -> None:
        def take(query: Entry, place: str) -> None:
            builder.add([tuple(query), [], []], place, key=query.text)

        builder.prose = True
        for source in paths:
            builder.recognised(source, "queries with no labels")
            builder.read(source, formats.NAMES, take, "queries", _query_row)
        for source in cfg.corpus:  # which keeps an output from replacing it
            for path in sources.expand(source, "train").paths:
                builder.watch(path)

    # --columns may name fields of the corpus, which is read apart.
    own = replace(cfg, columns=tuple(entry for entry in cfg.columns if not entry.startswith("corpus.")))
    return Groups(sets.read(cfg.queries, own, world, sets.Format(fill, pool.cache_key(cfg), "query"), "data"))


def own_documents(groups: Groups) -> list[Item]:
    """Where there is no corpus: every document that the data holds.

    Rows may each number their own documents, so an id that several texts have says nothing, and is dropped.
    """
    docs = {}
    contents = defaultdict(set)
    for doc in itertools.chain((doc for group in groups for doc in group.docs), groups.inline_corpus()):
        docs[identity(doc)] = doc
        contents[doc.id].add(identity(doc))
    return [doc if len(contents[doc.id]) == 1 else doc._replace(id=None) for doc in docs.values()]


def with_known_positives(groups: Groups) -> Iterator[Group]:
    """One group for each query: its first row, with the positives of its other rows."""
    refuse_unclear(groups.rows)
    rows_by_text = defaultdict(list)
    for at, key in enumerate(groups.rows.keys[groups.chosen].tolist()):
        rows_by_text[key].append(at)
    for places in rows_by_text.values():
        rows_by_query = defaultdict(list)
        for at in places:
            row = groups[at]
            rows_by_query[row.query, row.instruction].append(row)
        for first, *others in rows_by_query.values():
            judged = dict.fromkeys(zip(first.docs, first.labels, strict=True))
            for other in others:
                judged.update(dict.fromkeys(_positives(other)))
            docs = [doc for doc, _ in judged]
            labels = [label for _, label in judged]
            yield replace(first, docs=docs, labels=labels, teacher=None, retriever=None)


def corpus(sources: Sequence[str], cfg: Lookup) -> list[str]:
    """The files of `--corpus`, and those of the BEIR folders among the sources."""
    files = list(cfg.corpus)
    for source in sources:
        _, beside = pool.beir_files(source, "train")
        files += beside.get("corpus", [])
    return files


def with_window(judged: Group, ranked: Group, first: int, last: int) -> Group:
    """The known positives, then the documents at ranks `first` to `last` that are neither those nor the query."""
    positives = _positives(judged)
    window = [doc for doc in ranked.docs[first - 1 : last] if doc.text.strip() or doc.pictures]
    unjudged = (doc for doc, label in zip(window, _label_by(positives, window), strict=True) if not label)
    negatives = {identity(doc): doc for doc in unjudged if not _is_query(doc, judged.query)}
    docs = [doc for doc, _ in positives] + list(negatives.values())
    labels = [grade for _, grade in positives] + [0.0] * len(negatives)
    return Group(judged.query, docs, labels, instruction=judged.instruction)


def _json(item: Item) -> str | dict[str, Any]:
    if not item.id and not item.pictures:
        return item.text
    parts = {"id": item.id, "image": [picture.path for picture in item.pictures]}
    return {key: value for key, value in parts.items() if value} | {"text": item.text}


def training_row(group: Group) -> dict[str, Any]:
    """The group as a row of the native format."""
    positives = group.take([at for at, label in enumerate(group.labels) if label > 0])
    negatives = group.take([at for at, label in enumerate(group.labels) if label <= 0])
    row: dict[str, Any] = {"query": _json(group.query)}
    row["pos"] = list(map(_json, positives.docs))
    row["neg"] = list(map(_json, negatives.docs))
    if any(grade != 1 for grade in positives.labels):
        row["pos_labels"] = positives.labels
    if group.teacher:
        row["pos_scores"] = positives.teacher
        row["neg_scores"] = negatives.teacher
    if group.instruction:
        row["instruction"] = group.instruction
    return row


def candidate_row(group: Group) -> dict[str, Any]:
    """The group as a labelled list, for evaluation."""
    row = {"query": _json(group.query), "docs": list(map(_json, group.docs)), "labels": group.labels}
    more = {"retriever_scores": group.retriever, "missed": list(group.missed), "instruction": group.instruction}
    return row | {key: value for key, value in more.items() if value}

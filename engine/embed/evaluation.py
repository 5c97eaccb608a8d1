"""Retrieval from each dev set's whole corpus, and ranking metrics of what was found."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from engine.distributed import World
from engine.embed.data import DevSet, content
from engine.embed.options import Embedding
from engine.embed.retrieval import Hits, Index, Vectors
from engine.retrieval.groups import Group, Item
from engine.retrieval.judgements import is_own_entry
from engine.retrieval.metrics import Metrics

from torch import nn

_FULL_DEPTH = 1000  # for a measure with no cut-off, as in TREC


def depth_for(measures: Sequence[str]) -> int:
    """How many documents a query must retrieve for these measures."""
    return max(measure.params.get("cutoff", _FULL_DEPTH) for measure in Metrics(measures).measures.values())


def retrieve(index: Index, dev: DevSet, depth: int, width: int | None = None) -> Iterator[Group]:
    """Collective. Each query with the documents that it finds in `index`, labelled, and their scores as `retriever`.

    A query's own entry in the corpus is passed over.
    """
    for hits, judged in zip(index.search(dev.queries, depth + 1, width), dev.queries, strict=True):
        yield labelled(judged, hits, dev.corpus, depth)


def labelled(judged: Group, hits: Hits, corpus: Sequence[Item], depth: int) -> Group:
    """The query with its best `depth` hits as its documents, which are known by their texts."""
    found = [corpus[at] for at in hits.places]
    scores = hits.scores.tolist()
    grades: dict[str, float] = {}
    for doc, label in zip(judged.docs, judged.labels, strict=True):
        grades[content(doc.text)] = max(label, grades.get(content(doc.text), 0.0))
    labels = [grades.pop(content(doc.text), 0.0) for doc in found]
    ranked = replace(judged, docs=found, labels=labels, retriever=scores, missed=[*judged.missed, *grades.values()])
    query = judged.query
    kept = [
        at for at, doc in enumerate(found) if labels[at] or not is_own_entry(query.id, query.text, doc.id, doc.text)
    ]
    return ranked.take(kept[:depth])


def evaluate(
    engine: nn.Module, dev: Mapping[str, DevSet], cfg: Embedding, budget: int, world: World, check: Callable[[], None]
) -> dict[str, float]:
    """Collective. `NAME/MEASURE` for every dev set and each of `--metrics`; `NAME-64d/MEASURE` for `--matryoshka 64`.

    `budget` is the tokens of a call. `check` is called now and then, and may raise to stop.
    """
    values: dict[str, float] = {}
    for name, dev_set in dev.items():
        with Index(Vectors(engine, budget, world, check), dev_set.corpus) as index:
            for width in index.spec.widths(cfg.matryoshka):
                metrics = Metrics(cfg.metrics)
                for found in retrieve(index, dev_set, depth_for(cfg.metrics), width):
                    metrics.add(found, found.retriever or [])
                prefix = name if width == index.spec.width else f"{name}-{width}d"
                values |= {f"{prefix}/{measure}": value for measure, value in metrics.result(prefix).items()}
    return values

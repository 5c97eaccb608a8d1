"""A reranker's predictions: a `score` for a pair, and `scores` for a row that lists its documents."""

from collections.abc import Iterator, Sequence
from typing import Any

from engine.data import pictures
from engine.data.index import Builder, Rows
from engine.data.values import BadRow
from engine.rerank import evaluation
from engine.rerank.reranker import Reranker
from engine.retrieval import entries, formats
from engine.retrieval.entries import Entry
from engine.retrieval.groups import Group, Item


class _Groups(Sequence[Group]):
    """What `Predictor.read` gave, as groups."""

    def __init__(self, inputs: Sequence[Any], rows: Rows) -> None:
        self.inputs = inputs
        self.rows = rows

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, at: Any) -> Any:
        stored = self.inputs[at]
        query, *docs = map(self._item, stored["items"])
        return Group(query, docs, [0.0] * len(docs), instruction=stored["instruction"])

    def _item(self, stored: dict[str, Any]) -> Item:
        return Item(stored["text"], tuple(pictures.find(self.rows, digest) for digest in stored["pictures"]))


def _stored(item: Entry, builder: Builder, folder: str) -> dict[str, Any]:
    if item.text is None:
        raise BadRow(f"there is only the id {item.id}, and no text: score_rerank.py looks ids up in a corpus")
    return {"text": item.text, "pictures": [pictures.add(builder, name, folder) for name in item.images]}


class Predictor:
    """Takes the rows that training takes. Unlike there, those that share a query are not joined."""

    names = formats.NAMES

    def __init__(self, checkpoint: str, image_root: str | None = None, **loading: Any) -> None:
        self.checkpoint = checkpoint
        self.image_root = image_root
        self.loading = loading

    def read(self, record: dict[str, Any] | list[Any], place: str, builder: Builder) -> dict[str, Any]:
        """A query and its documents."""
        if isinstance(record, list):
            columns = ["query", "document"] if len(record) == 2 else formats.name_columns(record)
            record = dict(zip(columns, record, strict=True))
        for name in entries.LABEL:
            record.pop(name, None)
        draft = formats.draft(record, needs_label=False)
        source = place.rpartition(":")[0]
        is_pair = draft.format == formats.UNLABELLED_PAIRS
        builder.recognised(source, "pairs" if is_pair else "lists of documents")
        folder = formats.picture_folder(source, self.image_root)
        items = [_stored(item, builder, folder) for item in (draft.query, *draft.docs)]
        return {"items": items, "instruction": draft.instruction, "is_pair": is_pair}

    def predict(self, inputs: Sequence[Any], rows: Rows) -> Iterator[dict[str, Any]]:
        """A row's scores are in the order of its documents, where positives come before negatives."""
        has_pictures = rows.db.execute("SELECT 1 FROM pictures").fetchone() is not None
        reranker = Reranker(self.checkpoint, pictures=has_pictures, **self.loading)
        scored = evaluation.score(reranker.scorer, _Groups(inputs, rows), reranker.world)
        for at, (_, scores) in enumerate(scored):
            yield {"score": scores[0]} if inputs[at]["is_pair"] else {"scores": scores}

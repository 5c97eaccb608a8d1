"""An embedder's predictions: a `vector` for each text."""

from collections.abc import Iterator, Sequence
from typing import Any

from engine.data.index import Builder, Rows
from engine.data.values import BadRow, as_text, first_key, shown
from engine.embed.embedder import Embedder
from engine.embed.spec import Kind
from engine.errors import UserError
from engine.retrieval import entries, formats
from engine.retrieval.groups import Group, Item

_DOCUMENT = ("document", "doc", "passage", "positive", "answer")
_EITHER = (*entries.TEXT, "sentence")
_BLOCK = 100_000  # so many vectors are in memory at a time


class Predictor:
    """A file holds one kind of text, as its field's name or `--embed-as` says."""

    names = {*formats.NAMES, *_EITHER}

    def __init__(self, checkpoint: str, embed_as: Kind | None = None, **loading: Any) -> None:
        self.checkpoint = checkpoint
        self.embed_as = embed_as
        self.loading = loading
        self.kinds: set[Kind | None] = set()  # None: the row does not say

    def _field(self, record: dict[str, Any]) -> tuple[str, Kind | None]:
        """The one with the text, and its kind."""
        query = first_key(record, entries.QUERY_TEXT)
        document = first_key(record, _DOCUMENT)
        either = first_key(record, _EITHER)
        asked = self.embed_as
        if query and (document or either) and not asked:
            raise BadRow(f"the row has both {query} and {document or either}: choose with --embed-as")
        named = query or document
        if asked:
            named = query if asked == "query" else document
        field = named or either
        if field is None:
            wanted = asked or "text"
            raise BadRow(f"no {wanted} among the fields {shown(list(record))}: name it with --columns text=FIELD")
        if asked or field == either:
            return field, asked
        return field, "query" if field == query else "document"

    def read(self, record: dict[str, Any] | list[Any], place: str, builder: Builder) -> dict[str, str]:
        """A text, after its title if it has one, and its instruction."""
        if isinstance(record, list):
            if len(record) > 1:
                raise BadRow("can't tell which column is the text: add a header, or --columns id=1 text=2")
            record = {"text": record[0]}
        field, kind = self._field(record)
        if self.kinds - {kind}:
            raise BadRow(f"{field} is another kind of text than the rows before have: give each kind a file")
        self.kinds.add(kind)
        builder.recognised(place.rpartition(":")[0], f"each {kind or 'text'} in the field {field}")

        value = record[field]
        if not isinstance(value, dict):
            value = {"text": value, "title": None if kind == "query" else record.get("title")}
        entry = entries.entry(value, field, may_be_empty=kind != "query", is_query=kind == "query")
        if entry.images or any(record.get(name) for name in entries.ANY_IMAGE):
            raise BadRow("an embedder reads text alone, and the row has a picture")
        instruction = as_text(record.get("instruction"), "instruction", True) if kind == "query" else ""
        return {"text": entry.text or "", "instruction": instruction}

    def predict(self, inputs: Sequence[Any], rows: Rows) -> Iterator[dict[str, Any]]:
        """As `Embedder.encode` gives them."""
        embedder = Embedder(self.checkpoint, **self.loading)
        (kind,) = self.kinds
        spec = embedder.spec
        if kind is None and (spec.query_prompt != spec.document_prompt or spec.lengths):
            raise UserError("this model reads queries and documents differently: give --embed-as query or document")
        for start in range(0, len(inputs), _BLOCK):
            block = (inputs[at] for at in range(start, min(start + _BLOCK, len(inputs))))
            contents = [Group(Item(own["text"]), [], [], instruction=own["instruction"] or None) for own in block]
            texts = contents if kind == "query" else [content.query for content in contents]
            for vector in embedder.encode(texts, kind or "document"):
                yield {"vector": vector}

"""A query or a document as files give it: a text, an object, or an id to look up."""

from typing import Any, NamedTuple

from engine.data import pictures
from engine.data.values import BadRow, as_id, as_list, as_text, first_key, shown

QUERY = ("query", "anchor", "question", "qtext", "sentence1", "text1", "query_txt")
DOCUMENT = ("document", "doc", "passage", "answer", "atext", "response", "sentence2", "text2", "text")
TEXT = ("text", "txt", "contents", "content", "body", "abstract")
LABEL = ("label", "relevance", "score")
ID = ("_id", "id")
QUERY_ID = ("query_id", "qid")
DOCUMENT_ID = ("corpus_id", "doc_id", "docid", "did", "pid")
IMAGE = ("image", "images", "img_path", "image_path")
QUERY_IMAGE = ("query_image", "query_img_path")
QUERY_TEXT = (*QUERY, "query_text")
ANY_IMAGE = (*IMAGE, *QUERY_IMAGE)


class Entry(NamedTuple):
    """A query or a document as a file gives it. With a text of None, it is to be looked up by its id."""

    text: str | None
    images: tuple[str, ...] = ()
    id: str | None = None


def by_id(value: Any, what: str = "the id") -> Entry:
    """An entry that is to be looked up."""
    return Entry(None, (), as_id(value, what))


def entry(value: Any, what: str, may_be_empty: bool = False, is_query: bool = False) -> Entry:
    """A text, or an object with a text, a title, pictures and an id under any of their usual names."""
    if not isinstance(value, dict):
        return Entry(as_text(value, what, may_be_empty))
    if not all(map(str.islower, value)):
        value = {key.lower(): value[key] for key in value}
    if "bytes" in value:  # a picture stands where a text might
        value = {"image": dict(value), "id": value.get("id")}
    ids = (*QUERY_ID, *ID) if is_query else (*ID, *DOCUMENT_ID)
    text_key = first_key(value, (*QUERY_TEXT, *TEXT) if is_query else (*TEXT, *DOCUMENT))
    unknown = () if text_key else value.keys() - {*ids, *ANY_IMAGE, *LABEL, "title"}
    if unknown:
        raise BadRow(f"{what} has no text among the fields {shown(sorted(unknown))}: call it text, or use --columns")
    images = tuple(_picture(image, what) for image in as_list(value.get(first_key(value, ANY_IMAGE)), "image"))
    parts = (as_text(value.get(key), what, True) for key in ("title", text_key))
    text = as_text(" ".join(filter(None, parts)), what, may_be_empty or bool(images))
    name = value.get(first_key(value, ids))
    return Entry(text, images, None if name is None else as_id(name, f"the id of {what}"))


def _picture(value: Any, what: str) -> str:
    """A picture's path. Parquet holds a picture as its bytes, or as an object with `bytes` or a `path`."""
    if isinstance(value, dict):
        path = value.get("path")
        value = value.get("bytes") or path
    return pictures.extracted(value) if isinstance(value, bytes) else as_text(value, f"the picture of {what}")


def candidate(value: Any, what: str, may_be_empty: bool = False) -> Entry:
    """A document in a row's list, where an object with only an id refers to the corpus."""
    if not isinstance(value, dict):
        return Entry(as_text(value, what, may_be_empty))
    key = first_key(value, (*ID, *DOCUMENT_ID))
    if key and value.keys() <= {*ID, *DOCUMENT_ID, *LABEL}:
        return by_id(value[key], f"the id of {what}")
    return entry(value, what, may_be_empty)


def query(record: dict[str, Any], images: tuple[str, ...] = (*QUERY_IMAGE, *IMAGE)) -> Entry:
    """A row's query. `images` are the fields that may hold its picture."""
    key = first_key(record, QUERY_TEXT)
    if not record.keys().isdisjoint(QUERY_ID + images):
        return _spread(record, key, QUERY_ID, images, is_query=True)
    if key is None:
        raise BadRow(f"no query among the fields {shown(list(record))}: name it with --columns query=FIELD")
    return entry(record[key], key, is_query=True)


def document(record: dict[str, Any], key: str | None) -> Entry:
    """The one document of a row that holds a pair. Its text is in the field `key`."""
    return _spread(record, key, DOCUMENT_ID, IMAGE, is_query=False)


def _spread(
    record: dict[str, Any], key: str | None, ids: tuple[str, ...], images: tuple[str, ...], is_query: bool
) -> Entry:
    """A query or a document whose id, picture and title a row keeps in fields of their own."""
    fields = {"id": first_key(record, ids), "image": first_key(record, images), "title": None if is_query else "title"}
    parts = {name: record[field] for name, field in fields.items() if field and record.get(field) not in (None, "")}
    if key is None and "image" not in parts:
        return by_id(parts.get("id"))
    value = record[key] if key else None
    if parts:
        value = parts | (value if isinstance(value, dict) else {"text": value})
    return entry(value, key or "the text", is_query=is_query)

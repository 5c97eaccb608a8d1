"""Other tools' reranking records, recognised by their fields and turned into one kind of draft."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engine.data.values import BadRow, as_id, as_list, as_number, as_text, first_key, is_number, shown

QUERY = ("query", "anchor", "question", "qtext", "sentence1", "text1", "query_txt")
DOCUMENT = ("document", "doc", "passage", "answer", "atext", "response", "sentence2", "text2", "text")
DOCUMENTS = ("docs", "documents", "passages")
POSITIVE = ("pos", "positive", "positives", "positive_passages")
NEGATIVE = ("neg", "negative", "negatives", "negative_passages", "rejected_response")
POSITIVE_IDS, NEGATIVE_IDS = ("positive_document_ids", "pos_cand_list"), ("negative_document_ids", "neg_cand_list")
LABEL = ("label", "relevance", "score")
QUERY_ID, DOCUMENT_ID = ("query_id", "qid"), ("corpus_id", "doc_id", "docid", "did", "pid")
ID = ("_id", "id")
IMAGE = ("image", "images", "img_path", "image_path")
_TEXT, _QUERY_IMAGE = ("text", "txt", "contents", "content", "body", "abstract"), ("query_image", "query_img_path")
_LISTS = ("pos", "positives", "positive_passages", "neg", "negatives", "negative_passages")
NAMES = {
    *(
        *_TEXT,
        *_QUERY_IMAGE,
        "query_text",
        "query_modality",
        "prompt",
        "retriever_scores",
        "missed",
        "rank",
        "run_score",
    ),
    *(side + field for side in ("", "positive_", "negative_") for field in ("messages", "images")),
    *(*QUERY, *DOCUMENT, *DOCUMENTS, *POSITIVE, *NEGATIVE, *POSITIVE_IDS, *NEGATIVE_IDS, *LABEL, *QUERY_ID),
    *(*DOCUMENT_ID, *ID, *IMAGE, "title", "instruction", "labels", "scores"),
    *("pos_scores", "neg_scores", "pos_labels"),
}


class Entry(NamedTuple):
    """A query or a document as a file gives it. With a text of None, it is to be looked up by its id."""

    text: str | None
    images: tuple[str, ...] = ()
    id: str | None = None


@dataclass
class Draft:
    """A group, or with `partial` a few of a query's candidates, to be joined with the others."""

    format: str
    query: Entry
    docs: list[Entry]
    labels: list[float]
    teacher: list[float] | None = None
    instruction: str | None = None
    partial: bool = False
    retriever: list[float] | None = None
    missed: list[float] = field(default_factory=list)
    modality: str | None = None  # M-BEIR's, of the query
    warning: str | None = None


def entry(value: Any, what: str, may_be_empty: bool = False, is_query: bool = False) -> Entry:
    if not isinstance(value, dict):
        return Entry(as_text(value, what, may_be_empty))
    if not all(map(str.islower, value)):
        value = {key.lower(): value[key] for key in value}
    texts, ids = (
        ((*QUERY, "query_text", *_TEXT), (*QUERY_ID, *ID)) if is_query else ((*_TEXT, *DOCUMENT), (*ID, *DOCUMENT_ID))
    )
    text_key = first_key(value, texts)
    if text_key is None and (unread := value.keys() - {*ids, *IMAGE, *_QUERY_IMAGE, "title"}):
        raise BadRow(f"{what} has no text among the fields {shown(sorted(unread))}: call it text, or use --columns")
    pictures = value.get(first_key(value, (*IMAGE, *_QUERY_IMAGE)))
    images = tuple(as_text(name, f"the picture of {what}") for name in as_list(pictures, "image"))
    parts = (as_text(value.get(key), what, True) for key in ("title", text_key))
    text = as_text(" ".join(filter(None, parts)), what, may_be_empty or bool(images))
    key = first_key(value, ids)
    return Entry(text, images, as_id(value[key], f"the id of {what}") if value.get(key) is not None else None)


def _numbers(record: dict[str, Any], key: str, count: int, of: str) -> list[float] | None:
    if record.get(key) in (None, ""):
        return None
    numbers = [as_number(value, key) for value in as_list(record[key], key)]
    if len(numbers) != count:
        raise BadRow(f"{key} has {len(numbers)} values for {count} in {of}")
    return numbers


def _flat(
    record: dict[str, Any], key: str | None, ids: tuple[str, ...], images: tuple[str, ...], is_query: bool
) -> Entry:
    """A query or a document whose id, picture and title a record keeps in fields of their own."""
    beside = {"id": first_key(record, ids), "image": first_key(record, images), "title": None if is_query else "title"}
    parts = {name: record[field] for name, field in beside.items() if field and record.get(field) not in (None, "")}
    if key is None and "image" not in parts:
        return Entry(None, (), as_id(parts.get("id"), "the id"))
    value = record.get(key or "")
    whole = parts | (value if isinstance(value, dict) else {"text": value}) if parts else value
    return entry(whole, key or "the text", is_query=is_query)


def _query(record: dict[str, Any], images: tuple[str, ...] = (*_QUERY_IMAGE, *IMAGE)) -> Entry:
    key = first_key(record, (*QUERY, "query_text"))
    if key is None and first_key(record, (*images, *QUERY_ID)) is None:
        raise BadRow(f"no query among the fields {shown(list(record))}: name it with --columns query=FIELD")
    if key and record.keys().isdisjoint(QUERY_ID + images):
        return entry(record[key], key, is_query=True)
    return _flat(record, key, QUERY_ID, images, is_query=True)


def _sides(record: dict[str, Any], name: str, pos: list[Entry], neg: list[Entry]) -> Draft:
    """A row that lists its positives and its negatives."""
    if not pos and not neg:
        raise BadRow("the row has no candidates")
    grades = _numbers(record, "pos_labels", len(pos), "pos") or [1.0] * len(pos)
    if min(grades, default=1) <= 0:
        raise BadRow("pos_labels must be above 0")
    sides = _numbers(record, "pos_scores", len(pos), "pos"), _numbers(record, "neg_scores", len(neg), "neg")
    teacher = [*(sides[0] or ()), *(sides[1] or ())] or None
    if teacher and len(teacher) != len(pos + neg):
        raise BadRow("pos_scores and neg_scores must come together")
    return Draft(name, _query(record), pos + neg, grades + [0.0] * len(neg), teacher)


def _candidates(record: dict[str, Any], key: str | None, what: str) -> list[Entry]:
    """Under a name for one document, `[1, 2]` is that document's text."""
    value = record.get(key or "")
    if isinstance(value, str) and key not in _LISTS and "'" not in value and '"' not in value:
        return [entry(value, what)] if value else []
    return [entry(item, what) for item in as_list(value, key or "")]


def _listed(record: dict[str, Any], pos_key: str | None) -> Draft:
    keys = [key for key in record if key in NEGATIVE or (key[:3] == "neg" and re.fullmatch(r"neg(ative)?_?\d+", key))]
    pos = _candidates(record, pos_key, "a positive")
    neg = [doc for key in keys for doc in _candidates(record, key, "a negative")]
    if len(pos) == 1 and not keys and is_number(record.get(first_key(record, LABEL) or "")):
        return _pair(record, pos_key, True)  # its label says whether it is a positive
    single = pos_key in ("positive", "response") and not isinstance(record[pos_key], list)  # type: ignore[index]
    if pos_key == "positive_passages":
        name = "Tevatron"
    elif single:
        name = "sentence-transformers " + ("n-tuples" if len(keys) > 1 else "triplets" if keys else "positive pairs")
    else:
        name = "FlagEmbedding" if "prompt" in record else "native or FlagEmbedding rows"
    draft = _sides(record, name, pos, neg)
    draft.partial = single
    key = first_key(record, ("scores", "label", "score")) if single else None
    if key and isinstance(record[key], list):  # a teacher's score for each column
        draft.teacher = _numbers(record, key, len(draft.docs), "the row")
    elif key and len(draft.docs) == 2 and record[key] not in (None, ""):  # a teacher's margin
        draft.teacher, draft.partial = [as_number(record[key], key), 0.0], False
    if not single and any(
        pos_key == "pos" and doc.text == record.get(key)
        for key, docs in (("pos", pos), ("neg", neg))
        for doc in docs[:1]
    ):
        draft.warning = "a string stands where a list belongs, and is read as one document"
    return draft


def _swift(record: dict[str, Any]) -> Draft:
    def turn(messages: Any, images: Any, what: str) -> Entry:
        if not all(isinstance(message, dict) for message in as_list(messages, what)):
            raise BadRow(f"{what} must hold messages with a role and a content")
        said = [m.get("content") for m in as_list(messages, what) if m.get("role") != "system"]
        text, names = "\n".join(as_text(content, what, True) for content in said), as_list(images, "images")
        if text.count("<image>") not in (0, len(names)):
            raise BadRow(f"{what} has {text.count('<image>')} <image> marks for {len(names)} pictures")
        return entry({"text": text.replace("<image>", ""), "images": names}, what)

    def side(name: str) -> list[Entry]:
        turns = as_list(record.get(f"{name}_messages"), name)
        images = as_list(record.get(f"{name}_images"), name) or [None] * len(turns)
        if len(images) != len(turns):
            raise BadRow(f"{name}_images has {len(images)} entries for {len(turns)} in {name}_messages")
        return [turn(*pair, f"{name}_messages") for pair in zip(turns, images, strict=True)]

    query = turn(record.get("messages"), record.get("images"), "messages")
    draft = _sides(
        {"query": {"text": query.text, "images": list(query.images)}}, "ms-swift", side("positive"), side("negative")
    )
    system = [m.get("content") for m in as_list(record["messages"], "messages") if m.get("role") == "system"]
    draft.instruction = as_text(system[0], "the system message", True) if system else None
    return draft


def _labelled_list(record: dict[str, Any], key: str) -> Draft:
    docs = [entry(value, "a document", True) for value in as_list(record[key], key)]
    labels, teacher, retriever = (
        _numbers(record, name, len(docs), key) for name in ("labels", "scores", "retriever_scores")
    )
    if not docs:
        raise BadRow("the row has no candidates")
    grades = labels or _numbers(record, "label", len(docs), key) or teacher or [0.0] * len(docs)
    missed = [as_number(value, "missed") for value in as_list(record.get("missed"), "missed")]
    name = "labelled lists" if labels or teacher or "label" in record else "unlabelled lists"
    warning = "there are no labels, so each score above 0 marks a positive" if grades is teacher else None
    return Draft(name, _query(record), docs, grades, teacher, retriever=retriever, missed=missed, warning=warning)


def _pair(record: dict[str, Any], key: str | None, needs_label: bool) -> Draft:
    doc = _flat(record, key, DOCUMENT_ID, IMAGE, is_query=False)
    label_key = first_key(record, LABEL)
    if label_key is None and needs_label:
        raise BadRow(f"no label among the fields {shown(list(record))}: name it with --columns label=FIELD")
    label = as_number(record[label_key], label_key) if label_key else 0.0
    teacher = [as_number(record["score"], "score")] if "score" in record else None
    return Draft(
        "labelled pairs" if label_key else "unlabelled pairs",
        _query(record, _QUERY_IMAGE),
        [doc],
        [label],
        teacher,
        partial=True,
    )


def name_columns(cells: list[Any]) -> list[str]:
    """What a table with no header holds, judged by its first row."""
    numeric = [at for at, cell in enumerate(cells) if is_number(cell)]
    if len(cells) == 3 and numeric in ([1], [2]):
        return ["query", "score", "document"] if numeric == [1] else ["query", "document", "score"]
    last = str(cells[-1] if cells else "").strip()
    verdict = re.fullmatch(r"(?i)yes|no|(ir|not |non-?)?relevant|positive|negative", last)
    if numeric or len(cells) < 2 or verdict or (" " not in last and " " in str(cells[1]).strip()):
        raise BadRow(f"can't tell what the columns of {shown(cells)} are: add a header, or --columns query=1 …")
    return ["query", "positive", *(f"negative_{number}" for number in range(1, len(cells) - 1))]


def modality(record: dict[str, Any]) -> str:
    return as_text(record.get("query_modality"), "query_modality", True)


def draft(record: dict[str, Any], needs_label: bool = True) -> Draft:
    """Any record that carries a query's candidates, inline or by id."""
    if "positive_messages" in record or "negative_messages" in record:
        return _swift(record)
    document = first_key(record, DOCUMENT)
    if key := first_key(record, POSITIVE_IDS):
        sides = (as_list(record.get(first_key(record, keys)), "ids") for keys in (POSITIVE_IDS, NEGATIVE_IDS))  # type: ignore[arg-type]
        pos, neg = ([Entry(None, (), as_id(value, "a document's id")) for value in side] for side in sides)
        found = _sides(record, "M-BEIR" if key == "pos_cand_list" else "Tevatron ids", pos, neg)
        found.modality = modality(record)
    elif (key := first_key(record, POSITIVE)) or first_key(record, (*NEGATIVE, "negative_1")):
        found = _listed(record, key or document)
    elif key := first_key(record, DOCUMENTS):
        found = _labelled_list(record, key)
    elif document or first_key(record, IMAGE):
        found = _pair(record, document, needs_label)
    else:
        raise BadRow(f"no candidates among the fields {shown(list(record))}: name them with --columns pos=FIELD …")
    if record.get(key := first_key(record, ("instruction", "prompt"))):  # type: ignore[arg-type]
        found.instruction = as_text(record[key], "the instruction", True)  # type: ignore[index]
    return found


def picture_folder(source: str, image_root: str | None) -> str:
    return image_root or (source if os.path.isdir(source) else os.path.dirname(source))

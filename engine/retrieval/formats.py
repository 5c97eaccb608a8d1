"""Other tools' reranking records, recognised by their fields and turned into one kind of draft."""

import functools
import os
import re
from dataclasses import dataclass, field, replace
from typing import Any

from engine.data.values import BadRow, ClassNumber, as_list, as_number, as_text, first_key, is_number, shown
from engine.retrieval import entries
from engine.retrieval.entries import DOCUMENT, DOCUMENT_ID, ID, IMAGE, LABEL, QUERY, QUERY_ID, Entry, entry
from engine.retrieval.labels import LabelKind, kind_of, kind_of_pair

NATIVE = "native or FlagEmbedding rows"
QRELS = "qrels"
LABELLED_PAIRS = "labelled pairs"
UNLABELLED_PAIRS = "unlabelled pairs"
DOCUMENTS = ("docs", "documents", "passages", "hits")
POSITIVE = ("pos", "positive", "positives", "positive_passages")
NEGATIVE = ("neg", "negative", "negatives", "negative_passages", "rejected_response")
POSITIVE_IDS = ("positive_document_ids", "pos_cand_list")
NEGATIVE_IDS = ("negative_document_ids", "neg_cand_list")
NAMES = {  # every field that some format knows
    *(*QUERY, *QUERY_ID, *ID, *DOCUMENT, *DOCUMENT_ID, *DOCUMENTS, *LABEL, *entries.TEXT, *entries.ANY_IMAGE),
    *(*POSITIVE, *NEGATIVE, *POSITIVE_IDS, *NEGATIVE_IDS, "pos_scores", "neg_scores", "pos_labels"),
    *("query_text", "query_modality", "title", "instruction", "prompt", "corpus_ids"),
    *("labels", "scores", "retriever_scores", "missed", "rank", "run_score"),
    *(side + kind for side in ("", "positive_", "negative_") for kind in ("messages", "images")),
}
_ALWAYS_LISTS = ("pos", "positives", "positive_passages", "neg", "negatives", "negative_passages")
_NUMBERED_NEGATIVE = re.compile(r"neg(ative)?_?\d+")
_NEGATIVE_CLASS = re.compile(r"(?i)no|false|bad|neg(ative)?|irrelevant|unrelated|incorrect|no[nt][ _-]?\w{4,}")


@dataclass
class Draft:
    """A query and its candidates, not yet checked. A `partial` one has a few of them, to be joined with the others."""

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
    teacher_is_aside: bool = False  # whether its scores count towards the fingerprint only under a loss that uses them
    is_rated: bool = False  # its labels are numbers that the file gives, and not the sides that it lists
    unclear: LabelKind | None = None  # what those numbers are, if they don't say which documents are positive


@dataclass(frozen=True)
class _Keys:
    """Which of a record's fields play which part."""

    has_ids: bool
    positive: str | None
    negatives: tuple[str, ...]
    has_sides: bool  # whether it sets positives apart from negatives
    documents: str | None
    document: str | None
    instruction: str | None


@functools.lru_cache(1024)  # a file has few sets of fields, and many rows
def _keys(names: tuple[str, ...]) -> _Keys:
    return _Keys(
        has_ids=bool(first_key(names, POSITIVE_IDS)),
        positive=first_key(names, (*POSITIVE, *DOCUMENT)),
        negatives=tuple(name for name in names if name in NEGATIVE or _NUMBERED_NEGATIVE.fullmatch(name)),
        has_sides=bool(first_key(names, (*POSITIVE, *NEGATIVE, "negative_1"))),
        documents=first_key(names, DOCUMENTS),
        document=first_key(names, DOCUMENT),
        instruction=first_key(names, ("instruction", "prompt")),
    )


def draft(
    record: dict[str, Any], needs_label: bool = True, for_retriever: bool = False, reads_swift_label: bool = True
) -> Draft:
    """Any record that carries a query's candidates, inline or by id. `for_retriever`, a bare pair is a positive one."""
    if "positive_messages" in record or "negative_messages" in record:
        found = _swift(record)
        is_labelled_pair = reads_swift_label and found.labels == [1.0] and record.get("label") not in (None, "")
        return _labelled(found, record, "label", for_retriever) if is_labelled_pair else found
    if "pos" in record and _is_instructed(record.get("query")):
        return _gritlm(record)
    keys = _keys(tuple(record))
    if keys.has_ids:
        found = _listed_ids(record)
    elif keys.has_sides:
        found = _listed(record, keys.positive, keys.negatives, for_retriever)
    elif keys.documents:
        found = _labelled_list(record, keys.documents)
    elif keys.document and _is_mined_list(record, keys.document):
        found = _labelled_list(record, keys.document)
    elif keys.document and for_retriever and not first_key(record, (*LABEL, "labels")):
        found = _positive_pair(record, keys.document)
    elif keys.document or first_key(record, IMAGE):
        found = _pair(record, keys.document, needs_label, for_retriever)
    else:
        raise BadRow(
            f"no candidates among the fields {shown(list(record))}: name one with --columns document=FIELD, "
            "or lists with --columns pos=FIELD neg=FIELD"
        )
    if keys.instruction and record[keys.instruction]:
        found.instruction = as_text(record[keys.instruction], "the instruction", True)
    return found


def _peek(record: dict[str, Any], key: str | None) -> Any:
    """A field's value. It does not count as read yet, so a label that no format then uses makes a bad row."""
    return dict.get(record, key) if key else None


def _grade(value: Any, what: str) -> float:
    """A label as a number. Where the data names its classes, class 0 need not be the irrelevant one."""
    if not isinstance(value, ClassNumber):
        return as_number(value, what)
    if value < 0:
        raise BadRow(f"{what} is {value}, which means that the row has no label")
    if all(map(is_number, value.names)):
        return as_number(value.names[value], what)
    is_negative = [bool(_NEGATIVE_CLASS.fullmatch(name)) for name in value.names]
    if is_negative[0] and not any(is_negative[1:]):
        return float(value)
    if is_negative == [False, True]:
        return 1.0 - value
    raise BadRow(
        f"can't tell which of the classes {', '.join(value.names)} are relevant: "
        "name one with --positive-class; or, if they run from irrelevant to the most relevant, give --raw-values"
    )


def _numbers(record: dict[str, Any], key: str, count: int, of: str) -> list[float] | None:
    """The list in the field `key`, which must have a number for each of the `count` documents in `of`."""
    if record.get(key) in (None, ""):
        return None
    numbers = [_grade(value, key) for value in as_list(record[key], key)]
    if len(numbers) != count:
        raise BadRow(f"{key} has {len(numbers)} values for {count} in {of}")
    return numbers


def _own_numbers(docs: list[Any], names: tuple[str, ...]) -> list[float] | None:
    """The numbers that the documents carry themselves, if each has one."""
    key = first_key(docs[0], names) if docs and isinstance(docs[0], dict) else None
    if key is None or not all(isinstance(doc, dict) and key in doc for doc in docs):
        return None
    return [_grade(doc[key], key) for doc in docs]


def _sides(record: dict[str, Any], name: str, pos: list[Entry], neg: list[Entry], query: Entry | None = None) -> Draft:
    """A row that lists its positives and its negatives."""
    if not pos and not neg:
        raise BadRow("the row has no candidates")
    grades = _numbers(record, "pos_labels", len(pos), "pos")
    if grades and min(grades) <= 0:
        raise BadRow("pos_labels must be above 0")
    teacher = []
    if "pos_scores" in record or "neg_scores" in record:
        teacher += _numbers(record, "pos_scores", len(pos), "pos") or []
        teacher += _numbers(record, "neg_scores", len(neg), "neg") or []
    if teacher and len(teacher) != len(pos) + len(neg):
        raise BadRow("pos_scores and neg_scores must come together")
    labels = (grades or [1.0] * len(pos)) + [0.0] * len(neg)
    return Draft(name, query or entries.query(record), pos + neg, labels, teacher or None)


def _candidates(record: dict[str, Any], key: str, what: str) -> list[Entry]:
    """Under a name for one document, `[1, 2]` is that document's text."""
    value = record[key]
    if isinstance(value, str) and key not in _ALWAYS_LISTS and "'" not in value and '"' not in value:
        return [entry(value, what)] if value else []
    return [entries.candidate(item, what) for item in as_list(value, key)]


def _listed_ids(record: dict[str, Any]) -> Draft:
    def side(names: tuple[str, ...]) -> list[Entry]:
        key = first_key(record, names)
        return [entries.by_id(value, "a document's id") for value in as_list(record[key], "ids")] if key else []

    name = "M-BEIR" if "pos_cand_list" in record else "Tevatron ids"
    found = _sides(record, name, side(POSITIVE_IDS), side(NEGATIVE_IDS))
    found.modality = modality(record)
    return found


def _listed(record: dict[str, Any], pos_key: str | None, neg_keys: tuple[str, ...], for_retriever: bool) -> Draft:
    pos = _candidates(record, pos_key, "a positive") if pos_key else []
    neg = []
    for key in neg_keys:
        neg += _candidates(record, key, "a negative")
    if pos_key and not neg_keys:  # labels beside them say whether they are positives at all
        if len(pos) == 1 and is_number(_peek(record, first_key(record, LABEL))):
            return _pair(record, pos_key, needs_label=True, for_retriever=for_retriever)
        if _is_mined_list(record, pos_key):
            return _labelled_list(record, pos_key)
    if pos_key in ("positive", "response") and not isinstance(record[pos_key], list):
        return _tuple(record, pos, neg, len(neg_keys))
    if pos_key == "positive_passages":
        found = _sides(record, "Tevatron", pos, neg)
        passages = [passage for key in (pos_key, *neg_keys) for passage in as_list(record[key], key)]
        if all(isinstance(passage, dict) and is_number(passage.get("score")) for passage in passages):
            _add_teacher_aside(found, _own_numbers(passages, ("score",)))
    else:
        found = _sides(record, "FlagEmbedding" if "prompt" in record else NATIVE, pos, neg)
        if pos_key in DOCUMENT and "scores" in record:  # the miner keeps the data's own name for the positive
            _add_teacher_aside(found, _numbers(record, "scores", len(found.docs), "the row"))
    return found


def _add_teacher_aside(found: Draft, scores: list[float] | None) -> None:
    if scores and not found.teacher:
        found.teacher = scores
        found.teacher_is_aside = True


def _tuple(record: dict[str, Any], pos: list[Entry], neg: list[Entry], negative_columns: int) -> Draft:
    """A row of sentence-transformers, with a column for each document."""
    kind = {0: "positive pairs", 1: "triplets"}.get(negative_columns, "n-tuples")
    found = _sides(record, f"sentence-transformers {kind}", pos, neg)
    found.partial = True
    key = first_key(record, ("scores", "label", "score"))
    value = _peek(record, key)
    if key is None or value in (None, ""):
        return found
    if as_list(value, key) != [value]:  # a teacher's score for each column
        found.teacher = _numbers(record, key, len(found.docs), "the row")
    elif len(found.docs) == 2:  # a teacher's margin, which means nothing beside another row's
        found.teacher = [as_number(record[key], key), 0.0]
        found.partial = False
    return found


def _is_mined_list(record: dict[str, Any], key: str) -> bool:
    """sentence-transformers' miner puts all the candidates into the column that held the positive."""
    has_list = isinstance(record[key], list) or str(record[key]).startswith("[")
    return has_list and any(record.get(name) not in (None, "") for name in ("labels", "scores"))


def _labelled_list(record: dict[str, Any], key: str) -> Draft:
    values = as_list(record[key], key)
    docs = [entries.candidate(value, "a document", True) for value in values]
    if not docs:
        raise BadRow("the row has no candidates")
    labels = _numbers(record, "labels", len(docs), key) or _numbers(record, "label", len(docs), key)
    labels = labels or _own_numbers(values, ("label", "relevance"))
    found = Draft("labelled lists", entries.query(record), docs, labels or [0.0] * len(docs))
    found.teacher = _numbers(record, "scores", len(docs), key)
    found.retriever = _numbers(record, "retriever_scores", len(docs), key)
    found.missed = [as_number(value, "missed") for value in as_list(record.get("missed"), "missed")]
    if labels:
        return replace(found, is_rated=True, unclear=kind_of(labels))
    if found.teacher and key not in DOCUMENTS:
        found.format = "sentence-transformers scored lists, each with its positive first"
        found.labels[0] = 1.0
    elif found.teacher:
        is_binary = all(score <= 0 or score == 1 for score in found.teacher)
        found = replace(found, labels=found.teacher, is_rated=True, unclear=None if is_binary else "scores")
        found.warning = "there are no labels, so each score above 0 marks a positive"
    else:
        found.format = "unlabelled lists"
        found.retriever = found.retriever or _own_numbers(values, ("score",))
    return found


def _pair(record: dict[str, Any], key: str | None, needs_label: bool, for_retriever: bool) -> Draft:
    doc = entries.document(record, key)
    label_key = first_key(record, LABEL)
    if label_key is None and needs_label:
        raise BadRow(f"no label among the fields {shown(list(record))}: name it with --columns label=FIELD")
    found = Draft(UNLABELLED_PAIRS, entries.query(record, entries.QUERY_IMAGE), [doc], [0.0], partial=True)
    if label_key == "score" and not needs_label and {"query_id", "docid"} <= record.keys():  # Tevatron's
        found.retriever = [as_number(record["score"], "score")]
        found.warning = "score is read as the retriever's: if it is a label, give --columns label=score"
    elif label_key:
        _labelled(found, record, label_key, for_retriever)
        found.teacher = [as_number(record["score"], "score")] if "score" in record else None
    return found


def _labelled(pair: Draft, record: dict[str, Any], key: str, for_retriever: bool) -> Draft:
    """Give a pair the label in the field `key`."""
    label = _grade(record[key], key)
    pair.format = LABELLED_PAIRS
    pair.labels = [label]
    pair.partial = True
    pair.is_rated = True
    pair.unclear = kind_of_pair(record, key, label, for_retriever)
    return pair


def _positive_pair(record: dict[str, Any], key: str) -> Draft:
    query = entries.query(record, entries.QUERY_IMAGE)
    return Draft("pairs with no label, taken as positive", query, [entries.document(record, key)], [1.0], partial=True)


def _is_instructed(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(part, str) for part in value)


def _gritlm(record: dict[str, Any]) -> Draft:
    """The query and each document is [instruction, text]."""

    def side(key: str, what: str) -> list[Entry]:
        docs = as_list(record.get(key), key)
        if not all(map(_is_instructed, docs)):
            raise BadRow(f"the query is [instruction, text], so each entry of {key} must be so too")
        if any(instruction.strip() for instruction, _ in docs):
            raise BadRow(
                f"{what} has an instruction, and only a query's is kept with a row: empty it, "
                "and give an embedder the documents' as --document-prompt"
            )
        return [entry(text, what) for _, text in docs]

    instruction, text = record["query"]
    found = _sides(record, "GritLM", side("pos", "a positive"), side("neg", "a negative"), entry(text, "the query"))
    found.instruction = as_text(instruction, "the instruction", True) or None
    return found


def _swift_turn(messages: Any, images: Any, what: str) -> tuple[Entry, str | None]:
    """A query or a document of ms-swift, and its system message."""
    messages = as_list(messages, what)
    if not all(isinstance(message, dict) for message in messages):
        raise BadRow(f"{what} must hold messages with a role and a content")
    system = [as_text(m.get("content"), "the system message", True) for m in messages if m.get("role") == "system"]
    text = "\n".join(as_text(m.get("content"), what, True) for m in messages if m.get("role") != "system")
    images = as_list(images, "images")
    if text.count("<image>") not in (0, len(images)):
        raise BadRow(f"{what} has {text.count('<image>')} <image> marks for {len(images)} pictures")
    return entry({"text": text.replace("<image>", ""), "images": images}, what), system[0] if system else None


def _swift(record: dict[str, Any]) -> Draft:
    query, instruction = _swift_turn(record.get("messages"), record.get("images"), "messages")
    found = Draft("ms-swift", query, [], [], instruction=instruction)
    instructions = set()
    for side, label in (("positive", 1.0), ("negative", 0.0)):
        turns = as_list(record.get(f"{side}_messages"), side)
        images = as_list(record.get(f"{side}_images"), side) or [None] * len(turns)
        if len(images) != len(turns):
            raise BadRow(f"{side}_images has {len(images)} entries for {len(turns)} in {side}_messages")
        for messages, pictures in zip(turns, images, strict=True):
            doc, system = _swift_turn(messages, pictures, f"{side}_messages")
            found.docs.append(doc)
            found.labels.append(label)
            if system:  # a document's own comes before the query's
                found.instruction = system
                instructions.add(system)
    if not found.docs:
        raise BadRow("the row has no candidates")
    if len(instructions) > 1:
        raise BadRow("the documents' system messages differ, and a query has one instruction: give each its own row")
    return found


def name_columns(cells: list[Any]) -> list[str]:
    """What a table with no header holds, judged by its first row."""
    numeric = [at for at, cell in enumerate(cells) if is_number(cell)]
    if len(cells) == 3 and numeric == [1]:
        return ["query", "score", "document"]
    if len(cells) == 3 and numeric == [2]:
        return ["query", "document", "score"]
    if len(cells) >= 2 and not numeric:
        last = str(cells[-1]).strip()
        is_verdict = re.fullmatch(r"(?i)yes|no|(ir|not |non-?)?relevant|positive|negative", last)
        is_word_after_text = " " not in last and " " in str(cells[1]).strip()
        if not is_verdict and not is_word_after_text:
            return ["query", "positive", *(f"negative_{number}" for number in range(1, len(cells) - 1))]
    raise BadRow(f"can't tell what the columns of {shown(cells)} are: add a header, or --columns query=1 …")


def modality(record: dict[str, Any]) -> str:
    """What an M-BEIR query consists of."""
    return as_text(record.get("query_modality"), "query_modality", True)


def picture_folder(source: str, image_root: str | None) -> str:
    """Where the relative paths of a source's pictures start."""
    return image_root or (source if os.path.isdir(source) else os.path.dirname(source))

"""Tables of one or two texts with a label or a target, into indexed rows."""

import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from engine.data.index import Builder, encode
from engine.data.values import BadRow, ClassNumber, as_id, as_number, as_text, first_key, is_number, shown
from engine.errors import Doubt, UserError

import orjson

TEXT = ("text", "sentence", "text1", "sentence1", "premise", "question1", "question", "source", "input")
SECOND = ("text2", "sentence2", "hypothesis", "question2", "text_2", "sentence")
LABEL = ("label", "category", "class", "intent", "labels", "is_duplicate", "gold_label")
TARGET = ("target", "output", "answer", "summary")
NAMES = {*TEXT, *SECOND, *LABEL, *TARGET}
MOST_CLASSES = 1000
NO_LABEL = "the label is -1, which means that the row has none (if -1 is a class, give --raw-values)"
_MISSING = ("null", "nan", "na", "n/a", "#n/a", "<na>", "\\n")  # as databases and data frames write it
_WHICH = "can't tell what the columns are: add a header, or --columns text=2 label=1"


class _Example(NamedTuple):
    texts: list[str]
    kind: str  # label or target
    answer: str
    has_header: bool
    declared: list[str] | None  # the data set's own list of its classes


def _label(value: Any) -> str:
    """A row's label as text. 1, 1.0 and "1" are one class, and so are true and TRUE."""
    if isinstance(value, ClassNumber):
        if not 0 <= value < len(value.names):
            raise BadRow(NO_LABEL if value == -1 else f"the label {value} is none of {', '.join(value.names)}")
        return value.names[value]
    text = as_id(str(value) if isinstance(value, bool) else value, "the label")
    if text.lower() in ("true", "false"):
        return text.lower()
    if text.isdigit() or not is_number(text):
        return text
    number = as_number(text, "the label")
    return str(int(number)) if number.is_integer() else text.replace(",", ".")


def _plain(name: str) -> str:
    """What spellings of one class have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".") or name


def _by_spelling(counts: Counter[str], classes: Sequence[str] = ()) -> dict[str, str]:
    """Each label's class: the one among `classes` that it spells, or else its own commonest spelling."""
    chosen: dict[str, str] = {}
    commonest_first = sorted(counts, key=lambda name: (-counts[name], name != _plain(name)))
    for name in (*classes, *commonest_first):
        chosen.setdefault(_plain(name), name)
    return {name: name if name in classes else chosen[_plain(name)] for name in counts}


def _minus_one_is_no_label(counts: Counter[str]) -> bool:
    """-1 beside two or more whole numbers is a class only where those are 0 and 1, and all come in like numbers."""
    others = counts.keys() - {"-1"}
    if "-1" not in counts or len(others) < 2 or not all(name.isdecimal() for name in others):
        return False
    fewer, more = sorted((counts["0"], counts["1"]))
    return others != {"0", "1"} or not fewer / 2 < counts["-1"] < more * 2


def _in_order(classes: set[str], declared: Sequence[str] = ()) -> list[str]:
    """As the data set has `declared` them, or by number, or by name."""
    if declared and classes <= set(declared):
        return [name for name in declared if name in classes]
    if all(name.removeprefix("-").isdecimal() for name in classes):
        return sorted(sorted(classes), key=float)
    return sorted(classes)


def _text_keys(record: dict[str, Any], answer_key: str | None) -> list[str]:
    """The fields with a row's one or two texts, or none."""
    first = "question" if "question" in record and "text" not in record else first_key(record, TEXT)
    if first is None:
        return []
    second = first_key(record, [key for key in (*SECOND, "answer") if key not in (first, answer_key)])
    return [first, second] if second else [first]


def texts_alone(record: Any, known: Sequence[str]) -> list[str]:
    """The texts of a row that may lack its answer. `known` are the model's classes: none if it writes targets."""
    if isinstance(record, list):
        last = _label(record[-1]) if len(record) in (2, 3) else None
        is_labelled = last is not None and _by_spelling(Counter([last]), known)[last] in known
        if len(record) > 1 and not is_labelled:
            raise BadRow("can't tell which columns are the texts: add a header, or --columns text=1 text2=2")
        return _example(record, "").texts if is_labelled else [as_text(record[0], "the text")]
    # Beside a label, `answer` is the second text of a pair.
    answer_key = None if known else first_key(record, ("target", *TARGET))
    keys = _text_keys(record, answer_key)
    if not keys:
        raise BadRow(f"no text among the fields {shown(list(record))}: name it with --columns text=FIELD")
    for name in (*LABEL, *TARGET):
        record.get(name)  # so that it is not reported as unread
    return [as_text(record[key], key) for key in keys]


def _example(record: Any, place: str) -> _Example:
    has_header = isinstance(record, dict)
    if not has_header:
        begins_with_number = len(record) > 1 and is_number(record[0]) and (len(record) == 3 or not is_number(record[1]))
        if len(record) not in (2, 3) or begins_with_number:
            raise BadRow(_WHICH)
        record = dict(zip(("text", "text2", "label") if len(record) == 3 else ("text", "label"), record, strict=True))
    answer_key = first_key(record, ("target", *LABEL, *TARGET))
    keys = _text_keys(record, answer_key)
    if not keys or answer_key is None:
        raise BadRow(f"no text and label among the fields {shown(list(record))}: name them with --columns text=FIELD …")
    texts = [as_text(record[key], key) for key in keys]
    value = record[answer_key]
    declared = value.names if isinstance(value, ClassNumber) else None
    if answer_key in LABEL or declared:
        return _Example(texts, "label" if answer_key in LABEL else "target", _label(value), has_header, declared)
    return _Example(texts, "target", as_text(value, answer_key), has_header, None)


class Reader:
    """Fills one index. Labelled rows wait on disk until every label has been seen, and the classes can be settled.

    A dev set is read against the facts of the training set, whose classes are all that it may have.
    """

    def __init__(self, builder: Builder, train: dict[str, Any] | None = None) -> None:
        self.builder = builder
        self.builder.db.execute("CREATE TEMP TABLE waiting (texts BLOB, label TEXT, place TEXT)")
        self.known: list[str] | None = train["classes"] if train else None
        self.declared: list[str] = train["declared"] if train else []
        self.kind = None if train is None else "label" if self.known else "target"
        self.counts = Counter[str]()
        self.rows = 0
        self.characters: dict[str, str] = {}  # those of the targets, each with its first place

    def read(self, sources: Sequence[str]) -> None:
        """Read the sources, and leave `classes` among the index's facts."""
        for source in sources:
            self.builder.read(source, NAMES, self._take, convert=_example)
        self.builder.facts["classes"] = _in_order(self._store_labelled(), self.declared)
        self.builder.facts["declared"] = self.declared
        self.builder.facts["characters"] = self.characters

    def _take(self, example: _Example, place: str) -> None:
        self.kind = self.kind or example.kind
        if example.kind != self.kind:
            raise BadRow(f"the other rows have a {self.kind}, and this one does not")
        texts = "two texts" if len(example.texts) > 1 else "a text"
        self.builder.recognised(place.rpartition(":")[0], f"{texts} and a {self.kind}")
        if self.kind == "target":
            self.builder.add({"texts": example.texts, "target": example.answer}, place, key=example.texts)
            self.characters |= dict.fromkeys(sorted(set(example.answer).difference(self.characters)), place)
            return
        encode(example.answer)  # which refuses what is not valid text
        self.builder.db.execute("INSERT INTO waiting VALUES (?, ?, ?)", (encode(example.texts), example.answer, place))
        self.declared = self.declared or example.declared or []
        self.counts[example.answer] += 1
        self.rows += 1
        if self.known is not None:
            return
        if not example.has_header and len(self.counts) > max(20, 0.9 * self.rows) and " " in example.answer:
            raise UserError(f"{place}: the last column holds texts, not labels, so it {_WHICH}")
        if len(self.counts) > MOST_CLASSES:
            raise UserError(f"{place}: over {MOST_CLASSES} labels; if they are texts, use --columns target=FIELD")

    def _class_of_each_label(self) -> dict[str, str | BadRow]:
        is_raw = self.builder.options.raw_values
        names = self.known or self.declared
        found: dict[str, str | BadRow] = {}
        for label, name in _by_spelling(self.counts, names).items():
            name = label if is_raw else name
            if name not in names and name.isdecimal() and int(name) < len(self.declared):
                name = self.declared[int(name)]  # a file that has the classes' numbers without their names
            if self.known is None or name in self.known:
                found[label] = name
            elif label == "-1":
                found[label] = BadRow(NO_LABEL)
            else:
                found[label] = BadRow(f"the label {label!r} is not in the training data")
        if self.known is None and not is_raw and _minus_one_is_no_label(self.counts):
            found["-1"] = BadRow(NO_LABEL)
        return found

    def _store_labelled(self) -> set[str]:
        """Store the rows that have waited, and return their classes."""
        class_of = self._class_of_each_label()
        sizes = Counter[str]()
        for label, name in class_of.items():
            if isinstance(name, str):
                sizes[name] += self.counts[label]
        lone_rows_are_odd = not self.builder.options.raw_values and statistics.median_low(sizes.values() or [0]) > 1
        stored = set()
        respelt = set()
        for texts, label, place in self.builder.db.execute("SELECT * FROM waiting ORDER BY rowid"):
            name = class_of[label]
            try:
                if isinstance(name, BadRow):
                    raise name
                if self.known is None and name not in self.declared:
                    self._doubt_class(name, place, is_lone=lone_rows_are_odd and sizes[name] == 1)
            except BadRow as problem:
                self.builder.reject(place, problem)
                continue
            if name != label and label not in respelt:
                respelt.add(label)
                self.builder.note(place, f"the label {label!r} is read as {name!r}")
            self.builder.add({"texts": orjson.loads(texts), "label": name}, place, key=texts)
            stored.add(name)
        return stored

    def _doubt_class(self, name: str, place: str, is_lone: bool) -> None:
        if name.lower() in _MISSING:
            problem = f"{name!r} is read as a class, and may mean no label"
            self.builder.doubt(place, Doubt("odd-labels", problem, "leave out such rows"))
        elif is_lone:
            problem = "this row's class has one row only, and may be a total, a note or a misspelling"
            self.builder.doubt(place, Doubt("odd-labels", problem, "mend the row"))

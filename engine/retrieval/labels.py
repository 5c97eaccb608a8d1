"""Which labels mark a positive. Grades say so themselves; of scores and classes, the user must."""

from collections.abc import Iterable
from typing import Any, Literal

from engine.data.index import Rows
from engine.data.values import ClassNumber, as_list, as_number, first_key, is_number
from engine.errors import UserError
from engine.retrieval.entries import LABEL

LabelKind = Literal["scores", "classes"]
_QUESTIONS: dict[LabelKind, str] = {
    "scores": "the labels are scores, so from which score is a pair a positive? Say it with --positive-above SCORE",
    "classes": (
        "the labels may be classes, so which class is the positive? Say it with --positive-class LABEL; "
        "or, if they are grades of relevance, give --positive-above 0"
    ),
}


def kind_of(labels: Iterable[float]) -> LabelKind | None:
    """`scores` where a label above 0 is no whole number."""
    return "scores" if any(label > 0 and label % 1 for label in labels) else None


def kind_of_pair(record: dict[str, Any], key: str, label: float, for_retriever: bool) -> LabelKind | None:
    """What a pair's label in the field `key` is, unless it is plainly a grade.

    NLI's 2 is a contradiction, and a search engine's is the best hit. A reranker takes grades of a query's documents.
    """
    if label <= 1 or label % 1 or key == "relevance" or isinstance(record[key], ClassNumber):
        return kind_of([label])
    if not for_retriever and not first_key(record, ("sentence1", "text1")):
        return None
    return "scores" if key == "score" else "classes"


def above(labels: list[float], threshold: float) -> list[float]:
    """The labels, with 0 for those that are not above `threshold`."""
    return [label if label > threshold else 0.0 for label in labels]


def choose_class(record: dict[str, Any], positive: str) -> None:
    """Rewrite a record's labels as 1 for the class `positive`, which is a name or a number, and 0 for any other."""

    def marked(label: Any) -> Any:
        is_missing = label in (None, "") or label != label or (isinstance(label, ClassNumber) and label < 0)
        if is_missing:
            return label
        if is_number(positive) and is_number(label):
            return float(as_number(label, "the label") == as_number(positive, "--positive-class"))
        name = label.names[label] if isinstance(label, ClassNumber) else str(label)
        return float(name.strip().casefold() == positive.casefold())

    if key := first_key(record, ("labels", *LABEL)):
        values = as_list(record[key], key)
        is_one = values in ([], [record[key]])
        record[key] = marked(record[key]) if is_one else list(map(marked, values))


def refuse_unclear(rows: Rows, takes_scores: bool = False) -> None:
    """Refuse labels that don't say which pairs are positive. `takes_scores` is for a use that needs only an order."""
    places = rows.facts.get("unclear_labels", {})
    kind: LabelKind = "scores" if "scores" in places else "classes"  # among scores, a whole number is no class
    if kind in places and not (takes_scores and kind == "scores"):
        raise UserError(f"{places[kind]}: {_QUESTIONS[kind]}")

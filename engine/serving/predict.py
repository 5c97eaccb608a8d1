"""`zeroloop predict`: one line of JSON for each row of the data, in the same order."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from engine import files, log, outputs
from engine.data import index
from engine.data.index import Builder, Rows
from engine.data.values import BadRow
from engine.errors import UserError
from engine.serving import tasks
from engine.serving.request import Request
from engine.serving.tasks import Prediction, Predictor, Record

import numpy as np
import orjson

_IDS = ("id", "_id", "idx", "query_id", "qid", "corpus_id", "doc_id", "docid")  # the fields that are handed on
_IS_BAD = 1  # the tag of a row that only keeps a bad one's place
_SUFFIXES = ("", ".jsonl", ".ndjson", ".json", ".txt")


def _ids(record: Record | None) -> dict[str, Any]:
    return {name: record[name] for name in _IDS if name in record} if isinstance(record, dict) else {}


class _Reader:
    """Fills an index with one row for each record: its `ids`, and its `input` or else its `error`."""

    def __init__(self, builder: Builder, predictor: Predictor) -> None:
        self.builder = builder
        self.predictor = predictor

    def read(self, sources: Sequence[str]) -> None:
        self.builder.prose = True
        self.builder.on_skip = self._keep_place
        for source in sources:
            self.builder.read(source, {*self.predictor.names, *_IDS}, self._take)

    def _take(self, record: Record, place: str) -> None:
        try:
            self.builder.add({"ids": _ids(record), "input": self.predictor.read(record, place, self.builder)}, place)
        except BadRow as problem:
            problem.record = record
            raise

    def _keep_place(self, error: str, record: Record | None) -> None:
        try:
            self.builder.add({"ids": _ids(record), "error": error}, "", _IS_BAD)
        except BadRow:  # the ids are what can't be written
            self.builder.add({"ids": {}, "error": error}, "", _IS_BAD)


class Inputs(Sequence[Any]):
    """What the good rows ask. It stays on disk."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.good = np.flatnonzero(rows.tags != _IS_BAD)

    def __len__(self) -> int:
        return len(self.good)

    def __getitem__(self, at: Any) -> Any:
        return self.rows[self.good[at]]["input"]


@contextmanager
def reading(request: Request, predictor: Predictor) -> Iterator[Inputs]:
    """The checked rows. Their index is used once, and so does not stay in the cache."""

    def fill(builder: Builder) -> None:
        _Reader(builder, predictor).read(request.data)

    rows = index.index(request.data, request, "score", fill, uuid.uuid4())
    try:
        with closing(rows.db):
            rows.report("data", log.counted(len(rows), "row"))
            yield Inputs(rows)
    finally:
        rows.path.unlink()


def _finite(prediction: Prediction) -> Prediction:
    """JSON would have null for a number that is not finite, as though there were no result."""
    for name, value in prediction.items():
        numbers = list(value.values()) if isinstance(value, dict) else value
        if np.asarray(numbers).dtype.kind == "f" and not np.isfinite(numbers).all():
            raise UserError(f"the model's {name} came out as {numbers}: try --precision fp32")
    return prediction


def _lines(inputs: Inputs, predictions: Iterator[Prediction]) -> Iterator[Prediction]:
    for row in inputs.rows:
        yield row["ids"] | ({"error": row["error"]} if "error" in row else _finite(next(predictions)))
    next(predictions, None)  # so that the predictor ends, and says what it has cut


def predict(request: Request, out: Path) -> None:
    """Write the predictions to `out`, which appears only once they are all there."""
    if out.suffix.lower() not in _SUFFIXES:
        raise UserError(f"--out {out}: the predictions are JSON Lines, so name it .jsonl")
    outputs.claim(out, [request.checkpoint, request.base, *request.data])
    predictor = tasks.predictor(request)
    with reading(request, predictor) as inputs:
        inputs.rows.refuse_overwriting(str(out))
        if not inputs:
            raise UserError(f"{', '.join(request.data)}: no good rows are left")
        with files.writing(out) as file:
            for line in _lines(inputs, predictor.predict(inputs, inputs.rows)):
                file.write(orjson.dumps(line, option=orjson.OPT_SERIALIZE_NUMPY).decode() + "\n")
        log.say(f"wrote {log.counted(len(inputs.rows), 'row')} to {out}")

"""Predictions over the dev sets, and their metrics."""

import functools
import math
import pkgutil
import runpy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine import batches
from engine.distributed import World
from engine.errors import UserError
from engine.log import HigherIsBetter, LowerIsBetter

Metric = Callable[[Sequence[str], Sequence[str]], Any]  # (predictions, references) to a number, or a dict of them


def accuracy(predictions: Sequence[str], references: Sequence[str]) -> float:
    return sum(p.split() == r.split() for p, r in zip(predictions, references, strict=True)) / len(references)


def macro_f1(predictions: Sequence[str], references: Sequence[str]) -> float:
    hits = Counter(p for p, r in zip(predictions, references, strict=True) if p == r)
    mentions = Counter([*predictions, *references])
    return sum(2 * hits[label] / count for label, count in mentions.items()) / len(mentions)


def matthews(predictions: Sequence[str], references: Sequence[str]) -> float:
    n, said, true = len(references), Counter(predictions), Counter(references)
    covariance = n * sum(p == r for p, r in zip(predictions, references, strict=True)) - sum(
        said[c] * true[c] for c in true
    )
    spread = math.prod(n**2 - sum(count**2 for count in counts.values()) for counts in (said, true))
    return covariance / math.sqrt(spread) if spread else 0.0


METRICS: dict[str, Metric] = {"accuracy": accuracy, "f1": macro_f1, "mcc": matthews, "exact_match": accuracy}


@functools.cache
def find(name: str) -> Metric:
    """A built-in metric, or the user's own as FILE.py:FUNCTION or MODULE:FUNCTION."""
    where, _, function = name.rpartition(":")
    try:
        return (
            METRICS[name]
            if not where
            else runpy.run_path(where)[function]
            if where.endswith(".py")
            else pkgutil.resolve_name(name)
        )
    except (KeyError, OSError, ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"--metrics {name} is not one of {', '.join(METRICS)}, nor a FILE.py:FUNCTION ({error})"
        ) from None


def evaluate(engine: Any, dev: Mapping[str, Sequence[Any]], cfg: Any, world: World, check: Any) -> dict[str, float]:
    encoder, values = engine.module.encoder, dict[str, float]()

    def forward(batch: batches.MicroBatch) -> list[str]:
        found = engine(**engine.module.collate(batch), predict=True).tolist()
        if encoder.classes:
            return [encoder.classes[number] for number in found]
        return encoder.tokenizer.stock.batch_decode(found, skip_special_tokens=True)

    for name, rows in dev.items():
        found = batches.predict(engine, rows, encoder, forward, cfg.micro_tokens, world, check)
        predictions, references = map(
            list, zip(*((said, row.get("label") or row["target"]) for row, (said,) in found), strict=True)
        )
        for metric in cfg.metrics or (("accuracy", "f1", "mcc") if encoder.classes else ("exact_match",)):
            result = find(metric)(predictions, references)
            named = result if isinstance(result, Mapping) else {metric.rpartition(":")[2]: result}
            for key, value in named.items():
                if metric in METRICS:
                    value = HigherIsBetter(value)
                values[f"{name}/{key}"] = value if isinstance(value, HigherIsBetter | LowerIsBetter) else float(value)
    return values

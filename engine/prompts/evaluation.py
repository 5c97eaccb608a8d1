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
from engine.prompts.data import Encoded
from engine.prompts.options import PromptTuning

from deepspeed import DeepSpeedEngine

# From the predictions and the references to a number, or to a dict of them.
Metric = Callable[[Sequence[str], Sequence[str]], float | Mapping[str, float]]


def accuracy(predictions: Sequence[str], references: Sequence[str]) -> float:
    """The share of predictions that equal their reference, but for white space."""
    hits = [said.split() == true.split() for said, true in zip(predictions, references, strict=True)]
    return HigherIsBetter.mean_of(hits)


def _hits_by_class(predictions: Sequence[str], references: Sequence[str]) -> Counter[str]:
    return Counter(said for said, true in zip(predictions, references, strict=True) if said == true)


def macro_f1(predictions: Sequence[str], references: Sequence[str]) -> float:
    """The mean F1 over the classes that are predicted or true anywhere."""
    hits = _hits_by_class(predictions, references)
    mentions = Counter([*predictions, *references])
    return HigherIsBetter(sum(2 * hits[label] / count for label, count in mentions.items()) / len(mentions))


def matthews(predictions: Sequence[str], references: Sequence[str]) -> float:
    """Matthews' correlation, for any number of classes; 0 where either side has only one."""
    size = len(references)
    said = Counter(predictions)
    true = Counter(references)
    hits = _hits_by_class(predictions, references).total()
    covariance = size * hits - sum(said[label] * true[label] for label in true)
    spread_said = size**2 - sum(count**2 for count in said.values())
    spread_true = size**2 - sum(count**2 for count in true.values())
    spread = math.sqrt(spread_said * spread_true)
    return HigherIsBetter(covariance / spread if spread else 0.0)


METRICS: dict[str, Metric] = {"accuracy": accuracy, "f1": macro_f1, "mcc": matthews, "exact_match": accuracy}


@functools.cache
def find(name: str) -> Metric:
    """A built-in metric, or the user's own as FILE.py:FUNCTION or MODULE:FUNCTION."""
    where, _, function = name.rpartition(":")
    try:
        if not where:
            return METRICS[name]
        if where.endswith(".py"):
            return runpy.run_path(where)[function]
        return pkgutil.resolve_name(name)
    except (KeyError, OSError, ImportError, AttributeError, ValueError) as error:
        known = ", ".join(METRICS)
        raise UserError(f"--metrics {name} is not one of {known}, nor a FILE.py:FUNCTION ({error})") from None


def measure(metric: str, predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """A metric's values by their names. Each keeps the direction that it states, and a plain number has none."""
    result = find(metric)(predictions, references)
    if not isinstance(result, Mapping):
        result = {metric.rpartition(":")[2]: result}
    return {
        name: value if isinstance(value, HigherIsBetter | LowerIsBetter) else float(value)
        for name, value in result.items()
    }


def evaluate(
    engine: DeepSpeedEngine,
    dev: Mapping[str, Sequence[dict[str, Any]]],
    cfg: PromptTuning,
    world: World,
    check: Callable[[], None],
) -> dict[str, float]:
    """Collective. `NAME/METRIC` for every dev set and each of `--metrics`.

    `check` is called now and then, and may raise to stop.
    """
    encoder = engine.module.encoder
    usual = ("accuracy", "f1", "mcc") if encoder.classes else ("exact_match",)
    budget = cfg.micro_tokens
    assert budget is not None, "config.resolve chooses it"

    def forward(batch: batches.MicroBatch[Encoded]) -> list[str]:
        found = engine(**engine.module.collate(batch)).tolist()
        if encoder.classes:
            return [encoder.classes[number] for number in found]
        return encoder.tokenizer.stock.batch_decode(found, skip_special_tokens=True)

    values = {}
    for name, rows in dev.items():
        predictions = []
        references = []
        for row, (prediction,) in batches.predict(engine, rows, encoder, forward, budget, world, check):
            predictions.append(prediction)
            references.append(row["label"] if encoder.classes else row["target"])
        for metric in cfg.metrics or usual:
            for key, value in measure(metric, predictions, references).items():
                values[f"{name}/{key}"] = value
    return values

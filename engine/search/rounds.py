"""A search is one or more rounds of trials, each an experiment of Ray's, which can't add to one that it has begun."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from engine import log

if TYPE_CHECKING:
    from ray.tune import Result, RunConfig, Tuner


def name(number: int) -> str:
    """The folder of a round, counted from 1, within Ray's storage."""
    return "ray" if number == 1 else f"ray-{number}"


def restored(
    tune: ModuleType, run: "RunConfig", trainable: Callable[..., None], domains: dict[str, Any]
) -> "Tuner | None":
    """The tuner that goes on with the round that `run` names, or None where there is nothing to go on from."""
    path = f"{run.storage_path}/{run.name}"
    if not tune.Tuner.can_restore(path):
        return None
    tuner = tune.Tuner.restore(path, trainable, resume_errored=True, param_space=domains)
    try:
        has_trials = len(tuner.get_results()) > 0
    except RuntimeError:
        has_trials = False
    if not has_trials:  # this tuner would start again without a word, and with one trial only
        log.warn(f"{path} holds no readable record of its trials, so they start again")
        return None
    return tuner


def known_points(results: Sequence["Result"]) -> tuple[list[dict[str, Any]], list[float]]:
    """The settings of the trials that ended with a score, and those scores, for a searcher to learn from."""
    points = []
    scores = []
    for result in results:
        score = result.metrics.get("score", math.nan)
        if math.isfinite(score):
            # Ray stores a trial's settings as JSON, which has made lists of the space's tuples.
            points.append({key: tuple(v) if isinstance(v, list) else v for key, v in result.config.items()})
            scores.append(score)
    return points, scores

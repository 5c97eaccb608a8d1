"""Search over any training recipe's flags with Ray Tune. What follows -- goes to every trial.

    python tune_search.py --space lr=loguniform:1e-4:3e-3 lora_rank=8,16 -- --train train.jsonl --dev dev.jsonl

With no flags it runs a small search over the default reranking job. The same command resumes a search, and with a
higher --trials adds to it.
"""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from engine import log, schedule
from engine.checkpoint import folder
from engine.config import NOT_NEGATIVE, POSITIVE, Settings, flag, flags
from engine.errors import UserError, require
from engine.search import cluster, definition, outcome, rounds, space, trial

if TYPE_CHECKING:
    from ray.tune import Result, RunConfig, TuneConfig

DEFAULT_SPACE = ("lr=loguniform:3e-4:3e-3", "lora_rank=8,16,32")
DEFAULT_TRIAL = ("--max-steps", "12", "--eval-every", "4", "--dev-queries", "30")


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """The search's own flags."""

    recipe: str | None = flag(None, "A training recipe's file. None: lora_rerank.py.")
    rest: tuple[str, ...] = flag((), "The recipe's fixed flags; write them last, after --.")
    space: tuple[str, ...] = flag((), "FLAG=A,B,C or FLAG=KIND:LOW:HIGH, where KIND is uniform, loguniform or int.")
    space_file: str | None = flag(None, "JSON or TOML: a list of choices, or {KIND: [LOW, HIGH]}, for each flag.")
    search: Literal["random", "grid", "optuna"] = flag("random", "How trials are chosen.")
    trials: int | None = flag(
        None, "In all; raise it to go on. None: 4, the whole grid, or as many as --max-minutes allows.", POSITIVE
    )
    max_minutes: float | None = flag(None, "The search's budget in time.", POSITIVE)
    metric: str | None = flag(None, "As dev/AP or AP. None: the recipe's first.")
    direction: Literal["auto", "max", "min"] = flag("auto", "auto: as the recipe states for that metric.")
    asha: bool = flag(True, "Stop the worse trials early.")
    grace: int = flag(1, "Evaluations after step 0 before ASHA may stop a trial.", POSITIVE)
    reduction: float = flag(3.0, "ASHA lets one trial in this many go on.", (lambda x: x > 1, "above 1"))
    ranks_per_trial: int = flag(1, "Each has a GPU, where there are any.", POSITIVE)
    threads: int = flag(1, "CPU threads a rank.", POSITIVE)
    retries: int = flag(1, "Times that a failed trial goes on from its checkpoint.", NOT_NEGATIVE)
    seed: int = flag(0, "Fixes the sampling.", NOT_NEGATIVE)
    address: str | None = flag(None, "A Ray cluster to join, with its token. None: a private one on this machine.")
    storage: str | None = flag(None, "Ray's storage, which every node must reach. None: under --out.")
    out: str = flag("runs/search", "The search's folder.")


def read_job(cfg: Config) -> tuple[trial.Launch, space.Space]:
    """What every trial runs, and what is searched, both checked against the recipe."""
    recipe = Path(cfg.recipe or definition.bundled_recipes() / "lora_rerank.py").absolute()
    config = space.recipe_config(recipe)
    if cfg.recipe or cfg.space or cfg.space_file:
        fixed = flags.given(config, cfg.rest)
        searched = space.read(cfg.space, cfg.space_file, config, fixed)
    else:
        fixed = flags.given(config, cfg.rest or DEFAULT_TRIAL)
        searched = space.read(DEFAULT_SPACE, None, config, fixed)

    given = fixed | dict.fromkeys(searched, "(searched)")
    if given.get("train") and not given.get("dev"):
        raise UserError("trials are compared by their evaluations: add --dev after --")
    if cfg.search == "grid" and cfg.trials:
        raise UserError("--search grid runs the whole grid, so it takes no --trials")
    _, notices = schedule.apply_precedence(given)
    for notice in notices:
        log.say(notice)
    if cfg.asha and "eval_every" not in given and "epochs" not in given:
        log.warn("ASHA stops trials at their evaluations, which come once an epoch: add --eval-every after --")

    fixed |= {"threads": cfg.threads, "best_metric": cfg.metric, "best_direction": cfg.direction}
    launch = trial.Launch(str(recipe), recipe.read_text(encoding="utf-8"), os.getcwd(), cfg.ranks_per_trial, fixed)
    return launch, searched


def tune_config(cfg: Config, tune: ModuleType, earlier: Sequence["Result"] = ()) -> "TuneConfig":
    """How the trials after the `earlier` ones are chosen and stopped."""
    seed = cfg.seed + len(earlier)  # the same seed would draw the earlier trials again
    if cfg.search == "optuna":
        optuna = require("optuna", "tune")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        points, scores = rounds.known_points(earlier)
        searcher = require("ray.tune.search.optuna", "tune").OptunaSearch(
            seed=seed, points_to_evaluate=points, evaluated_rewards=scores
        )
    else:
        searcher = tune.search.BasicVariantGenerator(random_state=seed)

    if cfg.search == "grid":
        samples = 1  # of the whole grid
    elif cfg.trials:
        samples = cfg.trials - len(earlier)
    elif cfg.max_minutes:
        samples = -1  # without end
    else:
        samples = 4

    asha = tune.schedulers.ASHAScheduler(
        time_attr="evaluation", max_t=10**6, grace_period=cfg.grace, reduction_factor=cfg.reduction
    )
    return tune.TuneConfig(
        metric="score",
        mode="max",
        search_alg=searcher,
        scheduler=asha if cfg.asha else None,
        num_samples=samples,
        time_budget_s=60 * cfg.max_minutes if cfg.max_minutes else None,
        trial_dirname_creator=lambda one: f"trial-{one.trial_id}",
    )


def run_config(cfg: Config, tune: ModuleType, name: str) -> "RunConfig":
    """Where Ray keeps a round's trials: of each, the best checkpoint and the latest."""
    return tune.RunConfig(
        name=name,
        storage_path=cfg.storage or str(Path(cfg.out).absolute()),
        checkpoint_config=tune.CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="score"),
        failure_config=tune.FailureConfig(max_failures=cfg.retries),
        verbose=0,
        callbacks=[outcome.narrator(tune)],
    )


def search(
    cfg: Config, tune: ModuleType, trainable: Callable[..., None], domains: dict[str, Any], totals: list[int | None]
) -> list["Result"]:
    """The results of all trials. Each --trials that the search was ever given is a round, which runs up to it."""
    results: list[Result] = []
    for number, total in enumerate(totals, 1):
        if total and total <= len(results):
            log.say(f"--trials {total} adds nothing: the search has {len(results)}")
            continue
        run = run_config(cfg, tune, rounds.name(number))
        tuner = rounds.restored(tune, run, trainable, domains)
        if tuner is None:
            if results:
                log.say(f"adding trials to the {len(results)} that the search has")
            choice = tune_config(replace(cfg, trials=total), tune, results)
            tuner = tune.Tuner(trainable, param_space=domains, tune_config=choice, run_config=run)
        elif not results:
            log.say("resuming the search")
        results += tuner.fit()
    return results


def main(cfg: Config) -> Path:
    """Run or resume the search, and return its folder."""
    out = Path(cfg.out).absolute()
    launch, searched = read_job(cfg)
    with folder.lock(out, definition.FILE):
        settled = definition.settle(out, vars(cfg) | {"space": searched}, launch)
        with cluster.connected(cfg.address) as tune:
            resources = cluster.resources(cfg.ranks_per_trial, cfg.threads)
            trainable = tune.with_resources(functools.partial(trial.run_trial, launch=launch), resources)
            domains = space.for_ray(searched, cfg.search == "grid", tune)
            definition.save(out, settled)

            os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"  # Ctrl-C ends it at once, as a kill would; both resume
            log.say(f"searching {', '.join(searched)} of {Path(launch.recipe).name} in {out}")
            results = search(cfg, tune, trainable, domains, settled[definition.ROUNDS])
            outcome.conclude(results, launch, out)
    return out


if __name__ == "__main__":
    flags.run(main, Config)

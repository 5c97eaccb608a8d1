"""Search over any training recipe's flags with Ray Tune. What follows -- goes to every trial.

    python tune_search.py --space lr=loguniform:1e-4:3e-3 lora_rank=8,16 -- --train train.jsonl --dev dev.jsonl

With no flags it runs a small search over the default reranking job. The same command resumes a search.
"""

import functools
import importlib.resources
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from engine import files, log, schedule
from engine.checkpoint import folder
from engine.config import NOT_NEGATIVE, POSITIVE, Settings, flag, flags
from engine.errors import UserError, require
from engine.search import cluster, outcome, space, trial

DEFAULT_SPACE = ("lr=loguniform:3e-4:3e-3", "lora_rank=8,16,32")
DEFAULT_TRIAL = ("--max-steps", "12", "--eval-every", "4", "--dev-queries", "30")


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    recipe: str | None = flag(None, "A training recipe's file. None: lora_rerank.py.")
    rest: tuple[str, ...] = flag((), "The recipe's fixed flags; write them last, after --.")
    space: tuple[str, ...] = flag((), "FLAG=A,B,C or FLAG=KIND:LOW:HIGH, where KIND is uniform, loguniform or int.")
    space_file: str | None = flag(None, "JSON or TOML: a list of choices, or {KIND: [LOW, HIGH]}, for each flag.")
    search: Literal["random", "grid", "optuna"] = flag("random", "How trials are chosen.")
    trials: int | None = flag(None, "None: 4, the whole grid, or as many as --max-minutes allows.", POSITIVE)
    max_minutes: float | None = flag(None, "The search's budget in time.", POSITIVE)
    metric: str | None = flag(None, "As dev/AP or AP. None: the recipe's first.")
    direction: Literal["auto", "max", "min"] = flag("auto", "auto: min for a loss, else max.")
    asha: bool = flag(True, "Stop the worse trials early.")
    grace: int = flag(1, "Evaluations after step 0 before ASHA may stop a trial.", POSITIVE)
    reduction: float = flag(3.0, "ASHA lets one trial in this many go on.", (lambda x: x > 1, "above 1"))
    ranks_per_trial: int = flag(1, "Each has a GPU, where there are any.", POSITIVE)
    threads: int = flag(1, "CPU threads a rank.", POSITIVE)
    retries: int = flag(1, "Times that a failed trial goes on from its checkpoint.", NOT_NEGATIVE)
    seed: int = flag(0, "Fixes the sampling.", NOT_NEGATIVE)
    address: str | None = flag(None, "A Ray cluster to join. None: a private one on this machine.")
    storage: str | None = flag(None, "Ray's storage, which every node must reach. None: under --out.")
    out: str = flag("runs/search", "The search's folder.")


def tune_config(cfg: Config, tune: Any) -> Any:
    if cfg.search == "optuna":
        require("optuna", "tune").logging.set_verbosity(40)
        searcher = require("ray.tune.search.optuna", "tune").OptunaSearch(seed=cfg.seed)
    else:
        searcher = tune.search.BasicVariantGenerator(random_state=cfg.seed)
    stopper = tune.schedulers.ASHAScheduler(
        "evaluation", max_t=10**6, grace_period=cfg.grace, reduction_factor=cfg.reduction
    )
    return tune.TuneConfig(
        metric="score",
        mode="max",
        search_alg=searcher,
        scheduler=stopper if cfg.asha else None,
        num_samples=1 if cfg.search == "grid" else cfg.trials or (-1 if cfg.max_minutes else 4),
        time_budget_s=cfg.max_minutes and 60 * cfg.max_minutes,
        trial_dirname_creator=lambda one: f"trial-{one.trial_id}",
    )


def main(cfg: Config) -> Path:
    out, bare = Path(cfg.out).absolute(), not (cfg.recipe or cfg.space or cfg.space_file)
    recipe = Path(cfg.recipe or str(importlib.resources.files("engine.recipes") / "lora_rerank.py")).absolute()
    config = space.recipe_config(recipe)
    fixed = flags.given(config, cfg.rest or (DEFAULT_TRIAL if bare else ()))
    searched = space.read(DEFAULT_SPACE if bare else cfg.space, cfg.space_file, config, fixed)
    if fixed.get("train") and not fixed.get("dev") and "dev" not in searched:
        raise UserError("trials are compared by their evaluations: add --dev after --")
    if cfg.search == "grid" and cfg.trials:
        raise UserError("--search grid runs the whole grid, so it takes no --trials")
    for notice in schedule.apply_precedence(fixed | dict.fromkeys(searched, "(searched)"))[1]:
        log.say(notice)
    if cfg.asha and not {"eval_every", "epochs"} & {*fixed, *searched}:
        log.warn("ASHA stops trials at their evaluations, which come once an epoch: add --eval-every after --")
    fixed |= {"threads": cfg.threads, "best_metric": cfg.metric, "best_direction": cfg.direction}
    launch = trial.Launch(str(recipe), recipe.read_text(), os.getcwd(), cfg.ranks_per_trial, fixed)

    own = {"space": searched, "recipe's text": files.digest(launch.source), "address": None, "out": None}
    definition = json.loads(files.to_json(vars(cfg) | own))
    with folder.lock(out, "search.json"):
        saved = out / "search.json"
        if saved.exists() and (changed := [k for k, v in json.loads(saved.read_bytes()).items() if definition[k] != v]):
            raise UserError(f"{out} holds a search with another {', '.join(changed)}: choose another --out")
        with cluster.connected(cfg.address) as tune:
            function = functools.partial(trial.run_trial, launch=launch)
            trainable = tune.with_resources(function, cluster.resources(cfg.ranks_per_trial, cfg.threads))
            storage, domains = cfg.storage or str(out), space.for_ray(searched, cfg.search == "grid", tune)
            files.write_text(saved, files.to_json(definition))
            if tune.Tuner.can_restore(f"{storage}/ray"):
                log.say("resuming the search")
                tuner = tune.Tuner.restore(f"{storage}/ray", trainable, resume_errored=True, param_space=domains)
            else:
                # Ray keeps each trial's best checkpoint and its latest, and deletes the rest.
                kept = tune.CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="score")
                failures = tune.FailureConfig(max_failures=cfg.retries)
                run = tune.RunConfig(
                    "ray",
                    storage,
                    checkpoint_config=kept,
                    failure_config=failures,
                    verbose=0,
                    callbacks=[outcome.narrator(tune)],
                )
                tuner = tune.Tuner(trainable, param_space=domains, tune_config=tune_config(cfg, tune), run_config=run)
            os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"  # Ctrl-C ends it at once, as a kill would; both resume
            log.say(f"searching {', '.join(searched)} of {recipe.name} in {out}")
            outcome.conclude(tuner.fit(), launch, out)
    return out


if __name__ == "__main__":
    flags.run(main, Config)

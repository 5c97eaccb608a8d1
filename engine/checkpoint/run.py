"""A run folder over a run's life. The recipe says when to log, evaluate and save; this knows how."""

import json
import math
import os
import re
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from engine import files, log, optim, zero
from engine.batches import Step
from engine.checkpoint import folder, store, tensors
from engine.config import JUDGES, Options, dashed, run_path
from engine.distributed import World
from engine.distributed.stopping import StopRequests
from engine.errors import Stopped, UserError, require
from engine.log import tracking
from engine.schedule import Plan

SAVE_SECONDS = 600
MOST_SKIPS = {"fp16": 30, "other": 5}  # in a row; fp16's loss scaler finds its level by skipping


@dataclass
class Position:
    """Where a run stands. Each checkpoint's manifest holds one."""

    step: int = 0
    ended: bool = False  # by the recipe, before the last step
    skips_in_a_row: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # of this step, if it was evaluated
    first: dict[str, float] = field(default_factory=dict)  # the earliest comparable evaluation, with its step
    best: dict[str, Any] = field(default_factory=dict)  # step, metric, sign (1: more is better), metrics
    best_basis: str = ""  # a digest of what makes two evaluations comparable
    former_best: list[int] = field(default_factory=list)  # best steps under earlier bases, which pruning spares


def _as_saved(cfg: Options) -> dict[str, Any]:
    """The settings as JSON, with paths that hold from any working directory."""

    def absolute(value: Any) -> Any:
        if not isinstance(value, str):
            return [absolute(item) for item in value] if isinstance(value, list) else value
        name, mark, path = ("", "", value) if os.path.exists(value) else value.partition("=")
        return name + mark + os.path.abspath(path) if os.path.exists(path) else value

    settings = json.loads(files.to_json(vars(cfg)))
    return settings | {s.name: absolute(settings[s.name]) for s in fields(cfg) if s.metadata.get("path")}


def origin(cfg: Options) -> Path | None:
    """The folder whose input settings a run inherits: its own newest, or the one that it starts from. Rank 0 only."""
    for path in reversed(folder.checkpoints(run_path(cfg)).values()):
        with suppress(store.Damaged):
            store.verify(path, "*.json")
            return path
    start = cfg.init_from or cfg.resume_from
    return Path(start) if start else None


class Run:
    """Claims the run folder on entry, and refuses to resume a run under other training settings.

    `fixed` names what must not change, such as the data and the base model, and `dev` the dev sets: each as an
    object with a `fingerprint`. `extras` write more files into every checkpoint. All methods are collective.
    """

    def __init__(
        self,
        cfg: Options,
        world: World,
        plan: Plan,
        fixed: Mapping[str, Any],
        dev: Mapping[str, Any] | None = None,
        extras: Sequence[tensors.Extras] = (),
    ) -> None:
        self.cfg, self.world, self.plan, self.path = cfg, world, plan, run_path(cfg)
        self.fixed, self.extras = fixed, extras
        self.fingerprints = {name: thing.fingerprint for name, thing in fixed.items()}
        self.dev = {name: thing.fingerprint for name, thing in (dev or {}).items()}
        self.settings: dict[str, Any] = _as_saved(cfg) | {
            "out": str(self.path.absolute()),
            "total_steps": plan.total_steps,
        }
        self.at, self.saved_at = Position(), Position(step=-1)
        self.engine: Any = None
        self.cleanup, self.writer = ExitStack(), ThreadPoolExecutor(1)
        self.writing: Future[None] = self.writer.submit(lambda: None)
        self.overdue = False

    def __enter__(self) -> Self:
        for name in ["dry_run"] * self.cfg.dry_run + ["dev"] * bool(self.cfg.dev and not self.dev):
            raise UserError(f"this recipe does nothing with {dashed(name)}")
        for name in self.cfg.log:
            require(tracking.CLIENTS[name], name)
        for other in self.world.gather(ours := self.fingerprints | self.dev):
            for key in (key for key in other if other[key] != ours[key]):
                raise UserError(f"the {key} differs between the hosts: give each the same files")
        try:
            self.checkpoint, self.settings["run_id"], self.settings["project"] = self.world.on_main(self._claim)
        except BaseException:
            self.cleanup.close()
            raise
        log.say(f"run folder: {self.path}")
        return self

    def _claim(self) -> tuple[Path | None, str, str]:
        cfg = self.cfg
        if cfg.resume_from and cfg.init_from not in (None, cfg.resume_from):
            raise UserError("--resume-from and --init-from exclude each other")
        self.cleanup.enter_context(folder.lock(self.path))
        if newest := folder.newest_whole(self.path):
            saved = store.read_manifest(newest)
            old = saved["settings"]
            fixed = [s.name for s in fields(cfg) if not s.metadata.get("free") and s.name in old]
            changes = [f"{dashed(n)} was {old[n]}, is {self.settings[n]}" for n in fixed if old[n] != self.settings[n]]
            for name in ("init_from", "resume_from"):  # they need not exist any more, but can't become others
                if (asked := getattr(cfg, name)) and os.path.abspath(asked) != old[name]:
                    changes.append(f"{dashed(name)} was {old[name]}, is {asked}")
            if changes := changes + self._changed(saved, self.fingerprints):
                raise UserError(
                    f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                    f"Choose another --out, with --resume-from {newest} to go on from its weights"
                )
            return newest, saved["run_id"], old["project"]
        if cfg.resume_from:
            for change in self._changed(store.read_manifest(Path(cfg.resume_from)), ["base model"]):
                raise UserError(f"--resume-from {cfg.resume_from}: {change}")
        return None, uuid.uuid4().hex[:16], run_path(replace(cfg, out=None)).parent.name

    def _changed(self, saved: dict[str, Any], keys: Any) -> list[str]:
        old, new = saved.get("fingerprints", {}), self.fingerprints
        return [f"the {key} was {old[key]}, is {new[key]}" for key in keys if key in old and old[key] != new.get(key)]

    def resume(self, engine: Any) -> int:
        """Take charge of a new engine's state, load the newest checkpoint into it, and return the steps done."""
        self.engine = engine
        zero.adopt(engine)
        self.settings["trains"] = optim.summary(engine.module)
        log.say(self.settings["trains"])
        began = time.monotonic()
        if self.checkpoint:
            manifest = tensors.load(engine, self.checkpoint)
            self.at, self.saved_at = (Position(**{s.name: manifest[s.name] for s in fields(Position)}) for _ in "ab")
            finished = self.at.ended or self.at.step == self.plan.total_steps
            log.say(f"this run is finished, at step {self.at.step}" if finished else f"resuming at step {self.at.step}")
        elif self.cfg.resume_from:
            tensors.load(engine, self.cfg.resume_from)
        judging = {s.name: self.settings[s.name] for s in fields(self.cfg) if s.metadata.get("free") == JUDGES}
        basis = files.digest(self.dev, judging)
        if self.at.best and self.at.best_basis != basis:
            log.warn(f"the evaluation has changed, so best starts anew; checkpoint-{self.at.best['step']} is kept")
            self.at.former_best.append(self.at.best["step"])
            self.at.best, self.at.metrics, self.at.first = {}, {}, {}
        elif self.at.best and not self.world.on_main(lambda: folder.find(self.path, self.at.best["step"])):
            log.warn(f"no whole checkpoint of the best step, {self.at.best['step']}, is left, so best starts anew")
            self.at.best, self.at.metrics = {}, {}
        self.at.best_basis = basis
        if self.world.rank == 0:
            if not self.checkpoint:  # on resume, new settings bind only once they have led to a checkpoint
                self._write_config()
            self.tracker = tracking.Tracker(self.path, self.settings, self.at.step, self.at.metrics)
            self.cleanup.callback(self.tracker.close)
            if self.checkpoint:  # a kill may have come between a checkpoint and its aliases
                self._tidy(asdict(self.at))
        self.stop = StopRequests(self.world, self.cfg.max_minutes)
        self.stop.save_seconds = time.monotonic() - began  # until there is a save to go by
        self.progress = log.Progress("step", self.plan.total_steps, self.at.step)
        self.cleanup.callback(self.stop.close)
        self.cleanup.callback(self.progress.close)
        self.ticked = self.saved_time = time.monotonic()
        engine.train()
        return self.plan.total_steps if self.at.ended else self.at.step

    def log(self, step: Step, loss: Any) -> None:
        """Record the step that the engine has just taken. `loss` is the sum of what went into `backward`."""
        applied, norm = zero.outcome(self.engine)
        losses, clocks = zip(*self.world.gather((float(loss), time.monotonic() - self.saved_time)), strict=True)
        self.at.step, self.at.metrics, self.overdue = step.number, {}, clocks[0] > SAVE_SECONDS
        self.at.skips_in_a_row = 0 if applied else self.at.skips_in_a_row + 1
        self.at.counts = dict(Counter(self.at.counts) + Counter(step.counts))
        now = time.monotonic()
        mean = sum(losses) / len(losses) if step.scale else math.nan  # of no example, where all were cut to nothing
        row = {"loss": mean, "lr": self.engine.optimizer.param_groups[0]["lr"], "grad_norm": norm}
        row["tokens_per_s"], self.ticked = step.counts.get("tokens", 0) / (now - self.ticked), now
        self._write(row if applied else row | {"skipped": 1})
        self.progress.advance(1, f"loss {row['loss']:.4f}, {row['tokens_per_s']:,.0f} tokens/s")
        if self.writing.done():
            self.writing.result()
        if applied and norm == 0:
            log.warn_once("a step had a gradient of zero: nothing that trains had any effect on its loss")
        if not applied:
            log.warn(f"step {step.number}: the gradient is not finite, so the update is skipped")
            if self.at.skips_in_a_row >= MOST_SKIPS.get(self.cfg.precision, MOST_SKIPS["other"]):
                raise UserError(f"{self.at.skips_in_a_row} updates in a row were not finite: lower --lr, or use fp32")

    def _write(self, values: dict[str, Any]) -> None:
        if self.world.rank == 0:
            self.tracker.write(self.at.step, values)

    @property
    def evaluation_due(self) -> bool:
        step, every = self.at.step, self.cfg.eval_every or self.plan.steps_per_epoch
        due = step % every == 0 or step == self.plan.total_steps or not self.at.best
        return bool(self.dev) and due and not self.at.metrics

    def record(self, metrics: Mapping[str, float]) -> None:
        """Log this step's evaluation, and note whether it is the best so far."""
        metrics = self.at.metrics = self.world.gather({key: float(value) for key, value in metrics.items()})[0]
        wanted = self.cfg.best_metric or next(iter(metrics))
        key = next((key for key in metrics if wanted in (key, key.partition("/")[2])), None)
        if key is None:
            raise UserError(f"--best-metric {wanted} is not one of {', '.join(metrics)}")
        sign = -1 if minimised(key, self.cfg.best_direction) else 1
        record = self.at.best["metrics"][key] if self.at.best else math.nan
        if not self.at.best or sign * metrics[key] > sign * record or (math.isnan(record) > math.isnan(metrics[key])):
            self.at.best = {"step": self.at.step, "metric": key, "sign": sign, "metrics": metrics}
        self.at.first = self.at.first or {"step": self.at.step, **metrics}
        self._write(metrics)
        log.say(f"step {self.at.step}: " + ", ".join(f"{key} {value:.4f}" for key, value in metrics.items()))
        self.ticked = time.monotonic()
        self.progress.restart_clock()

    def save_if_due(self) -> None:
        """Save where a checkpoint is due, and then stop if any rank was asked to."""
        step, every = self.at.step, self.cfg.save_every
        periodic = step % every == 0 if every else self.overdue or bool(self.at.metrics)
        if periodic or step in (0, self.plan.total_steps, self.at.best.get("step")):
            self.save()
        if step < self.plan.total_steps and not self.at.ended:
            self.stop.check()

    def save(self) -> None:
        """Checkpoint this step. For an adapter, training waits only for the gather and the copy."""
        if self.at == self.saved_at:
            return
        began, position = time.monotonic(), asdict(self.at)
        self._wait()
        identity = {"run_id": self.settings["run_id"], "settings": self.settings, "fingerprints": self.fingerprints}
        target = self.path / f"checkpoint-{self.at.step}"
        rest = tensors.snapshot(self.engine, target, position | identity, self._write_extras)
        if self.world.rank == 0:
            self.writing = self.writer.submit(self._commit, rest, position)
        self.saved_at, self.saved_time, self.overdue = Position(**asdict(self.at)), time.monotonic(), False
        self.stop.save_seconds = max(self.stop.save_seconds, self.saved_time - began)

    def _write_config(self) -> None:
        files.write_text(self.path / folder.CONFIG, files.to_json(self.settings))

    def _write_extras(self, stage: Path) -> None:
        if self.cfg.full and "base model" in self.fixed:
            self.fixed["base model"].copy_tokenizer(stage)
        for write in self.extras:
            write(stage)

    def _commit(self, write: Callable[[], None], position: dict[str, Any]) -> None:
        files.sync(self.tracker.path)  # no checkpoint without the rows that lead up to it
        write()
        self._write_config()
        self._tidy(position)

    def _tidy(self, position: dict[str, Any]) -> None:
        best = position["best"].get("step", position["step"])
        for alias, step in zip(folder.ALIASES, (0, best, position["step"]), strict=True):
            folder.point(self.path, alias, step)
        folder.prune(self.path, self.cfg.keep, [best, *position["former_best"]])

    def _wait(self) -> None:
        """Until rank 0's write is on disk; a failed one is raised."""
        self.writing.result()
        self.world.gather(None)

    def finish(self) -> None:
        """Write `last`, load the best weights back into the live model, and print the outcome."""
        self.at.ended = self.at.step < self.plan.total_steps
        self.save()
        self._wait()
        self.progress.close()
        best = self.at.best
        if best and best["step"] != self.at.step:
            tensors.load(self.engine, self.path / "best", optimizer=False)
        if cut := {key: count for key, count in self.at.counts.items() if key != "tokens"}:
            listing = ", ".join(f"{count:,} {key}" for key, count in cut.items())
            log.say(f"trained on {self.at.counts.get('tokens', 0):,} tokens; {listing}")
        if best:
            rows = [[key, self.at.first.get(key, ""), value] for key, value in best["metrics"].items()]
            log.say(
                "\n"
                + log.table([["", f"before (step {self.at.first['step']})", f"after (step {best['step']})"], *rows])
                + "\n"
            )
            if best["step"] == 0:
                log.warn(f"step 0 is still the best: training did not improve {best['metric']}")
        log.say(f"the {'model' if self.cfg.full else 'adapter'} is in {self.path / 'best'}")

    def __exit__(self, kind: Any, error: Any, _: Any) -> None:
        with self.cleanup, self.writer:  # leaving the writer waits for it
            if isinstance(error, Stopped):
                self.save()
                self._wait()
                error.args = (f"{error}, with step {self.at.step} saved",)
        if error is None:
            self.writing.result()


def minimised(metric: str, direction: str = "auto") -> bool:
    """Whether less is better."""
    guess = re.search(r"loss|perplexity|error|mse|mae", metric.rpartition("/")[2], re.IGNORECASE)
    return direction == "min" or (direction == "auto" and guess is not None)

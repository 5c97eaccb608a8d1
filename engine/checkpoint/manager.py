"""A run folder over a run's life. The recipe says when to evaluate and save; this knows how, and what is safe."""

import json
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, TypeVar

from engine import distributed, files, log, optim, state, zero
from engine.checkpoint import folder, probe, store, tensors, user_state, writing
from engine.checkpoint.identity import Identity, mismatch
from engine.checkpoint.run_state import RunState
from engine.checkpoint.user_state import Serialized
from engine.distributed import World
from engine.errors import BadStep, Stopped, UserError, require
from engine.log import tracking
from engine.state import Snapshot, copies

from deepspeed import DeepSpeedEngine

T = TypeVar("T")
_GIVE_WEIGHTS_MEANING = ("use_rslora", "alpha_pattern", "init_lora_weights")  # of LoRA's fields, and change no shape


class Checkpoints:
    """Claims the folder on entry, and refuses to resume another run than `identity`. All methods are collective.

    The `keep` newest checkpoints stay, besides the best. Each of `side_files` adds files to every checkpoint.
    """

    def __init__(
        self,
        path: Path,
        identity: Identity,
        world: World,
        keep: int = 2,
        side_files: Sequence[writing.SideFiles] = (),
    ) -> None:
        self.path = path
        self.identity = identity
        self.world = world
        self.keep = keep
        self.side_files = side_files
        self.settings: dict[str, Any] = {
            **identity.settings,
            "out": str(path.absolute()),
            "total_steps": identity.total_steps,
        }
        self.newest: Path | None = None  # the checkpoint that `resume` loads
        self.run_state = RunState()
        self.save_seconds = 0.0  # the longest that a save has taken to reach the disk
        self.writing: Future[None] | None = None
        self._engine: DeepSpeedEngine | None = None
        self._is_entered = False
        self._is_finished = False
        self._unknown_metric: str | None = None
        self._remembered: dict[str, object] = {}
        self._probes: dict[int, dict[str, bytes]] = {}  # the newest one's file, by its step
        self._saved = RunState(step=-1)
        self._saved_user_state = Serialized()
        self._saved_time = time.monotonic()
        self._background = distributed.background()
        self._cleanup = ExitStack()
        self._writer = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        for name in self.settings.get("log", ()):
            require(tracking.CLIENTS[name], name)
        ours = {**self.identity.fingerprints, **self.identity.dev}
        for theirs in self.world.gather(ours):
            differing = [name for name in ours if ours[name] != theirs[name]]
            if differing:
                raise UserError(f"the {differing[0]} differs between the hosts: give each the same files")
        with ExitStack() as claim:
            self.newest = self.world.on_main(lambda: self._claim(claim))
            self._read_newest()
            self._cleanup = claim.pop_all()
        self._is_entered = True
        log.say(f"run folder: {self.path}")
        return self

    def _claim(self, claim: ExitStack) -> Path | None:
        resume_from = self.settings.get("resume_from")
        if resume_from and self.settings.get("init_from") not in (None, resume_from):
            raise UserError("--resume-from and --init-from exclude each other")
        claim.enter_context(folder.lock(self.path))
        newest = folder.newest_valid(self.path)
        if newest:
            changes = self.identity.changes_from(store.read_manifest(newest))
            if changes:
                raise UserError(
                    f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                    f"Choose another --out, with --resume-from {newest} to go on from its weights"
                )
        elif resume_from:
            changes = self.identity.changed_contents(store.read_manifest(Path(resume_from)), ["base model"])
            if changes:
                raise UserError(f"--resume-from {resume_from}: {changes[0]}")
        elif self.settings.get("init_from"):
            self._check_base_of(Path(self.settings["init_from"]))
        return newest

    def _check_base_of(self, start: Path) -> None:
        is_known = "base model" in self.identity.fingerprints
        if is_known and self.identity.changed_contents(store.trained_with(start), ["base model"]):
            problem = f"{self.settings.get('model')} differs from the base model that {start} was trained on"
            mismatch(problem, "name the right one with --model", self.settings.get("allow_mismatch", False))

    def _read_newest(self) -> None:
        newest = self.newest
        if newest is None:
            self.settings["run_id"] = self.world.on_main(lambda: uuid.uuid4().hex[:16])
            self.settings["project"] = self.identity.project
            return
        manifest = self.world.on_main(lambda: store.read_manifest(newest))
        self.settings["run_id"] = manifest["run_id"]
        self.settings["project"] = manifest["settings"]["project"]
        self.run_state = RunState.from_manifest(manifest)
        if store.FIRST_BY_EXAMPLE in manifest["files"]:
            file = newest / store.FIRST_BY_EXAMPLE
            self.run_state.first_by_example = self.world.on_main(lambda: json.loads(file.read_bytes()))
        self._saved = self.run_state.copy()
        self._saved_user_state = self.world.on_main(lambda: tensors.read_user_state(newest, manifest))
        self._saved_user_state.tree.pop(user_state.ENGINE, None)
        if self.identity.lengthens(manifest):
            self.run_state.ended = False
            log.warn(
                f"the run is lengthened to {self.identity.total_steps} steps. "
                "Its rate now follows the longer schedule, so it may rise again, and the run differs from one that "
                "was that long from the start"
            )

    def _require_entered(self) -> None:
        if not self._is_entered:
            raise UserError("use Checkpoints in a with block: entering it finds the run to resume")

    def remember(self, name: str, value: T) -> T:
        """Keep `value` in every checkpoint, as rank 0 has it then. If the run has saved it, it is first restored.

        It is changed in place, so it is a dict, a list, a tensor, or anything with a `state_dict`.
        """
        self._require_entered()
        user_state.check_fillable(name, value)
        if name in self._remembered:
            raise UserError(f"{name} is remembered already: call remember once, before the loop")
        if name in self._saved_user_state.tree:
            user_state.fill(value, self._saved_user_state.get(name, self.world.device))
        self._remembered[name] = value
        return value

    def resume(self, engine: DeepSpeedEngine) -> int:
        """Load the newest checkpoint into a new engine, and return the number of steps done."""
        self._require_entered()
        if self._engine is not None:
            raise UserError("resume is called once, before the first step")
        zero.adopt(engine)
        self.settings["trains"] = optim.summary(engine.module)
        log.say(self.settings["trains"])
        _say_what_is_not_shipped(engine)
        _check_optimized(engine, is_new_run=not self.newest)
        began = time.monotonic()
        start = self.newest or self.settings.get("resume_from")
        if start:
            configs = copies.contents(engine).configs
            self.world.on_main(lambda: _refuse_edited_adapter(configs, Path(start)))
            tensors.load(engine, start)
        elif self.settings.get("init_from"):  # the recipe has loaded the adapter itself
            unused = tensors.load_beside(engine, Path(self.settings["init_from"]))
            if unused:
                problem = f"--init-from has weights beside its adapter that this model lacks: {', '.join(unused)}"
                mismatch(problem, "use the recipe that trained them", self.settings.get("allow_mismatch", False))
        self.save_seconds = time.monotonic() - began  # an estimate, until a save has been timed
        if not self.newest:  # a new run starts its counters at zero
            engine.skipped_steps = 0
            engine.skips_in_a_row = 0
        done = engine.global_steps = self.run_state.step
        if self.newest:
            log.say(f"this run is finished, at step {done}" if done == self.last_step else f"resuming at step {done}")
        self._check_best()
        self.world.on_main(self._prepare_folder)
        self._engine = engine
        self._saved_time = time.monotonic()
        engine.train()
        return done

    def _check_best(self) -> None:
        run_state = self.run_state
        if run_state.best and run_state.best_basis != self.identity.evaluation_digest:
            run_state.reset_best()
        elif run_state.best and not self.world.on_main(lambda: folder.find(self.path, run_state.best["step"])):
            log.warn(f"no whole checkpoint of the best step, {run_state.best['step']}, is left, so best starts anew")
            run_state.best = {}
            run_state.metrics = {}
        run_state.best_basis = self.identity.evaluation_digest

    def _prepare_folder(self) -> None:
        if self.newest:  # a kill may have come between a checkpoint and its aliases
            self._update_aliases_and_prune(self.run_state)
        else:  # on a resume, new settings are written only with the next checkpoint
            self._write_config()
        if self.identity.recipe is not None and self.run_state.step < self.last_step:
            folder.keep_recipe(self.path, self.identity.recipe, self.run_state.step)

    @property
    def engine(self) -> DeepSpeedEngine:
        """The one that `resume` was given."""
        if self._engine is None:
            raise UserError("call resume(engine) first: without it a run would start again over its own checkpoints")
        return self._engine

    @property
    def last_step(self) -> int:
        """Where the run ends: at its planned length, or where its recipe has ended it."""
        return self.run_state.step if self.run_state.ended else self.identity.total_steps

    @property
    def history(self) -> log.History:
        """For `log.Metrics`: the run's log as far as the checkpoint that was resumed."""
        step = self.engine.global_steps
        run_state = self.run_state
        return log.History(
            self.path, self.identity.total_steps, step, run_state.metrics, run_state.counts, self.settings
        )

    @property
    def best_step(self) -> int | None:
        """The step of the best evaluation so far."""
        return self.run_state.best.get("step")

    def is_evaluated(self, step: int) -> bool:
        """Whether `record` has had this step's scores, before a resume perhaps."""
        return step == self.run_state.step and bool(self.run_state.metrics)

    def minutes_since_save(self) -> float:
        """The same number on every rank."""
        return self.world.greatest(time.monotonic() - self._saved_time) / 60

    def evaluation_is_due(self, step: int, every: int) -> bool:
        """Every so many steps, at the end, and whenever there is no best yet; never twice for one step."""
        is_due = step % every == 0 or step == self.identity.total_steps or self.best_step is None
        return is_due and not self.is_evaluated(step)

    def save_is_due(self, step: int, every: int | None = None, minutes: float = 10) -> bool:
        """At the start, at a new best, and `every` so many steps, or else at each evaluation and after `minutes`."""
        if step in (0, self.best_step):
            return True
        if every:
            return step % every == 0
        return self.is_evaluated(step) or self.minutes_since_save() > minutes

    @property
    def is_at_end(self) -> bool:
        """Whether the engine has taken the run's last step."""
        return self.engine.global_steps >= self.last_step

    def _advance_to(self, step: int, steps_taken: int) -> None:
        if step != steps_taken:
            raise UserError(f"this is step {step}, but the engine has taken {steps_taken}: call engine.step() first")
        if step != self.run_state.step:
            self._refuse_an_unknown_metric()
        is_leaving_the_best = step != self.run_state.step and self.best_step == self.run_state.step
        if is_leaving_the_best and self._saved.best.get("step") != self.best_step:
            raise UserError(f"step {self.best_step} was the best, and was not saved: save where best_step is this step")
        self.run_state.advance_to(step)

    def record(
        self, step: int, scores: Mapping[str, float], metric: str | None = None, direction: str = "auto"
    ) -> None:
        """Add to a step's evaluation, as rank 0 has it. `metric`, or else the first score, picks `best/`.

        A `direction` of max or min overrides the one that the score states.
        """
        self._advance_to(step, self.engine.global_steps)
        has_metric = self.run_state.record(self.world.on_main(lambda: dict(scores)), metric, direction)
        self._unknown_metric = None if has_metric else metric
        self._take_probe(step)

    def _take_probe(self, step: int) -> None:
        """With an evaluation and at the run's end, so that no save in between waits for a forward call."""
        if step not in self._probes:
            self._probes = {step: probe.take(self.engine)}

    def _refuse_an_unknown_metric(self) -> None:
        """Only once the step's evaluation is over, since a later `record` may bring the metric."""
        if self._unknown_metric:
            raise UserError(f"--best-metric {self._unknown_metric} is not one of {', '.join(self.run_state.metrics)}")

    def _serialize_user_state(self) -> Serialized:
        # Keep state that an earlier version of the recipe saved, even if this one does not use it.
        serialized = Serialized()
        for name in self._saved_user_state.tree.keys() - self._remembered.keys():
            serialized.add(name, self._saved_user_state.get(name, self.world.device))
        for name, value in self._remembered.items():
            serialized.add(name, value)
        return serialized

    def _collect_on_main(self) -> tuple[Serialized, dict[str, bytes]]:
        """What only rank 0 adds to a checkpoint. Collected in one call, since each collective stalls the ranks."""
        return self._serialize_user_state(), writing.collect(self.side_files) if self.side_files else {}

    def save(self, step: int, snapshot: Snapshot) -> None:
        """Checkpoint the step that has just been taken. The gather and the writing go on in the background."""
        if self._is_finished:
            raise UserError("the run is finished, and the model now holds its best weights: save before finish")
        self._refuse_an_unknown_metric()
        self._advance_to(step, min(snapshot.steps_taken, self.engine.global_steps))
        serialized, side_files = self.world.each(self._collect_on_main, self.world.rank == 0) or (Serialized(), {})
        if self.run_state == self._saved and self.world.on_main(lambda: serialized.equals(self._saved_user_state)):
            return
        if step == self.last_step:
            self._take_probe(step)
        side_files |= self._probes.get(step, {})
        self.wait()
        self._saved = self.run_state.copy()
        self._saved_user_state = serialized if self.world.rank == 0 else self._saved_user_state
        self._saved_time = time.monotonic()
        self.writing = self._writer.submit(self._write, snapshot, self._saved, serialized, side_files)
        if snapshot.copies is None:  # it is a view of the live state
            self.wait()

    def _write(
        self, snapshot: Snapshot, run_state: RunState, serialized: Serialized, side_files: dict[str, bytes]
    ) -> None:
        began = time.monotonic()
        run = {"run_id": self.settings["run_id"], "settings": self.settings}
        notes = asdict(run_state) | run | {"fingerprints": self.identity.fingerprints}
        first_by_example = notes.pop("first_by_example")
        if first_by_example:
            side_files = side_files | {store.FIRST_BY_EXAMPLE: json.dumps(first_by_example).encode()}
        target = self.path / f"checkpoint-{run_state.step}"
        self._background.on_main(self._sync_metrics)
        writing.write(snapshot, target, notes, serialized, self._background, side_files)
        self._background.on_main(self._write_config)
        self._background.on_main(lambda: self._update_aliases_and_prune(run_state))
        self.save_seconds = max(self.save_seconds, time.monotonic() - began)

    def _sync_metrics(self) -> None:
        """The log must reach the disk before the checkpoint does."""
        if (self.path / tracking.METRICS).exists():
            files.sync(self.path / tracking.METRICS)

    def _write_config(self) -> None:
        files.write_text(self.path / folder.CONFIG, files.to_json(self.settings))

    def _update_aliases_and_prune(self, run_state: RunState) -> None:
        best = run_state.best.get("step", run_state.step)
        for step in run_state.former_best:  # `best/` may be the only copy that is left of one
            if not (self.path / f"checkpoint-{step}").exists():
                folder.point(self.path, f"checkpoint-{step}", step)
        for alias, step in {"first": 0, "best": best, "last": run_state.step}.items():
            folder.point(self.path, alias, step)
        folder.prune(self.path, self.keep, [best, *run_state.former_best])

    @property
    def has_failed(self) -> bool:
        """Whether the last write has ended in an error, which `wait` raises. Not collective."""
        return self.writing is not None and self.writing.done() and self.writing.exception() is not None

    def wait(self) -> None:
        """Block until the last save is on disk, and raise its error if it failed."""
        if self.writing is not None:
            self.writing.result()

    def save_now(self) -> int:
        """Put the engine's last whole step on disk, if it is not there, and return its number."""
        self.wait()
        step = self.engine.global_steps
        self.save(step, state.snapshot(self.engine))
        self.wait()
        return step

    def finish(self) -> None:
        """The run is over, at whatever step: write `last`, and load the best weights back into the live model."""
        self.run_state.ended = self.engine.global_steps < self.identity.total_steps
        step = self.save_now()
        if self.best_step not in (None, step):
            tensors.load(self.engine, self.path / "best", optimizer=False)
        self._is_finished = True

    def summary(self) -> str:
        """The outcome in words: the first evaluation beside the best, and where the weights are. Not collective."""
        lines = []
        if self.run_state.ended:
            lines.append(f"the recipe ended the run at step {self.run_state.step} of {self.identity.total_steps}")
        if self.run_state.best:
            lines.append(f"\n{self.run_state.before_and_after()}\n")
            lines += self.run_state.verdicts()
        if self.best_step == 0:
            lines.append(f"warning: step 0 is still the best: training did not improve {self.run_state.best['metric']}")
        kind = "adapter" if copies.contents(self.engine).is_adapter else "model"
        return "\n".join([*lines, f"the {kind} is in {self.path / 'best'}"])

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        with self._cleanup, self._writer:  # leaving the writer waits for it
            is_orderly = error is None or isinstance(error, Stopped | BadStep)
            if is_orderly and self._engine is not None and not self._is_finished:
                self.save_now()


def _refuse_edited_adapter(configs: Sequence[object], start: Path) -> None:
    if not configs or not (start / "adapter_config.json").is_file():
        return
    store.verify(start, "adapter_config.json")
    stored = json.loads((start / "adapter_config.json").read_bytes())
    for name in _GIVE_WEIGHTS_MEANING:
        if name in stored and getattr(configs[0], name, stored[name]) != stored[name]:
            raise UserError(f"{start} was trained with {name}={stored[name]}: give the recipe's LoraConfig that too")


def _say_what_is_not_shipped(engine: DeepSpeedEngine) -> None:
    contents = copies.contents(engine)
    if contents.shipped and contents.beside:
        names = ", ".join(list(contents.beside)[:4])
        log.warn(
            f"weights train outside the model that PEFT and transformers load ({names}). "
            f"Checkpoints and exports hold them in {store.BESIDE}, for your own code to apply"
        )


def _check_optimized(engine: DeepSpeedEngine, is_new_run: bool) -> None:
    optimized = {name.removeprefix("master/") for name in zero.master_shards(engine)}
    idle = [name for name, p in engine.module.named_parameters() if p.requires_grad and name not in optimized]
    if not idle:
        return
    problem = f"{idle[0]} needs a gradient but is not in the optimizer, so it does not train"
    if is_new_run:
        raise UserError(f"{problem}: make the optimizer after the whole model, or call requires_grad_(False) on it")
    log.warn(problem)  # a run that is under way keeps the optimizer that it began with

"""The reference is the model at step 0. Its log-probabilities are computed once a pair, and kept in every checkpoint.

So there is no second model, whatever trains, and a resumed run has the very numbers that it began with.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from engine import batches, checkpoint, log
from engine.checkpoint import Checkpoints
from engine.data.index import Rows
from engine.distributed import StopRequests
from engine.dpo.encoder import Encoded, Example, PairEncoder
from engine.errors import UserError
from engine.sampler import Sampler, mega_batches

import numpy as np

_UNKNOWN = np.inf  # no log-probability is above 0
_MINUTES_BETWEEN_SAVES = 10
_CPU_BUDGETS = 3  # no graph is kept, so a CPU is faster with larger micro-batches than in training


class Scored(NamedTuple):
    """What a model makes of a pair: of its chosen answer, and of its rejected one."""

    log_probabilities: list[float]
    lengths: list[int]


class _Selection(Sequence[Example]):
    """Some of a set's pairs, each read when it is asked for."""

    def __init__(self, rows: Rows, indices: Sequence[int]) -> None:
        self.rows = rows
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, at: Any) -> Any:
        return Example(self.rows[self.indices[at]])


def drawn(sampler: Sampler, start: int, end: int) -> Iterator[int]:
    """The pairs of the steps after `start`, up to `end`."""
    for batch in mega_batches(sampler, start, end):
        yield from batch


class Reference:
    """Make it after `checkpoints.resume`, and `compute` what the run will ask for before its first step."""

    def __init__(self, checkpoints: Checkpoints, encoder: PairEncoder, budget: int | None) -> None:
        if budget is None:
            raise ValueError("the token budget is not set: call config.resolve first")
        self.checkpoints = checkpoints
        self.encoder = encoder
        self.budget = budget * _CPU_BUDGETS if checkpoints.world.device.type == "cpu" else budget
        self._resumed_step = checkpoints.engine.global_steps
        self._tables: dict[str, np.ndarray] = checkpoints.remember("reference", {})  # by the set's fingerprint

    def of(self, rows: Rows) -> np.ndarray:
        """[pairs, 2]: the log-probabilities of each chosen and rejected answer; infinite where not computed."""
        if rows.fingerprint not in self._tables:
            self._tables[rows.fingerprint] = np.full((len(rows), 2), _UNKNOWN, np.float32)
        return self._tables[rows.fingerprint]

    def example(self, rows: Rows, index: int) -> Example:
        """A pair with its reference."""
        known = self.of(rows)[index]
        if known[0] == _UNKNOWN:
            raise UserError(f"{rows.place(index)} has no reference: give Reference.compute every pair that is drawn")
        return Example(rows[index], known.tolist())

    def compute(self, train: Rows, indices: Iterable[int], dev: Mapping[str, Rows], stop: StopRequests) -> None:
        """Collective. Fill in what is missing of these training pairs and of the dev sets.

        What is done is saved every ten minutes, and at a stop. A run lacks some after step 0 only if it was lengthened
        or has a new dev set. The model then has the weights of `first/` meanwhile, and a stop waits for the next save.
        """
        is_drawn = np.zeros(len(train), bool)
        for index in indices:
            is_drawn[index] = True
        wanted = [(train, is_drawn), *((rows, np.ones(len(rows), bool)) for rows in dev.values())]
        if not any(self._missing(rows, is_wanted) for rows, is_wanted in wanted):
            return

        log.say("computing the reference's log-probabilities, with the weights of step 0")
        engine = self.checkpoints.engine
        has_advanced = False  # until then --max-minutes waits, so that a run advances however short its jobs are

        def save_or_stop() -> None:
            """This comes between two chunks of pairs, so a resumed run makes the same chunks of the rest."""
            if has_advanced and self.checkpoints.minutes_since_save() > _MINUTES_BETWEEN_SAVES:
                self._take_own_weights()
                self.checkpoints.save_now()
                stop.check()
                self._take_first_weights()
            elif has_advanced and engine.global_steps == 0:
                stop.check()

        self._take_first_weights()
        for rows, is_wanted in wanted:
            missing = self._missing(rows, is_wanted)
            for index, scored in zip(missing, self.score(rows, missing, save_or_stop), strict=True):
                if not np.isfinite(scored.log_probabilities).all():
                    raise UserError(f"{rows.place(index)}: the reference gives an answer no finite log-probability")
                self.of(rows)[index] = scored.log_probabilities
                has_advanced = True
        self._take_own_weights()

    def score(self, rows: Rows, indices: Sequence[int], check: Callable[[], None]) -> Iterator[Scored]:
        """Collective. These pairs under the weights that the model has now. `check` is that of `batches.predict`."""
        engine = self.checkpoints.engine

        def forward(batch: batches.MicroBatch[Encoded]) -> Iterator[Scored]:
            comparison = self.encoder.compare(engine, batch)
            chosen = comparison.chosen.log_probability.tolist()
            rejected = comparison.rejected.log_probability.tolist()
            for piece, *both in zip(batch.pieces, chosen, rejected, strict=True):
                yield Scored(both, piece.data.lengths)

        examples = _Selection(rows, indices)
        results = batches.predict(engine, examples, self.encoder, forward, self.budget, self.checkpoints.world, check)
        return (scored for _, (scored,) in results)

    def _missing(self, rows: Rows, is_wanted: np.ndarray) -> list[int]:
        return np.flatnonzero(is_wanted & (self.of(rows)[:, 0] == _UNKNOWN)).tolist()

    def _take_first_weights(self) -> None:
        checkpoints = self.checkpoints
        if checkpoints.engine.global_steps == 0:
            return
        if checkpoints.newest is None or checkpoints.engine.global_steps != self._resumed_step:
            raise UserError("the reference is computed before the loop, right after resume")
        first = checkpoints.path / "first"
        if not checkpoints.world.on_main(first.is_dir):
            raise UserError(f"further pairs need the reference, which was in {first}: restore it, or leave them out")
        checkpoint.load(checkpoints.engine, first, optimizer=False)

    def _take_own_weights(self) -> None:
        if self.checkpoints.engine.global_steps and self.checkpoints.newest:
            checkpoint.load(self.checkpoints.engine, self.checkpoints.newest, optimizer=False)

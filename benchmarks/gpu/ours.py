"""Running a recipe as a user would, and watching it from outside."""

import importlib
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gpu.works import CUDA, Work
from engine import distributed, models
from engine.config import defaults, flags, memory

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

USUAL_PRECISION = "bf16" if CUDA else "fp32"


@dataclass(frozen=True)
class Row:
    """A line of the report. `passed` is None where there is no way to check."""

    check: str
    case: str
    passed: bool | None
    found: str
    figures: dict[str, Any] = field(default_factory=dict)


class Run:
    """A run folder, and the command line that trains in it."""

    def __init__(self, work: Work, rows: list[dict[str, Any]], *more: object, out: Path | None = None) -> None:
        self.out = out or Path(tempfile.mkdtemp(dir=work.root)) / "run"
        self.recipe = importlib.import_module(f"recipes.{work.recipe}")
        data = self.out.with_suffix(".jsonl")
        data.write_text("\n".join(map(json.dumps, rows)))
        self.argv = [str(word) for word in (*work.flags(), "--train", data, "--out", self.out, *more)]

    def train(self, after_update: Callable[[], None] = lambda: None) -> "Run":
        """Run the recipe to its end, calling `after_update` whenever its optimizer has stepped."""
        with register_optimizer_step_post_hook(lambda *_: after_update()):
            self.recipe.main(flags.parse(self.recipe.Config, self.argv))
        return self

    def losses(self) -> list[float]:
        """The loss of each step."""
        rows = map(json.loads, (self.out / "metrics.jsonl").read_text().splitlines())
        return [row["loss"] for row in rows if "loss" in row]

    def against_plan(self, case: str, peak: int) -> Row:
        """The plan for the settings that the run was trained with, against the peak bytes that it took."""
        cfg = flags.parse(self.recipe.Config, self.argv)
        world = distributed.start()
        plan = defaults.plan_memory(cfg, models.fetch(cfg, world), world)
        found = f"{plan.micro_tokens} tokens a call: planned {plan.total / 1e9:.2f} GB"
        figures = {"planned": plan.total, "peak": peak, "micro_tokens": plan.micro_tokens, **plan.by_kind}
        if not CUDA:
            return Row("memory", case, None, f"{found}; a CPU has no count of the peak", figures)
        allowed = plan.total + memory.SCRATCH
        return Row("memory", case, 0.6 * plan.total < peak < allowed, f"{found}, peak {peak / 1e9:.2f}", figures)


def peak_bytes() -> int:
    """The most that tensors have taken of the GPU."""
    return torch.cuda.max_memory_allocated() if CUDA else 0

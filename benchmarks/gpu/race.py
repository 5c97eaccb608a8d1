"""Training speed against stock transformers and PEFT: the same steps from the same weights, with the GPU to itself."""

import contextlib
import gc
import itertools
import time
from dataclasses import dataclass

from benchmarks.gpu import stock
from benchmarks.gpu.ours import USUAL_PRECISION, Row, Run, peak_bytes
from benchmarks.gpu.works import CUDA, Work
from engine.config import DTYPES
from engine.sampler import MegaBatchSampler

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

WARM_UP = 2  # steps that are not timed
LR = 1e-5
# Without this, torch may choose cuDNN, which plans anew for each shape.
_FLASH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Lap:
    """What one contender did."""

    seconds: float
    first_loss: float
    peak: int


def _clock() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def _start_afresh() -> None:
    gc.collect()
    if CUDA:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _stock_lap(model: stock.Stock, steps: list[list[stock.Example]], budget: int) -> Lap:
    weights = list(model.trained.values())
    optimizer = torch.optim.AdamW(weights, lr=LR, weight_decay=0, fused=True)
    ticks, losses = [], []
    for examples in steps:
        optimizer.zero_grad()
        losses.append(model.backward(examples, budget))
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        ticks.append(_clock())
    return Lap(ticks[-1] - ticks[WARM_UP - 1], float(losses[0]), peak_bytes())


def _stock_laps(work: Work, steps: list[list[stock.Example]], budgets: list[int]) -> dict[str, Lap]:
    """A lap at each call size that fits, and one more at the best of them with torch's own choice of kernel."""
    model = stock.Stock(work, DTYPES[USUAL_PRECISION])
    laps = {}
    for budget in budgets:
        _start_afresh()
        with contextlib.suppress(torch.OutOfMemoryError), sdpa_kernel(_FLASH):
            laps[budget] = _stock_lap(model, steps, budget)
    best = min(laps, key=lambda budget: laps[budget].seconds)
    _start_afresh()
    named = {f"{budget} tokens a call": lap for budget, lap in laps.items()}
    return named | {f"{best} tokens a call, default kernels": _stock_lap(model, steps, best)}


def race(work: Work, timed_steps: int, budgets: list[int]) -> list[Row]:
    """The recipe at its defaults against the fastest stock lap, and its peak memory against its plan."""
    rows = work.rows(work.batch_size * (WARM_UP + timed_steps))
    encoded = stock.encode(work, rows)
    order = MegaBatchSampler(len(rows), work.batch_size)
    steps = [[example for index in indices for example in encoded[index]] for indices in order]
    laps = _stock_laps(work, steps, budgets)

    _start_afresh()
    ticks: list[float] = []
    flags = ["--compile"] if CUDA else []  # as a longer run would by default
    run = Run(work, rows, "--batch-size", work.batch_size, "--lr", LR, "--init-from", work.adapter, *flags)
    run.train(lambda: ticks.append(_clock()))
    a_step = len(ticks) // len(steps)  # DeepSpeed steps the optimizer once for each group of parameters
    ours = Lap(ticks[-1] - ticks[WARM_UP * a_step - 1], run.losses()[0], peak_bytes())

    tokens = sum(len(example.ids) for example in itertools.chain(*steps[WARM_UP:]))
    rates = {name: tokens / lap.seconds for name, lap in (laps | {"zeroloop": ours}).items()}
    best = min(laps, key=lambda name: laps[name].seconds)
    ratio = rates["zeroloop"] / rates[best]
    their_loss = next(iter(laps.values())).first_loss  # later laps go on from the weights of earlier ones
    same_sums = abs(ours.first_loss / their_loss - 1) < 0.02
    found = f"{ratio:.2f}×: {rates['zeroloop']:,.0f} tokens/s against {rates[best]:,.0f} ({best})"
    if not same_sums:
        found += f", but the first loss is {ours.first_loss:.4f} against {their_loss:.4f}"
    figures = {"ratio": ratio, "tokens_per_s": rates, "stock_peak": laps[best].peak, "peak": ours.peak}
    return [Row("race", work.name, same_sums, found, figures), run.against_plan(work.name, ours.peak)]

"""The checks of correctness. Each runs in a process of its own, beside the others, and returns its rows."""

import importlib.util
import itertools
import json
import os
import signal
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.common import watch_calls
from benchmarks.gpu import stock
from benchmarks.gpu.ours import USUAL_PRECISION, Row, Run, peak_bytes
from benchmarks.gpu.works import CUDA, DEVICE, Work
from engine.config import DTYPES
from engine.packing import attention

import deepspeed
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

ROOT = Path(__file__).parents[2]
SMALL_CALL = 1024 if CUDA else 128  # tokens: several calls a step, and some groups split between calls
LOSS_SCALE_POWER = 8  # fp16 starts at a loss scale at which the first step is not skipped
KILLED_AT = 4


@dataclass(frozen=True)
class Gradient:
    """A step's loss, and its gradient by the parameters' names."""

    loss: float
    parts: dict[str, Tensor]

    def error(self, exact: "Gradient") -> float:
        """The length of the difference, as a share of the exact gradient's length."""
        assert self.parts.keys() == exact.parts.keys()
        found, wanted = (torch.cat([g.parts[name].flatten() for name in exact.parts]) for g in (self, exact))
        return float((found - wanted).norm() / wanted.norm())


def _stock_gradient(work: Work, rows: list[Any], precision: str, **options: Any) -> Gradient:
    model = stock.Stock(work, DTYPES[precision], **options)
    scale = 2**LOSS_SCALE_POWER if precision == "fp16" else 1
    loss = model.backward(list(itertools.chain(*stock.encode(work, rows))), SMALL_CALL, scale)
    return Gradient(float(loss), {name: p.grad.float().cpu() / scale for name, p in model.trained.items()})


def _our_gradient(work: Work, rows: list[Any], precision: str, *flags: object) -> Gradient:
    """With no momentum and no clipping, AdamW's first moment after one step is the gradient itself."""
    torch.cuda.empty_cache()
    one_step = ("--max-steps", 1, "--batch-size", len(rows), "--betas", 0, 0.999, "--clip", 0)
    run = Run(work, rows, *one_step, "--init-from", work.adapter, "--precision", precision, *flags)
    if precision == "fp16":
        file = run.out.with_suffix(".json")
        file.write_text(json.dumps({"fp16": {"initial_scale_power": LOSS_SCALE_POWER}}))
        run.argv += ["--ds-config", str(file)]
    run.train()
    saved = load_file(run.out / "last/optimizer.safetensors")
    prefix = "exp_avg/model."
    parts = {key.removeprefix(prefix): tensor for key, tensor in saved.items() if key.startswith(prefix)}
    return Gradient(run.losses()[0], parts)


def _compare(check: str, case: str, ours: Gradient, theirs: Gradient, exact: Gradient) -> Row:
    """Ours must be about as near to the exact result as stock's is in the same precision."""
    error, their_error = ours.error(exact), theirs.error(exact)
    gap, their_gap = (abs(found.loss / exact.loss - 1) for found in (ours, theirs))
    passed = error < 2 * their_error + 1e-4 and gap < 2 * their_gap + 5e-3
    found = f"gradient off by {error:.1e} (stock {their_error:.1e}), loss by {gap:.1e} ({their_gap:.1e})"
    return Row(check, case, passed, found, {"error": error, "stock_error": their_error, "loss_gap": gap})


def gradients(work: Work, precision: str, layouts: list[str]) -> list[Row]:
    """The fast path under each layout's flags, against stock transformers and PEFT in fp32."""
    rows = work.rows(6 if work.task == "sft" else 3)
    exact = _stock_gradient(work, rows, "fp32")
    theirs = _stock_gradient(work, rows, precision)
    report = []
    for layout in layouts:
        case = f"{work.name}, {precision}, {layout}"
        try:
            ours = _our_gradient(work, rows, precision, "--micro-tokens", SMALL_CALL, *layout.split())
            report.append(_compare("gradients", case, ours, theirs, exact))
        except Exception as error:  # the other layouts still have something to tell
            report.append(Row("gradients", case, False, repr(error)[:120], {"output": traceback.format_exc()}))
    return report


def dropout(work: Work, path: str) -> list[Row]:
    """A group that is split over calls is scored twice, and its gradient is right only if both draw the same."""
    scores: dict[bool, list[Tensor]] = {False: [], True: []}  # by whether the pass has a graph

    def note(engine: deepspeed.DeepSpeedEngine, output: Tensor) -> None:
        if engine.module.training:
            scores[torch.is_grad_enabled()].append(output.detach().float().cpu())

    flags = ("--loss", "softmax", "--dropout", 0.3, "--micro-tokens", SMALL_CALL // 4, "--max-steps", 2, "--lr", 1e-12)
    watch_calls(deepspeed.DeepSpeedEngine, lambda: None, note)
    Run(work, work.rows(1), *flags, path).train()
    first, second = (torch.cat(scores[has_graph]) for has_graph in (False, True))
    gap = float((first - second).abs().max())
    between_steps = float(torch.sub(*first.chunk(2)).abs().max())  # the same weights and pairs, under other draws
    found = f"the passes differ by {gap:.1e}, and two steps by {between_steps:.1e}"
    return [Row("dropout", f"{work.name}, {path}", gap < between_steps / 4, found)]


def quantised(work: Work, kind: str) -> list[Row]:
    """QLoRA against stock PEFT on the same quantised base. Both are held to the base that is not quantised."""
    case = f"{work.name}, --quantize {kind}"
    if importlib.util.find_spec("bitsandbytes") is None:
        return [Row("quantised", case, None, "bitsandbytes is not installed")]
    rows = work.rows(6)
    config = transformers.BitsAndBytesConfig(
        load_in_8bit=kind == "int8",
        load_in_4bit=kind == "nf4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=DTYPES[USUAL_PRECISION],
    )
    theirs = _stock_gradient(work, rows, USUAL_PRECISION, quantization_config=config)
    ours = _our_gradient(work, rows, USUAL_PRECISION, "--micro-tokens", SMALL_CALL, "--quantize", kind)
    return [_compare("quantised", case, ours, theirs, _stock_gradient(work, rows, "fp32"))]


def out_of_memory(work: Work) -> list[Row]:
    """A step that does not fit is taken again in smaller calls, with the same gradient."""
    case = f"{work.name}, with 6 GB of the card"
    if not CUDA:
        return [Row("out of memory", case, None, "needs a GPU")]
    rows = work.rows(8)
    exact = _stock_gradient(work, rows, "fp32")
    theirs = _stock_gradient(work, rows, USUAL_PRECISION)
    torch.cuda.set_per_process_memory_fraction(6e9 / torch.cuda.get_device_properties(DEVICE).total_memory)
    ours = _our_gradient(work, rows, USUAL_PRECISION)
    assert torch.cuda.memory_stats()["num_ooms"], "the step was meant not to fit"
    return [_compare("out of memory", case, ours, theirs, exact)]


def _resumable(work: Work, zero: int, name: str) -> Run:
    flags = ("--batch-size", 2, "--save-every", 1, "--zero", zero, "--deterministic", "--micro-tokens", 2 * SMALL_CALL)
    return Run(work, work.rows(10), *flags, out=work.root / f"{name}-{work.task}-{zero}")


def killed(work: Work, zero: int) -> None:
    """Train until SIGKILL, in the middle of a step."""
    updates = itertools.count(1)

    def kill_when_due() -> None:
        if next(updates) == KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)

    _resumable(work, zero, "killed").train(kill_when_due)


def resumed(work: Work, zero: int) -> list[Row]:
    """The same command after `killed` must end on the very weights of a run that was never killed."""
    updates: list[None] = []
    again = _resumable(work, zero, "killed").train(lambda: updates.append(None))
    all_updates: list[None] = []
    unbroken = _resumable(work, zero, "unbroken").train(lambda: all_updates.append(None))
    found, wanted = (load_file(run.out / "last/adapter_model.safetensors") for run in (again, unbroken))
    gap = max(float((found[name] - wanted[name]).abs().max()) for name in wanted)
    passed = gap == 0 and again.losses() == unbroken.losses() and 0 < len(updates) < len(all_updates)
    text = f"went on for the last {len(updates)} of {len(all_updates)} updates; weights differ by {gap:g}"
    return [Row("kill and resume", f"{work.name}, --zero {zero}", passed, text, {"gap": gap})]


def planned_memory(work: Work, layout: str) -> list[Row]:
    """The plan against the peak, for a layout that the race does not take."""
    flags = ("--batch-size", 16, "--micro-tokens", 4 * SMALL_CALL, *layout.split())
    run = Run(work, work.rows(32), *flags).train()
    return [run.against_plan(f"{work.name}, {layout}", peak_bytes())]


class _SyncWatch:
    """Notes where the host waits for the GPU, from each step's first call until its update."""

    def __init__(self) -> None:
        self.places = Counter[str]()
        self.updates = 0
        self.calls = 0
        self.is_on = False
        self.synchronize = torch.cuda.synchronize

    def install(self) -> None:
        """For the rest of this process. torch warns of every wait but an explicit one for the whole device."""
        watch_calls(deepspeed.DeepSpeedEngine, self._before_call, lambda *_: None)
        vars(torch.cuda)["synchronize"] = self._on_synchronize

    def after_update(self) -> None:
        """Stop watching until the next step."""
        self.updates += 1
        self.is_on = False
        torch.cuda.set_sync_debug_mode("default")

    def _before_call(self) -> None:
        if self.updates:  # the first step may warm up
            self.calls += 1
            self.is_on = True
            warnings.showwarning = self._on_warning
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")

    def _on_warning(self, message: Warning | str, *_: object, **__: object) -> None:
        if "called a synchronizing" in str(message):
            self._note()

    def _on_synchronize(self, device: torch.device | None = None) -> None:
        self._note()
        self.synchronize(device)

    def _note(self) -> None:
        frames = [frame for frame in traceback.extract_stack()[:-2] if not frame.filename.endswith("warnings.py")]
        in_update = any(frame.name == "step" and "deepspeed" in frame.filename for frame in frames)
        if self.is_on and not in_update:
            ours = [frame for frame in frames if Path(frame.filename).is_relative_to(ROOT)]
            names = (f"{Path(frame.filename).name}:{frame.lineno}" for frame in (frames[-1], ours[-1]))
            self.places[" from ".join(names)] += 1


def host_syncs(work: Work) -> list[Row]:
    """Within a step the host must never wait for the GPU, and attention must take the variable-length kernel."""
    if not CUDA:
        return [Row("host syncs", work.name, None, "needs a GPU")]
    took_kernel = False

    def attend(*args: Any, layout: attention.Layout | None = None, **options: Any) -> tuple[Tensor, None]:
        nonlocal took_kernel
        result = attention.packed_attention(*args, layout=layout, **options)
        took_kernel = watch.is_on and layout is not None and layout.varlen
        return result

    transformers.AttentionInterface.register(attention.NAME, attend)
    watch = _SyncWatch()
    watch.install()
    Run(work, work.rows(32), "--batch-size", 8, "--micro-tokens", 2 * SMALL_CALL).train(watch.after_update)
    assert watch.calls, "no step was watched"
    found = ", ".join(f"{count} at {place}" for place, count in watch.places.items())
    return [
        Row("host syncs", work.name, not watch.places, found or f"none in {watch.calls} calls", dict(watch.places)),
        Row("attention", work.name, took_kernel, "variable-length flash" if took_kernel else "fell back"),
    ]

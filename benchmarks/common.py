"""What the benchmarks share: running a contender, measuring memory, and reporting."""

import ctypes
import functools
import importlib.metadata
import json
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from benchmarks.ranks import Job
from engine import distributed, files, log
from engine.config import DTYPES, flags
from engine.log import tracking

import cpuinfo
import torch

MINILM = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CUDA = torch.cuda.is_available()
HAS_BF16 = CUDA or torch.cpu._is_avx512_bf16_supported()  # other CPUs emulate it, at a third of fp32's speed
PRECISION = "bf16" if CUDA else "fp32"  # of a contender that runs at only one
PRECISIONS: tuple[str, ...] = ("fp32", "bf16") if HAS_BF16 else ("fp32",)
if "BENCHMARK_PRECISION" in os.environ:
    PRECISION = os.environ["BENCHMARK_PRECISION"]
    PRECISIONS = (PRECISION,)
DTYPE = DTYPES[PRECISION]
RESULTS = Path(__file__).parent / "results"
_LONGEST_S = 4 * 3600  # of one contender

T = TypeVar("T")


def run(function: Callable[..., T], *args: object, ranks: int = 1, join: bool = True) -> T:
    """Rank 0's result of a contender that has the machine to itself. Its output is shown only if it fails."""
    with tempfile.NamedTemporaryFile("r") as output:
        codes, results = Job(function, *args, ranks=ranks, log=output.name, join=join).finish(_LONGEST_S)
        if any(codes):
            sys.exit(f"{function.__name__} failed:\n{output.read()[-4000:]}")
    return results[0]


def call(recipe: ModuleType, argv: Iterable[object]) -> Any:
    """Collective. What a recipe's `main` returns for these flags, which are read on rank 0 as in a real launch."""
    return recipe.main(flags.on_every_rank(recipe.Config, [str(word) for word in argv]))


def train(recipe: str, *argv: object) -> Path:
    """Collective. Run one of our recipes by its name, and return its folder."""
    return call(importlib.import_module(f"recipes.{recipe}"), argv)


def history(recipe: str, *argv: object) -> list[dict[str, Any]]:
    """The metrics of a run whose folder is not kept."""
    with tempfile.TemporaryDirectory() as out:
        return tracking.read_metrics(train(recipe, *argv, "--out", out))


def watch_calls(kind: Any, before: Callable[[], None], after: Callable[[Any, Any], None]) -> None:
    """For the rest of this process, at each call of a module of this class. `after` gets the module and its output.

    A hook on every module would switch the fast paths off.
    """
    forward = kind.forward

    @functools.wraps(forward)
    def watched(module: Any, *args: Any, **kwargs: Any) -> Any:
        before()
        output = forward(module, *args, **kwargs)
        after(module, output)
        return output

    kind.forward = watched


def _status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def reset_peak() -> int:
    """Start a new peak, and return the bytes in use now."""
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # what is free but still held would count as in use
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak of resident memory
    return _status_bytes("VmRSS")


def peak() -> int:
    """Bytes of GPU memory; without a GPU, the process's resident bytes."""
    return torch.cuda.max_memory_allocated() if CUDA else _status_bytes("VmHWM")


def write_rows(path: Path, rows: Iterable[object]) -> Path:
    """Write JSON lines, and return `path`."""
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def report(name: str, rows: list[dict[str, Any]]) -> None:
    """Print the rows, and write them with the hardware and versions to benchmarks/results/NAME.json."""
    print(f"\n{name}\n{log.records(rows)}", flush=True)
    packages = ("torch", "deepspeed", "peft", "transformers")
    result = {
        "command": sys.argv,
        "hardware": torch.cuda.get_device_name() if CUDA else cpuinfo.get_cpu_info()["brand_raw"],
        "cores": distributed.usable_cores(),
        "python": platform.python_version(),
        **{package: importlib.metadata.version(package) for package in packages},
        "rows": rows,
    }
    files.write_text(RESULTS / f"{name}.json", files.to_json(result))

"""What the benchmarks share: running a contender, measuring memory, and reporting."""

import ctypes
import importlib.metadata
import json
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.ranks import Job
from engine import distributed, files, log
from engine.config import flags
from engine.log import tracking

import cpuinfo
import torch

MINILM, SMOLLM = "cross-encoder/ms-marco-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CUDA = torch.cuda.is_available()
PRECISION, DTYPE = ("bf16", torch.bfloat16) if CUDA else ("fp32", torch.float32)


def run(function: Callable[..., Any], *args: Any, ranks: int = 1, join: bool = True) -> Any:
    """Rank 0's result of a contender that has the machine to itself. Its output is shown only if it fails."""
    with tempfile.NamedTemporaryFile("r") as output:
        codes, results = Job(function, *args, ranks=ranks, log=output.name, join=join).finish(4 * 3600)
        if any(codes):
            sys.exit(f"{function.__name__} failed:\n{output.read()[-4000:]}")
    return results[0]


def train(recipe: str, *argv: Any) -> Path:
    module = importlib.import_module(f"recipes.{recipe}")
    return module.main(flags.parse(module.Config, [str(word) for word in argv]))


def history(recipe: str, *argv: Any) -> list[dict[str, Any]]:
    """The metrics of a run whose folder is not kept."""
    with tempfile.TemporaryDirectory() as out:
        return tracking.read_metrics(train(recipe, *argv, "--out", out))


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def reset_peak() -> int:
    """Start a new peak, and return the bytes in use now."""
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def peak() -> int:
    """Bytes of GPU memory; without a GPU, the process's resident bytes."""
    return torch.cuda.max_memory_allocated() if CUDA else _status("VmHWM")


def write_rows(path: Path, rows: Iterable[Any]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def report(name: str, rows: list[dict[str, Any]]) -> None:
    """Print the rows, and write them with the hardware and versions to benchmarks/results/NAME.json."""
    print(f"\n{name}\n{log.records(rows)}", flush=True)
    hardware = torch.cuda.get_device_name() if CUDA else cpuinfo.get_cpu_info()["brand_raw"]
    versions = {
        package: importlib.metadata.version(package) for package in ("torch", "deepspeed", "peft", "transformers")
    }
    machine = {"hardware": hardware, "cores": distributed.usable_cores(), "python": platform.python_version()}
    (folder := Path(__file__).parent / "results").mkdir(exist_ok=True)
    (folder / f"{name}.json").write_text(files.to_json({"command": sys.argv, **machine, **versions, "rows": rows}))

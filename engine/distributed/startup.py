"""Start-up, threads, and the few ways in which ranks agree."""

import ctypes
import functools
import gc
import logging
import os
import random
import socket
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from engine import zero
from engine.errors import UserError

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
import transformers

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This process's place among the ranks. Every method is collective."""

    rank: int
    size: int
    local_rank: int
    device: torch.device
    store: Any
    control: Any  # a host-side group with no practical timeout: waiting on it never stalls a GPU or ends a job

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def _attempt(self, work: Callable[[], T], mine: bool) -> T | None:
        """Run `work` where `mine` holds while the others wait. A UserError anywhere is raised everywhere."""
        result, problem = None, None
        try:
            result = work() if mine else None
        except UserError as error:
            problem = str(error)
        for message in filter(None, self.gather(problem)):
            raise UserError(message)
        return result

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 and give its result to all."""
        return self.gather(self._attempt(work, self.rank == 0))[0]  # type: ignore[return-value]

    def host_first(self, work: Callable[[], T]) -> T:
        """Run `work` on one rank of each host, then on the rest, which find the caches filled."""
        first = self._attempt(work, self.local_rank == 0)
        rest = self._attempt(work, self.local_rank != 0)
        return rest if self.local_rank else first  # type: ignore[return-value]


def alone(device: str | torch.device) -> World:
    """A world of one process, with no process group: for scoring from Python."""
    return World(0, 1, 0, torch.device(device), None, None)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota, where there is one
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def seed_everything(*key: int) -> None:
    """Make the global generators a pure function of `key`."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def quiet() -> None:
    """Keep the libraries' chatter off the screen, unless `ZEROLOOP_VERBOSE` is set."""
    if not os.environ.get("ZEROLOOP_VERBOSE"):
        for name in ("DeepSpeed", "huggingface_hub"):
            logging.getLogger(name).setLevel(logging.ERROR)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        warnings.filterwarnings("ignore", module="deepspeed|peft|transformers|torch")


@functools.cache
def _join() -> World:
    if "RANK" not in os.environ:  # plain `python`
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    quiet()
    gc.freeze()  # DeepSpeed collects garbage often, and need not walk the libraries' objects each time
    zero.skip_compiled_ops()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # tokenising has its own thread, beside the model's
    local_rank = int(os.environ["LOCAL_RANK"])
    device = torch.device(deepspeed.get_accelerator().device_name(local_rank))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        with suppress(OSError, AttributeError):  # glibc: reuse freed activations rather than fault in new pages
            for option in (-1, -3):  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
                ctypes.CDLL("libc.so.6").mallopt(option, 1 << 30)
    try:
        store, rank, size = next(dist.rendezvous("env://"))
    except dist.DistNetworkError as error:
        if "EADDRINUSE" not in str(error):
            raise
        raise UserError(f"port {os.environ['MASTER_PORT']} is busy: give the launcher another --master_port") from None
    store = dist.PrefixStore(
        f"zeroloop-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store
    )  # torchrun reuses its own
    if not dist.is_initialized():
        backend = deepspeed.get_accelerator().communication_backend_name()
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    deepspeed.init_distributed(verbose=False)
    return World(rank, size, local_rank, device, store, dist.new_group(backend="gloo", timeout=timedelta(days=30)))


def start(cfg: Any = None) -> World:
    """Join the job, under `deepspeed`, `torchrun` or plain `python`, and take this rank's share of the cores."""
    env = os.environ
    neighbours = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1)
    chosen = "TORCHELASTIC_RUN_ID" not in env and env.get("OMP_NUM_THREADS")  # torchrun sets it to 1 unasked
    if cfg is not None:
        torch.set_num_threads(cfg.threads or int(chosen or max(1, usable_cores() // neighbours)))
        if getattr(cfg, "deterministic", False):
            env.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
    return _join()

"""Joining a job under any launcher. Unlike the rest of the engine this sets process-wide things, as a script does."""

import ctypes
import functools
import gc
import logging
import os
import random
import socket
import warnings
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Protocol

from engine import zero
from engine.distributed.host import usable_cores
from engine.distributed.world import World, current
from engine.errors import UserError
from engine.launching import free_port

import deepspeed
import numpy as np
import psutil
import torch
import torch.distributed as dist

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class Threads(Protocol):
    """Settings with a thread count, such as `config.Device`."""

    @property
    def threads(self) -> int | None:
        """CPU threads a rank; None for an equal share of the cores."""


def seed_everything(*key: int) -> None:
    """Make the global generators a pure function of `key`."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    seed_torch(seed)


def seed_torch(seed: int) -> None:
    """Seed the CPU and this rank's GPU. `torch.manual_seed` takes milliseconds, as it seeds every backend."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed(seed)


def quiet() -> None:
    """Silence the libraries' logs and warnings, unless `ZEROLOOP_VERBOSE` is set."""
    import transformers  # the stand-alone parts need none of it

    if os.environ.get("ZEROLOOP_VERBOSE"):
        return
    for name in ("DeepSpeed", "huggingface_hub", "bitsandbytes.backends.cpu.ops"):
        logging.getLogger(name).setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Appended, so that the filters of `python -W` and of pytest win.
    warnings.filterwarnings("ignore", module="deepspeed|peft|transformers|torch", append=True)


def _keep_freed_memory() -> None:
    """Have glibc reuse freed activations, rather than return them and fault in new pages."""
    with suppress(OSError, AttributeError):  # another C library
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)


def _limit_kernel_cache() -> None:
    """oneDNN makes a bf16 kernel for each row count. Packed rows seldom repeat one, and old ones fragment the heap."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # its own cache, and torch's
        os.environ.setdefault(name, "256")


def _tokenise_in_parallel() -> None:
    """On this rank's share of the cores. A forked process lacks the pool's threads, and would wait for them."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    os.environ.setdefault("RAYON_NUM_THREADS", str(max(1, usable_cores() // _ranks_on_this_host())))
    os.register_at_fork(after_in_child=lambda: os.environ.update(TOKENIZERS_PARALLELISM="false"))


def _set_collective_timeout(minutes: float | None) -> None:
    """Raise NCCL's and gloo's timeouts above `--stall-minutes`, whose watchdog names the stuck rank."""
    timeout = timedelta(minutes=minutes + 10) if minutes else timedelta(days=30)
    c10d = dist.distributed_c10d
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout  # for the groups that DeepSpeed makes
    if dist.get_backend() != "fake":
        c10d._set_pg_timeout(timeout)


def _rendezvous() -> tuple[dist.Store, int, int]:
    """The job's store, this rank, and the world size."""
    try:
        store, rank, size = next(dist.rendezvous("env://"))
    except dist.DistNetworkError as error:
        if "EADDRINUSE" not in str(error):
            raise
        raise UserError(f"port {os.environ['MASTER_PORT']} is busy: give the launcher another --master_port") from None
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun keeps its store across restarts
    return dist.PrefixStore(f"zeroloop-{attempt}", store), rank, size


def _own_address_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # for a datagram socket this only looks the route up
        return probe.getsockname()[0]


def _choose_gloo_interface(store: dist.Store, rank: int) -> None:
    """Collective. Set `GLOO_SOCKET_IFNAME` to the interface that reaches the master, unless the user has set it.

    By default gloo resolves the host's own name, which on Debian and Ubuntu is 127.0.1.1. On the master's host that
    name may be a loopback address too, so there the route to the last rank decides.
    """
    own = _own_address_towards(os.environ["MASTER_ADDR"])
    if rank == int(os.environ["WORLD_SIZE"]) - 1:
        store.set("last rank's address", own)
    if own.startswith("127.") or own == "::1":
        own = _own_address_towards(store.get("last rank's address").decode())
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


@functools.cache
def _join() -> World:
    if "RANK" not in os.environ:  # plain `python`
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    os.environ.setdefault("LOCAL_RANK", "0")  # a launch by hand, with one rank a host
    quiet()
    gc.freeze()  # DeepSpeed collects garbage often, and need not walk the libraries' objects each time
    zero.skip_compiled_ops()
    _tokenise_in_parallel()
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # on CUDA, transformers would download code and run it
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and few batches have the same
    accelerator = deepspeed.get_accelerator()
    device = torch.device(accelerator.device_name(int(os.environ["LOCAL_RANK"])))
    if device.type == "cuda":
        if device.index >= torch.cuda.device_count():
            raise UserError(f"this host has more ranks than its {torch.cuda.device_count()} GPUs: start one a GPU")
        torch.cuda.set_device(device)
    else:
        _keep_freed_memory()
        _limit_kernel_cache()
    store, rank, size = _rendezvous()
    if size > _ranks_on_this_host():
        _choose_gloo_interface(store, rank)
    if not dist.is_initialized():
        dist.init_process_group(accelerator.communication_backend_name(), store=store, rank=rank, world_size=size)
    deepspeed.init_distributed(verbose=False)
    return replace(current(), device=device, store=store)


def _ranks_on_this_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def _default_threads() -> int:
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ  # which sets OMP_NUM_THREADS to 1 unasked
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]  # it may list a count for each level of nesting
    if outermost.isdigit() and int(outermost) and not under_torchrun:
        return int(outermost)
    return max(1, usable_cores() // _ranks_on_this_host())


def start(cfg: Threads | None = None) -> World:
    """Join the job, under `deepspeed`, `torchrun` or plain `python`, and take this rank's share of the cores."""
    if cfg is not None:
        torch.set_num_threads(cfg.threads or _default_threads())
    if getattr(cfg, "deterministic", False):
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    world = _join()
    if cfg is not None and hasattr(cfg, "stall_minutes"):
        _set_collective_timeout(cfg.stall_minutes)
    return world

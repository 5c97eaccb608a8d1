"""Run a function on several ranks in fresh processes. They fork from a server that has done the slow imports."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

from engine import distributed
from engine.distributed import stopping

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["recipes.lora_rerank", *(f"transformers.models.{m}.modeling_{m}" for m in ("auto", "bert", "llama"))]
)


def _rank(function: Callable[..., Any], args: Any, env: dict[str, str], log: str | None, pipe: Any, join: bool) -> None:
    os.environ.update(env)
    if log:
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    if join:
        with stopping.guard():
            result = function(*args)
    else:
        result = function(*args)
    pipe.send(result)
    sys.stdout.flush()


class Job:
    """Ranks that are running. Without `join`, one plain process that belongs to no job."""

    def __init__(
        self, function: Callable[..., Any], *args: Any, ranks: int = 1, log: Any = None, join: bool = True
    ) -> None:
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": distributed.free_port(),
            "WORLD_SIZE": ranks,
            "LOCAL_SIZE": ranks,
        }
        self.processes, self.pipes = [], []
        for rank in range(ranks):
            own = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            ours, theirs = CONTEXT.Pipe(duplex=False)
            env = dict(os.environ) | (own if join else {})
            self.processes.append(
                CONTEXT.Process(target=_rank, args=(function, args, env, log and str(log), theirs, join))
            )
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def finish(self, seconds: float) -> tuple[list[Any], list[Any]]:
        """Each rank's exit code and result. A job that outlasts `seconds` is killed, and that is an error."""
        deadline, results = time.monotonic() + seconds, []
        try:
            for pipe, process in zip(self.pipes, self.processes, strict=True):
                if not wait([pipe, process.sentinel], max(0, deadline - time.monotonic())):
                    raise TimeoutError(f"the ranks were still running after {seconds} s")
                try:
                    results.append(pipe.recv() if pipe.poll() else None)
                except EOFError:
                    results.append(None)
            for process in self.processes:
                process.join(max(5, deadline - time.monotonic()))
            return [process.exitcode for process in self.processes], results
        finally:
            for process in self.processes:
                process.kill()

"""How many finished two-rank jobs exit with 0. A scheduler takes any other code for a failure.

Each job resumes prompt tuning at ZeRO-3, and its ranks end as Python programs do, with the interpreter's clean-up.
They are forked from this process once it has done the imports, which would otherwise take most of the time.
"""

import os
import runpy
import shutil
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
os.environ["OMP_NUM_THREADS"] = "1"  # a pool of threads would not survive the fork
os.environ["TOKENIZERS_PARALLELISM"] = "false"

from benchmarks import common
from engine import distributed
from engine.launching import rank_variables
from recipes import prompt_tune

import tiny
import tyro


@dataclass(frozen=True)
class Config:
    """The campaign's size."""

    launches: int = 200


def launch(argv: list[object], log: Path) -> tuple[int, ...]:
    """The ranks' exit codes. In a rank it does not return."""
    children = []
    for variables in rank_variables(2):
        child = os.fork()
        if child == 0:
            os.environ.update(variables)
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
            sys.argv = [prompt_tune.__file__, *map(str, argv)]
            runpy.run_path(prompt_tune.__file__, run_name="__main__")
            sys.exit(0)
        children.append(child)
    return tuple(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children)


def main(cfg: Config) -> None:
    """Report, and exit with 1 unless every job ended with 0."""
    distributed.quiet()
    scratch = Path(tempfile.mkdtemp())  # no context manager, which each rank would leave too
    tiny.save("bert", scratch / "model")
    rows = tiny.write(scratch / "rows", tiny.labelled(8))
    argv: list[object] = ["--model", scratch / "model", "--train", rows, "--zero", 3, "--n-tokens", 3, "--max-steps", 2]
    launch([*argv, "--max-minutes", 1e-6, "--out", scratch / "stopped"], scratch / "log")
    endings: Counter[tuple[int, ...]] = Counter()
    for _ in range(cfg.launches):
        shutil.copytree(scratch / "stopped", scratch / "run")
        endings[launch([*argv, "--out", scratch / "run"], scratch / "log")] += 1
        shutil.rmtree(scratch / "run")
    common.report("endings", [{"exit codes": str(codes), "launches": count} for codes, count in endings.items()])
    if set(endings) != {(0, 0)}:
        sys.exit(f"the output is in {scratch / 'log'}")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))

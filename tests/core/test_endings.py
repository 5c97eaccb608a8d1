"""A clean job prints no warning, and leaves no thread that could abort its exit."""

import logging
import os
import re
import sys
import warnings
from pathlib import Path

from engine import distributed
from engine.launching import rank_variables

import pytest
import rig
import tiny


def _gloo_threads():
    names = (path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm"))
    return [name for name in names if name == "pt_gloo_runloop"]


def _train_under_guard(variables, options):
    os.environ.update(variables)
    with distributed.guard() as world:
        for stage in (1, 3):
            rig.call(**options | {"zero": stage, "out": options["out"] / str(stage)})
        during = len(_gloo_threads())
    return during > 0, _gloo_threads(), world.size


def test_gloos_threads_are_joined_when_the_guard_ends(model, rows, tmp_path):
    options = {"model": model("bert"), "train": rows[0], "max_steps": 1, "out": tmp_path}
    jobs = [rig.Job(_train_under_guard, own, options, join=False) for own in rank_variables(2)]
    assert [job.finish(120) for job in jobs] == [([0], [(True, [], 2)])] * 2


def test_a_clean_run_in_a_new_process_prints_no_warning(model, rows, tmp_path):
    """Not on a forked rank: the libraries warn as they are imported."""
    options = {"model": model("bert-bare"), "train": rows[0], "out": tmp_path / "run"}
    flags = rig.words(options | {"zero": 3, "grad_checkpoint": True})  # both make deprecated calls
    with rig.process(sys.executable, "recipes/lora_rerank.py", *flags, log=tmp_path / "log") as job:
        assert job.wait(200) == 0
    output = (tmp_path / "log").read_text().replace(str(tmp_path), "")
    assert output.startswith("train: ")
    assert not re.findall("(?im)^.*(?:warn|fail|error|deprecat).*$", output)


# The ranks are forked once the imports are done, and end as Python programs do, with the interpreter's clean-up.
RESUMED_JOBS = """
import os, runpy, shutil, sys
from engine.launching import rank_variables
from recipes import prompt_tune

launches, *flags = sys.argv[1:]
for _ in range(int(launches)):
    shutil.copytree("stopped", "run")
    children = []
    for variables in rank_variables(2):
        children.append(os.fork())
        if not children[-1]:
            os.environ.update(variables)
            sys.argv = [prompt_tune.__file__, *flags, "--out", "run"]
            runpy.run_path(prompt_tune.__file__, run_name="__main__")
            sys.exit(0)
    print("exit codes", [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children], flush=True)
    shutil.rmtree("run")
"""


@pytest.mark.slow
def test_finished_jobs_exit_with_0(model, tmp_path):
    """A scheduler takes any other code for a failure. `ZEROLOOP_LAUNCHES=200` makes a campaign of it."""
    launches = int(os.environ.get("ZEROLOOP_LAUNCHES", 2))
    data = tiny.write(tmp_path / "rows", tiny.labelled(8))
    options = {"model": model("bert"), "train": data, "zero": 3, "n_tokens": 3, "max_steps": 2}
    rig.launch(2, options | {"recipe": "prompt_tune", "stop_at": 1, "out": tmp_path / "stopped"})
    command = (sys.executable, "-c", RESUMED_JOBS, launches, *rig.words(options))
    with rig.process(*command, log=tmp_path / "log", cwd=tmp_path, TOKENIZERS_PARALLELISM="false") as job:
        assert job.wait(200 + 30 * launches) == 0
    output = (tmp_path / "log").read_text()
    assert output.count("resuming at step 1") == output.count("exit codes [0, 0]") == launches, output[-3000:]


def _deprecated():
    distributed.quiet()
    warnings.warn_explicit("it goes in v6", FutureWarning, "modeling.py", 1, module="transformers.modeling")


def test_quiet_hides_no_deprecation_from_the_tests():
    with pytest.warns(FutureWarning, match="it goes in v6"):
        rig.on_ranks(1, _deprecated)


def test_bitsandbytes_is_quiet_about_the_kernel_that_it_looks_for_on_some_cpus():
    ops = pytest.importorskip("bitsandbytes.backends.cpu.ops")
    distributed.quiet()
    assert not ops.logger.isEnabledFor(logging.WARNING)

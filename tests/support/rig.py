"""Real DeepSpeed ranks for the tests: many scenarios in one launch, and a module's launches on the same ranks."""

import contextlib
import functools
import gc
import importlib.util
import io
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from benchmarks import common
from benchmarks.ranks import CONTEXT, Job
from engine import checkpoint, distributed, files, log, state
from engine.checkpoint import probe, store
from engine.errors import Stopped, UserError
from engine.log import Metrics, tracking

import deepspeed
import gpu
import psutil
import pytest
import torch
from safetensors.torch import load_file

ROOT, BIN = Path(__file__).parents[2], Path(sys.executable).parent
GC_THRESHOLD = 50_000  # with Python's 700, much of a tiny run goes on collecting
_OF_A_JOB = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT")
_warm = {}  # idle ranks, by their number


def words(options):
    """Flags from keyword arguments."""
    argv = []
    for name, value in options.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            argv.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            argv += [f"--{name}", *map(str, value if isinstance(value, list | tuple) else [value])]
    return argv


def recipe(name):
    """One of ours by its name, or any other by its path."""
    if not isinstance(name, Path):
        return importlib.import_module(f"recipes.{name}")
    spec = importlib.util.spec_from_file_location(f"copied_{name.stem}", name)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def released_recipe(commit, name):
    """A recipe's text as a release had it."""
    shown = subprocess.run(["git", "show", f"{commit}:recipes/{name}"], cwd=ROOT, capture_output=True, text=True)
    if shown.returncode:
        pytest.skip("this checkout has no history")
    return shown.stdout


def call(**options):
    return common.call(recipe(options.pop("recipe", "lora_rerank")), words(options))


@contextlib.contextmanager
def after_step(number, action):
    """Call `action(checkpoints)` when a step has been logged."""
    resumed, resume, write_row = [], checkpoint.Checkpoints.resume, Metrics.log

    def noting(checkpoints, engine):
        resumed.append(checkpoints)
        return resume(checkpoints, engine)

    def then(metrics, step, *args, **values):
        row = write_row(metrics, step, *args, **values)
        if step == number:
            action(resumed[-1])
        return row

    with patch.object(checkpoint.Checkpoints, "resume", noting), patch.object(Metrics, "log", then):
        yield


def no_probe():
    """For a test that counts the model's calls: without the one whose outputs are stored for the export."""
    return patch.object(probe, "take", lambda _: {})


def scenario(stop_at=None, patches=contextlib.nullcontext, **options):
    """Run a recipe on this rank, and tell what happened. With `stop_at`, the last rank gets a signal at that step."""
    outcome, engines, initialize = (
        SimpleNamespace(error=None, result=None, out=options.get("out")),
        [],
        deepspeed.initialize,
    )

    def signal_last_rank(checkpoints):
        if checkpoints.world.rank == checkpoints.world.size - 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    def watched(**arguments):
        engines.append(made := initialize(**arguments))
        if made[0].zero_optimization_stage() == 3:  # a tiny model must not be left whole
            assert all(p.numel() == 0 and not p.ds_persist for p in made[0].module.parameters())
        return made

    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        patch.object(deepspeed, "initialize", watched),
        after_step(stop_at, signal_last_rank),
        gpu.backward_on_another_thread(),
        patches() as outcome.seen,
    ):
        try:
            outcome.result = call(**options)
        except (UserError, Stopped) as error:
            outcome.error = str(error)
    for engine, *_ in engines:
        model = state.shipped_model(engine.module)
        live = state.gather_adapter(model) if hasattr(model, "peft_config") else state.gather(state.model_shards(model))
        outcome.live = {name: tensor.float().numpy() for name, tensor in live.items()}
        engine.destroy()
    outcome.output = output.getvalue()
    return outcome


def forget_the_last_launch():
    """Reset what the engine does once a process, so that each launch behaves as a new job does."""
    log.say_once.cache_clear()
    log.warn_once.cache_clear()
    store._DIGESTS.clear()
    files._swept.clear()
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)


def _serve(pipes):
    """A rank's loop: call each function that arrives, and send back its result and the deprecations that it met."""
    world = distributed.current()
    pipe = pipes[world.rank]
    for other in set(pipes) - {pipe}:  # so that a rank's pipe closes when that rank ends
        other.close()
    gc.set_threshold(GC_THRESHOLD)
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:  # pytest was killed
            os._exit(0)
        forget_the_last_launch()
        with warnings.catch_warnings(record=True) as caught:
            for category in (DeprecationWarning, FutureWarning):
                warnings.simplefilter("default", category)
            result = function(*args)
        world.gather(None)
        pipe.send((result, [(str(one.message), one.category, one.filename, one.lineno) for one in caught]))


class _Ranks:
    """A job that waits for work. It is killed at its end, which spares it the clean-up that test_endings.py covers."""

    def __init__(self, size):
        self.surroundings = _surroundings()
        descriptor, self.log = tempfile.mkstemp()
        os.close(descriptor)
        self.pipes, theirs = zip(*(CONTEXT.Pipe() for _ in range(size)), strict=True)
        self.job = Job(_serve, theirs, ranks=size, log=self.log)
        for pipe in theirs:
            pipe.close()

    def call(self, function, args, seconds):
        """Every rank's result."""
        for pipe in self.pipes:
            pipe.send((function, args))
        deadline = time.monotonic() + seconds
        results = []
        for pipe in self.pipes:
            ready = pipe.poll(max(0, deadline - time.monotonic()))
            assert ready, f"a hang\n{Path(self.log).read_text()[-5000:]}"
            try:
                result, caught = pipe.recv()
            except (EOFError, ConnectionError):
                raise AssertionError(f"a rank has ended\n{Path(self.log).read_text()[-5000:]}") from None
            results.append(result)
            for warning in caught:
                warnings.warn_explicit(*warning)
        return results

    def close(self):
        for rank in self.job.processes:
            rank.kill()
        for rank in self.job.processes:
            rank.join()
        os.unlink(self.log)


def _surroundings():
    return os.getcwd(), {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


def on_ranks(ranks, function, *args, seconds=240):
    """Every rank's result. The ranks are new, so `function` may change what it likes."""
    with contextlib.closing(_Ranks(ranks)) as job:
        return job.call(function, args, seconds)


def _all(many):
    outcomes = []
    for options in many:
        print("scenario", options, file=sys.stderr, flush=True)
        outcomes.append(scenario(**options))
    return outcomes


def launch(ranks, *many, ok=True):
    """Rank 0's outcome of each scenario. The ranks stay for the module's next launch, if nothing has changed."""
    job = _warm.pop(ranks, None)
    if job and job.surroundings != _surroundings():
        job.close()
        job = None
    job = job or _Ranks(ranks)
    try:
        outcomes = job.call(_all, (many,), 240)[0]
    except BaseException:
        job.close()
        raise
    _warm[ranks] = job
    for options, outcome in zip(many, outcomes, strict=True):
        assert not (ok and outcome.error and not options.get("stop_at")), (outcome.error, options)
    return outcomes


def _killed(number, options):
    def kill(checkpoints):
        checkpoints.wait()
        os.kill(os.getpid(), signal.SIGKILL)

    with after_step(number, kill):
        call(**options)


def kill_after_step(number, options, log):
    """Run a recipe on two new ranks, and kill them once that step is logged and earlier saves are written."""
    codes, _ = Job(_killed, number, options, ranks=2, log=log).finish(200)
    assert -signal.SIGKILL in codes, log.read_text()[-3000:]


def end_warm_ranks():
    while _warm:
        _warm.popitem()[1].close()


def _as_main(path, argv, cwd, env):
    os.chdir(cwd)
    for name in _OF_A_JOB:
        os.environ.pop(name, None)
    os.environ.update({name: str(value) for name, value in env.items()})
    sys.argv = [str(path), *map(str, argv)]
    runpy.run_path(str(path), run_name="__main__")


def script(path, *argv, log, cwd=ROOT, **env):
    """The exit code of `python PATH ARGV`. Unlike with `process`, the libraries are imported already."""
    (code,), _ = Job(_as_main, path, argv, cwd, env, log=log, join=False).finish(240)
    return code


def tensors(folder, pattern="*"):
    return {
        name: t for path in sorted(Path(folder).glob(f"{pattern}.safetensors")) for name, t in load_file(path).items()
    }


def gradients(out):
    """With `GRADIENTS`, Adam's first moment after the one step is the gradient itself."""
    saved = tensors(out / "last", "optimizer*")
    return {name.removeprefix("exp_avg/model."): t for name, t in saved.items() if name.startswith("exp_avg/")}


GRADIENTS = {"max_steps": 1, "batch_size": 100, "betas": (0, 0.999), "clip": 0, "dropout": 0}


def assert_close(found, expected, tolerance=1e-5, note=""):
    """The same names, and values within `tolerance` of the largest."""
    assert found.keys() == expected.keys(), note
    size = max(float(t.abs().max()) for t in expected.values())
    assert size > 0
    for name in expected:
        error = float((torch.as_tensor(found[name]).detach().float() - expected[name].float()).abs().max())
        assert error <= tolerance * size, f"{name} is off by {error / size:.2g} of the largest value: {note}"


def history(out):
    """metrics.jsonl without what depends on the clock."""
    return [{key: value for key, value in row.items() if key != "tokens_per_s"} for row in tracking.read_metrics(out)]


def assert_same_run(out, unbroken):
    for alias in ("last", "best"):
        assert_close(tensors(out / alias), tensors(unbroken / alias), 0, out)
    assert history(out) == history(unbroken)


def alive(processes):
    """Those that have not ended."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


@contextlib.contextmanager
def process(*command, log, cwd=ROOT, **env):
    """A command as a user would run it. Whatever is left of it is ended with the block."""
    inherited = {k: v for k, v in os.environ.items() if k not in _OF_A_JOB}
    paths = {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    env = inherited | paths | {name: str(value) for name, value in env.items()}
    with open(log, "a") as output:
        options = {"stdout": output, "stderr": output, "cwd": cwd, "env": env, "start_new_session": True}
        # A shell's background job ignores SIGINT and hands that on, where a user's terminal does not.
        hearing = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        started = subprocess.Popen(list(map(str, command)), preexec_fn=hearing, **options)
    try:
        yield started
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(started.pid, signal.SIGKILL)
        started.wait()

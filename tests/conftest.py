import functools
import gc
import os
from pathlib import Path

if not os.environ.get("ZEROLOOP_TEST_GPU"):  # the tests launch more ranks than a host may have GPUs, and expect fp32
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # DeepSpeed's Muon would compile its kernels
os.environ["USE_HUB_KERNELS"] = "NO"  # on CUDA, the stock models would download code and run it
gc.disable()  # until the tests are collected: importing makes millions of objects and little garbage

from engine import distributed

import pytest
import rig
import tiny
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "default::FutureWarning")  # pytest itself shows DeprecationWarning


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(rig.GC_THRESHOLD)
    gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _own_ranks():
    """No module sees what another has left in the ranks, so the order of the modules does not matter."""
    yield
    rig.end_warm_ranks()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["ZEROLOOP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # threads that spin starve each other on a busy machine
    torch.set_num_threads(1)
    distributed.quiet()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model of some kind."""

    @functools.cache
    def made(kind, **options):
        tiny.save(kind, folder := tmp_path_factory.mktemp(kind), **options)
        return folder

    return made


@pytest.fixture(scope="session")
def adapter(model, tmp_path_factory):
    @functools.cache
    def made(kind):
        tiny.save_adapter(model(kind), folder := tmp_path_factory.mktemp("adapter"))
        return folder

    return made


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    """Nine reranking rows for training, and seven others."""
    folder = tmp_path_factory.mktemp("rows")
    return tiny.write(folder / "train.jsonl", tiny.groups(9)), tiny.write(folder / "dev.jsonl", tiny.groups(7, seed=1))


@pytest.fixture(scope="session")
def public():
    folder = Path(os.environ.get("ZEROLOOP_DATA", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent; ZEROLOOP_DATA names their folder")
    return folder

"""A Ray to search on: a cluster that is there, or a private one that talks to nothing but loopback."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from engine.distributed import usable_cores
from engine.errors import UserError, require

_QUIET = {"logging_level": "ERROR", "log_to_driver": False}
_TOKEN_HELP = (
    "this needs the cluster's token. `ray get-auth-token` on its head node prints it: put it into RAY_AUTH_TOKEN or "
    "~/.ray/auth_token here. For a cluster that has none, set RAY_AUTH_MODE=disabled"
)


@contextmanager
def private() -> Iterator[ModuleType]:
    """Ray, such that what starts within the block stays on this machine."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this binds Ray to loopback
    ray = require("ray", "tune")
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # the same, for a Ray that was imported earlier

    # With no dashboard the API server only gathers usage data, and it asks the clouds' metadata addresses where it is
    # even when reporting is off. Ray has no switch for it. If the method is renamed, nothing starts.
    node = ray._private.node.Node
    start_api_server = node.start_api_server
    node.start_api_server = lambda *args, **kwargs: None
    try:
        yield ray
    finally:
        node.start_api_server = start_api_server


def _start_private() -> None:
    with private() as ray:
        ray.init(
            "local",
            num_cpus=usable_cores(),
            resources={"TPU": 0},  # Ray would ask a metadata address about any that it found
            include_dashboard=False,
            object_store_memory=1 << 27,
            **_QUIET,
        )


def _join(address: str) -> None:
    ray = require("ray", "tune")
    try:
        ray.init(address, **_QUIET)
    except ray.exceptions.AuthenticationError:
        raise UserError(f"--address {address}: {_TOKEN_HELP}") from None
    except ConnectionError as error:
        raise UserError(f"--address {address}: {error}") from None


@contextmanager
def connected(address: str | None) -> Iterator[ModuleType]:
    """Yields ray.tune, on the cluster at `address` or else on a private one that ends with the block."""
    os.environ.setdefault("TUNE_GLOBAL_CHECKPOINT_S", "2")  # a killed search resumes from the last of these
    os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")  # the only way in which verbose=0 is silent
    if address:
        _join(address)
    else:
        _start_private()
    ray = require("ray", "tune")
    try:
        tune = require("ray.tune", "tune")
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # failed trials are reported at the end
        yield tune
    finally:
        ray.shutdown()


def resources(ranks: int, threads: int) -> dict[str, int]:
    """What a trial takes: a GPU for each rank, where the cluster has any."""
    ray = require("ray", "tune")
    has_gpus = ray.cluster_resources().get("GPU")
    wanted = {"CPU": ranks * threads, "GPU": ranks if has_gpus else 0}
    for node in ray.nodes():
        if all(node["Resources"].get(kind, 0) >= count for kind, count in wanted.items()):
            return wanted
    raise UserError(f"no node has the {wanted} that a trial takes: lower --ranks-per-trial or --threads")

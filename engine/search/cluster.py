"""A Ray to search on: a cluster that is there, or a private one that talks to nothing but loopback."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from engine.distributed import usable_cores
from engine.errors import UserError, require


@contextmanager
def private() -> Iterator[Any]:
    """Ray, such that what starts within the block stays on this machine. Ray must not be imported yet."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # the second binds loopback
    ray = require("ray", "tune")
    # With no dashboard the API server only gathers usage data, and it asks the clouds' metadata addresses
    # where it is even when reporting is off.
    with patch("ray._private.node.Node.start_api_server"):
        yield ray


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """Yields ray.tune."""
    os.environ.setdefault("TUNE_GLOBAL_CHECKPOINT_S", "2")  # a killed search resumes from the last of these
    os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")  # the only way in which verbose=0 is silent
    options = {"logging_level": "ERROR", "log_to_driver": False}
    if address:
        try:
            (ray := require("ray", "tune")).init(address, **options)
        except ConnectionError as error:
            raise UserError(f"--address {address}: {error}") from None
    else:
        with private() as ray:
            ray.init("local", num_cpus=usable_cores(), include_dashboard=False, object_store_memory=1 << 27, **options)
    try:
        tune = require("ray.tune", "tune")
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # failed trials are reported at the end
        yield tune
    finally:
        ray.shutdown()


def resources(ranks: int, threads: int) -> dict[str, int]:
    """What a trial takes: a GPU for each rank, where the cluster has any."""
    ray = require("ray", "tune")
    wanted = {"CPU": ranks * threads, "GPU": ranks if ray.cluster_resources().get("GPU") else 0}
    if not any(all(node["Resources"].get(kind, 0) >= count for kind, count in wanted.items()) for node in ray.nodes()):
        raise UserError(f"no node has the {wanted} that a trial takes: lower --ranks-per-trial or --threads")
    return wanted

"""What a launcher gives the ranks that it starts on one machine. It imports nothing heavy, as a launcher needs none."""

import socket


def free_port() -> int:
    """A port on loopback that nobody holds just now."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_variables(ranks: int) -> list[dict[str, str]]:
    """For each rank of a new job, the environment variables that `deepspeed` would set."""
    job = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(ranks),
        "LOCAL_SIZE": str(ranks),
    }
    return [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]

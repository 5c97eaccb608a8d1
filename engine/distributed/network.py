"""Which network interface gloo uses between hosts.

Left alone it takes the address of the host's own name, which on Debian and Ubuntu is 127.0.1.1.
"""

import os
import socket

import psutil
import torch.distributed as dist


def _own_address_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # for a datagram socket this only looks the route up
        return probe.getsockname()[0]


def point_gloo_at_the_master(store: dist.Store, rank: int) -> None:
    """Collective. Set `GLOO_SOCKET_IFNAME` to the interface that reaches the master, unless the user has set it.

    On the master's own host its name may be a loopback address, so there the route to the last rank decides.
    """
    own = _own_address_towards(os.environ["MASTER_ADDR"])
    if rank == int(os.environ["WORLD_SIZE"]) - 1:
        store.set("last rank's address", own)
    if own.startswith("127.") or own == "::1":
        own = _own_address_towards(store.get("last rank's address").decode())
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

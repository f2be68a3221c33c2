"""What a server holds while it has no calls. Linux only."""

import time

from tests.support.serving import wait_until

FLAT = 0.05
_LINGER_S = 120  # the socket of a client that never reads is kept for a minute
_TIDY_S = 2  # a server gives back memory a second after its last call


def _is_at_rest(server):
    """Every process is warm, and every place is free."""
    ups = [*server.metric("stage_up"), *server.metric("gateway_up")]
    return all(ups) and server.metric("sessions") == [0]


def footprint(server):
    """Memory is a process's own: neither the libraries' pages, nor those of the rings.

    Raises `AssertionError` if a session or its socket never goes.
    """
    wait_until(lambda: _is_at_rest(server) or time.sleep(0.3))
    processes, gateways = server.processes, server.gateway_processes
    stages = [process for process in processes if process not in gateways]
    wait_until(lambda: not any(c.raddr for g in gateways for c in g.net_connections()), _LINGER_S)
    time.sleep(_TIDY_S)
    shared = [
        region.size
        for process in processes
        for region in process.memory_maps()
        if region.path.startswith(("/memfd:", "/dev/shm/"))
    ]
    return {
        "gateway memory, MB": sum(map(_own_mb, gateways)),
        "gateway descriptors": sum(gateway.num_fds() for gateway in gateways),
        "stages' memory, MB": sum(map(_own_mb, stages)),
        "stages' descriptors": sum(stage.num_fds() for stage in stages),
        "shared memory mapped, MB": sum(shared) / 1e6,
    }


def grown(early, late):
    return [name for name in early if late[name] > early[name] * (1 + FLAT)]


def _own_mb(process):
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6

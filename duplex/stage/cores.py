"""The gateways and the stages' threads are sized by the cores that the server may really use."""

import contextlib
import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> float:
    """A container often sees all of the machine's cores, but has a quota of a few."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, _quota(root))


@cache
def _quota(root: Path) -> float:
    return min(_quotas(root), default=math.inf)


def _quotas(root: Path) -> Iterator[float]:
    """Yield the limits of our control group and of those above it, in either version."""
    groups = [Path("/")]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups += [Path(path), *Path(path).parents]
    for group in groups:
        for files in (["{}/cpu.max"], ["cpu{}/cpu.cfs_quota_us", "cpu{}/cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                paths = (root / f"sys/fs/cgroup/{name.format(group)}" for name in files)
                quota, period = (int(word) for path in paths for word in path.read_text().split())
                if quota > 0:
                    yield quota / period

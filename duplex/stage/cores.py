"""The gateways and the stages' threads are sized by the cores that the server may really use."""

import contextlib
import math
import os
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path

_QUOTA_FILES = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")


def usable_cores(root: Path = Path("/")) -> float:
    """A container often sees all of the machine's cores, but has a quota of a few."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, _quota(root))


def cgroup_folders(controller: str, root: Path) -> list[Path]:
    """Where either version may keep the limits of our control group, and of those above it."""
    groups = {Path("/")}
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups |= {Path(path), *Path(path).parents}
    return [root / f"sys/fs/cgroup/{mount}{each}" for mount in ("", controller) for each in groups]


@cache
def _quota(root: Path) -> float:
    return min(_quotas(root), default=math.inf)


def _quotas(root: Path) -> Iterator[float]:
    for folder, names in product(cgroup_folders("cpu", root), _QUOTA_FILES):
        with contextlib.suppress(OSError, ValueError):
            words = (word for name in names for word in (folder / name).read_text().split())
            quota, period = map(int, words)
            if quota > 0:
                yield quota / period

"""The machine is described without loading any library that a model needs."""

import contextlib
import os
import platform
import subprocess
from collections.abc import Iterator
from importlib.metadata import distributions
from itertools import product
from pathlib import Path
from typing import NamedTuple

import psutil

from duplex.stage.cores import cgroup_folders, usable_cores

HOST = "cpu"
_QUERY = "--query-gpu=index,uuid,name,driver_version,memory.total,memory.free"
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class Gpu(NamedTuple):
    """A `Gpu` is a card that a stage would see."""

    name: str
    driver: str
    total_bytes: int
    free_bytes: int


def gpus() -> dict[str, Gpu]:
    """The cards by their names in a config, such as "cuda:0". With no driver there are none."""
    command = ["nvidia-smi", _QUERY, "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return {}
    rows = [line.split(", ") for line in listing.stdout.splitlines()]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        wanted = filter(None, map(str.strip, visible.split(",")))
        rows = [row for each in wanted for row in rows if each == row[0] or row[1].startswith(each)]
    return {
        f"cuda:{index}": Gpu(name, driver, int(total) << 20, int(free) << 20)
        for index, (_, _, name, driver, total, free) in enumerate(rows)
        if total.isdigit() and free.isdigit()  # a card that shares the host's memory gives "[N/A]"
    }


def device_name(device: str) -> str:
    return "cuda:0" if device == "cuda" else device


def free_bytes() -> dict[str, int]:
    return {HOST: free_host_bytes()} | {name: gpu.free_bytes for name, gpu in gpus().items()}


def free_host_bytes(root: Path = Path("/")) -> int:
    """A container often sees all of the machine's memory, but is killed at a limit of its own."""
    return min([int(psutil.virtual_memory().available), *_rooms(root)])


def own_usage() -> tuple[int, float]:
    """The resident bytes and the CPU seconds of this process and of those that it has started."""
    resident, cpu_s = 0, 0.0
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            resident += process.memory_info().rss
            cpu_s += sum(process.cpu_times()[:2])
    return resident, cpu_s


def describe() -> dict[str, str]:
    memory = f"{gigabytes(free_host_bytes())} free of {gigabytes(psutil.virtual_memory().total)}"
    cards = {
        name: f"{gpu.name}, driver {gpu.driver}, {gigabytes(gpu.free_bytes)} free of "
        + gigabytes(gpu.total_bytes)
        for name, gpu in gpus().items()
    }
    return {
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "CPU": f"{_processor()}, {usable_cores():g} usable cores",
        "Load": f"{os.getloadavg()[0]:.1f} before the check",
        "Memory": memory,
    } | (cards or {"GPU": "none that nvidia-smi lists"})


def packages() -> list[str]:
    return sorted({f"{each.name}=={each.version}" for each in distributions()}, key=str.lower)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def sizes(by_device: dict[str, int]) -> str:
    return " and ".join(f"{gigabytes(size)} on {name}" for name, size in by_device.items() if size)


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _rooms(root: Path) -> Iterator[int]:
    """Yield what is left under the limits of our control group and of those above it."""
    for folder, (limit, used, cached) in product(cgroup_folders("memory", root), _CGROUP_FILES):
        with contextlib.suppress(OSError, ValueError, KeyError):
            room = int((folder / limit).read_text()) - int((folder / used).read_text())
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            yield room + int(counts[cached])  # files are dropped before anything is killed

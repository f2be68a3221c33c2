"""The callers that fit, in time and in memory, are worked out from the stages' measurements."""

import bisect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from duplex.check.findings import Measured, Status
from duplex.check.machine import HOST, device_name, gigabytes
from duplex.check.trials.samples import EXCHANGE_S
from duplex.config.kinds import find_kind
from duplex.config.schema import Config
from duplex.stage.contract import BatchStageConfig, StageConfig

_MAX_CALLERS = 10_000
_MIN_GPU_BYTES = 100_000_000  # a CUDA context takes more, so less is another program's doing


def shortage(stages: Iterable[StageConfig], free: Mapping[str, int]) -> str | None:
    """Say which device has too little memory for these stages, by their own estimates."""
    weights, needed = Counter[str](), Counter[str]()
    for stage in stages:
        if footprint := stage.footprint():
            weights[device := device_name(footprint.device)] += footprint.weights_bytes
            needed[device] += footprint.weights_bytes + _rows(stage) * footprint.caller_bytes
    for device, size in needed.items():
        if size > free.get(device, size):  # if the device is absent, loading says so
            remedy = ": lower batch_size" if weights[device] < free[device] else ""
            return (
                f"needs about {gigabytes(size)} on {device}, of which {gigabytes(weights[device])} "
                f"is for the model, and {gigabytes(free[device])} is free{remedy}"
            )
    return None


def in_time(stages: Sequence[Measured], config: Config, cores: float) -> tuple[Status, str]:
    """Stages take turns in a process and on a GPU, and all of them share the cores."""

    def busiest(callers: int) -> tuple[float, str]:
        shares = dict[str, float]()
        for stage in stages:
            share, used = _cost(stage, callers / stage.replicas)
            parts = {"the cores": used / cores}
            if not find_kind(stage.config.kind).remote:
                parts[f'the process "{stage.config.process or stage.name}"'] = share
                parts |= dict.fromkeys(_gpus(stage), share)
            for name, part in parts.items():
                shares[name] = shares.get(name, 0) + part
        return max((share, name) for name, share in shares.items())

    fitting = bisect.bisect(range(1, _MAX_CALLERS + 1), 1.0, key=lambda each: busiest(each)[0])
    share, limit = busiest(fitting + 1)
    if not fitting:
        return Status.FAILED, f"no caller fits: one needs {share:.0%} of the time of {limit}"
    detail = f"about {_callers(fitting)} would fill the time of {limit}"
    if not config.abilities.lead:
        detail += f", if each asks every {EXCHANGE_S} s; answers come late well before that"
    elif fitting > min(stage.timings[-1].rows * stage.replicas for stage in stages):
        detail += ", by extrapolation: raise batch_size and server.max_sessions to measure it"
    return Status.PASSED, detail


def in_memory(stages: Sequence[Measured], free: Mapping[str, int]) -> tuple[Status, str]:
    """A caller takes what each stage says, or else as much as the stage grew for each row."""
    limits = []
    for device, room in free.items():
        sizes = [_memory(stage, device) for stage in stages]
        fixed, each = sum(size for size, _ in sizes), sum(size for _, size in sizes)
        if fixed + each > room:
            return Status.FAILED, (
                f"no caller fits: the stages need {gigabytes(fixed + each)} on {device}, and "
                f"{gigabytes(room)} is free"
            )
        if each >= 1e6:
            limits.append((int((room - fixed) / each), device, fixed, each))
    if not limits:
        return Status.SKIPPED, "the stages fit, but none says or shows what a caller takes"
    fitting, device, fixed, each = min(limits)
    detail = (
        f"about {_callers(fitting)} would fill the {gigabytes(free[device])} that is free on "
        f"{device}, at {gigabytes(each)} each beside {gigabytes(fixed)}"
    )
    if unsaid := [stage.name for stage in stages if not stage.config.footprint()]:
        detail += f"; for {', '.join(unsaid)} that is as measured, at the start of a call"
    return Status.PASSED, detail


def _callers(count: int) -> str:
    return f"{round(count, 2 - len(str(count))):,} caller{'s' * (count > 1)}"


def _rows(stage: StageConfig) -> int:
    return stage.batch_size if isinstance(stage, BatchStageConfig) else 1


def _cost(stage: Measured, rows: float) -> tuple[float, float]:
    """The share of real time and the cores. Past the largest batch, batches take turns."""
    counts = [0, *(each.rows for each in stage.timings)]
    batches = max(1, rows / counts[-1])
    share = np.interp(rows, counts, [0, *(each.share for each in stage.timings)])
    cores = np.interp(rows, counts, [0, *(each.cores for each in stage.timings)])
    return float(share) * batches, float(cores) * batches


def _gpus(stage: Measured) -> list[str]:
    taken = stage.taken_bytes[-1]
    return [device for device in taken if device != HOST and taken[device] > _MIN_GPU_BYTES]


def _memory(stage: Measured, device: str) -> tuple[float, float]:
    """What the stage takes of a device with no caller, and for each."""
    first, last = (stage.taken_bytes[at].get(device, 0) for at in (0, -1))
    growth = max(0, last - first) / max(1, stage.timings[-1].rows - 1)
    footprint = stage.config.footprint()
    if footprint and device_name(footprint.device) == device and footprint.caller_bytes:
        # The rows may have been set aside as the stage loaded, or may be paid for as they fill.
        fixed = max(footprint.weights_bytes, last - _rows(stage.config) * footprint.caller_bytes)
        return fixed, footprint.caller_bytes / stage.replicas
    return first, growth / stage.replicas

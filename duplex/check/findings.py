"""A check's results are findings, and the measurements of each stage."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from duplex.stage.contract import StageConfig

PIPELINE = "pipeline"
"""The subject of a finding that concerns all the stages."""


class Status(StrEnum):
    """A `Status` says how one check ended."""

    PASSED = "ok"
    FAILED = "FAILED"
    SKIPPED = "skipped"


class Finding(NamedTuple):
    """A `Finding` is the result of one check. Its `detail` has the evidence, or the cause."""

    subject: str
    check: str
    status: Status
    detail: str
    log: str = ""


class Timing(NamedTuple):
    """A `Timing` is what it cost a stage to serve so many sample jobs at once."""

    rows: int
    mean_step_s: float
    longest_step_s: float
    share: float
    """The time that the jobs took, over the time of the calls that they stand for."""
    cores: float
    """Their CPU time, over the same."""
    batches: tuple[int, ...] = ()
    """The number of rows in each step, if the steps can be seen."""


@dataclass
class Measured:
    """`Measured` holds what is known of one replica of a stage. Memory is by device."""

    name: str
    config: StageConfig
    replicas: int = 1
    timings: list[Timing] = field(default_factory=list)
    taken_bytes: list[dict[str, int]] = field(default_factory=list)
    """The memory that it had taken after each of `timings`."""


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 2}f} ms"

"""A plan is what the server tells a stage process as it starts."""

from typing import Any

import msgspec

from duplex.config.schema import LogLevel
from duplex.ipc.ring import Ring
from duplex.stage.payloads import Prompt

PULSE, PULSE_S = b".", 0.5
"""After its report, a process that is not stuck writes this byte, this often."""
SLEEP, WAKE = b"s", b"w"
"""A stage process answers each of these orders with a report, and gives no pulse between them."""


class Wiring(msgspec.Struct, frozen=True):
    """`Wiring` has a stage's rings by their other end, and the replicas that take each payload."""

    inbound: dict[str, Ring]
    outbound: dict[str, Ring]
    routes: dict[str, list[str]]
    meter: int


class StagePlan(msgspec.Struct, frozen=True):
    """A `StagePlan` describes one stage of a process."""

    name: str
    config: dict[str, Any]
    wiring: Wiring


class ProcessPlan(msgspec.Struct, frozen=True):
    """A `ProcessPlan` describes a process, which reports null when warm, or else an error."""

    board: int
    nice: int
    lanes: int
    opening: Prompt
    reserve_s: float
    stages: list[StagePlan]
    log_level: LogLevel = "info"

"""The supervisor tells a gateway its plan as it starts, and later gives it orders."""

from collections.abc import Mapping
from typing import NamedTuple

from duplex.config.schema import Config
from duplex.ipc.streams import Door
from duplex.pipeline.host.pipeline import ClientPlan
from duplex.stage.payloads import Tool

DRAINING = "draining"
"""A gateway holds this name from the order to drain until it has done so."""


class GatewayPlan(NamedTuple):
    """A `GatewayPlan` describes a gateway's process. The bare numbers are descriptors."""

    config: Config
    pipeline: ClientPlan
    tools: Mapping[str, tuple[Tool, ...]]
    listener: int
    loads: int
    link: int
    doors: Mapping[int, Door]
    """By seat. Tools are run behind the supervisor's, and requests are handed over at the rest."""

    @property
    def fds(self) -> list[int]:
        doors = (fd for door in self.doors.values() for fd in door)
        return [*self.pipeline.fds, self.listener, self.loads, self.link, *doors]


class StagesDied(NamedTuple):
    """`StagesDied` has a gateway fail its jobs at these stages."""

    stages: list[str]
    cause: str


class SleepChanged:
    """`SleepChanged` has a gateway ask the hub how things stand with sleep."""


class Drain:
    """`Drain` has a gateway let its calls end. It goes on answering requests."""


class Stop:
    """`Stop` has a gateway end its calls, finish its recordings and exit."""


Order = StagesDied | SleepChanged | Drain | Stop

"""The supervisor starts the gateways, answers them, and clears up after any that dies."""

import asyncio
import contextlib
import os
import pickle
import resource
import socket
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from functools import partial

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from duplex.config.schema import Config
from duplex.gateway.app import Commons
from duplex.gateway.hub import Hub
from duplex.gateway.processes.acceptor import create_loads
from duplex.gateway.processes.plan import (
    DRAINING,
    Drain,
    GatewayPlan,
    Order,
    SleepChanged,
    StagesDied,
    Stop,
)
from duplex.gateway.processes.remote_tools import serve_tool
from duplex.ipc.proxy import answer_proxies
from duplex.ipc.streams import Door, open_stream
from duplex.pipeline.host.supervisor import Supervisor, end_of, supervising
from duplex.pipeline.seat import Seat

_MAX_HANG_S = 5  # by then its callers have given up, and native clients have gone to another
_MAX_STOP_S = 20
_POLL_S = 0.05
_MAX_OPEN_FILES = 1 << 16


class GatewaySupervisor(Supervisor):
    """A `GatewaySupervisor` keeps one seat's gateway alive."""

    kind = "gateway"
    module = "duplex.gateway.processes"
    max_restart_s = 60

    def __init__(self, number: int, plan: GatewayPlan, hub: Hub, commons: Commons) -> None:
        hang_timeout_s = min(_MAX_HANG_S, plan.config.pipeline.hang_timeout_s)
        super().__init__(str(number), hang_timeout_s, gateway=number)
        self.seat = Seat(number)
        self._common_plan = plan
        self._hub = hub
        self._commons = commons
        self._answering: asyncio.Task[None] | None = None

    def order(self, order: Order) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(pickle.dumps(order))

    async def finish(self) -> None:
        if self._process and self.is_warm:
            self.order(Stop())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(end_of(self._process, self._hang_timeout_s), _MAX_STOP_S)
        await self.stop()
        await self._bury("")

    @contextlib.contextmanager
    def _plan(self) -> Iterator[tuple[bytes, Collection[int]]]:
        self.seat = Seat(self.seat.gateway, self.seat.life + 1)
        ours, theirs = socket.socketpair()
        self._answering = asyncio.create_task(self._answer(ours))
        with theirs:
            pipeline = self._hub.pipeline.plan_for(self.seat)
            plan = self._common_plan._replace(pipeline=pipeline, link=theirs.fileno())
            yield pickle.dumps(plan), plan.fds

    async def _answer(self, link: socket.socket) -> None:
        async with open_stream(link) as stream:
            await answer_proxies(stream, [*self._commons, *self._hub.services])

    async def _bury(self, death: str) -> None:
        if self._answering:
            await asyncio.shield(self._answering)  # its last words may still be on the way
        services = self._hub.services
        for keeper in (self._commons.holds, services.admission, services.drafts):
            keeper.forget(self.seat.gateway)
        self._hub.pipeline.vacate(self.seat)


class Gateways(Collector):
    """`Gateways` are all of a server's gateway processes."""

    def __init__(
        self, supervisors: Sequence[GatewaySupervisor], hub: Hub, commons: Commons
    ) -> None:
        self._supervisors = supervisors
        self._admission = hub.services.admission
        self._holds = commons.holds
        hub.services.metrics.register(self)
        hub.pipeline.on_death.append(self._tell_of_death)
        hub.services.sleep.on_change.append(self._tell_of_sleep)

    async def drain(self) -> None:
        """Return when each has drained, which it does within a deadline, or has died."""
        self._admission.refuse_newcomers()
        for supervisor in self._supervisors:
            if supervisor.is_warm:
                self._holds.hold(supervisor.seat.gateway, DRAINING)
                supervisor.order(Drain())
        while self._holds.count(DRAINING):  # noqa: ASYNC110 - it happens once
            await asyncio.sleep(_POLL_S)

    def collect(self) -> Iterator[Metric]:
        labels, sessions = ["gateway"], Counter(self._admission.gateways.values())
        up = GaugeMetricFamily("duplex_gateway_up", "Whether it is serving", labels=labels)
        deaths = CounterMetricFamily("duplex_gateway_deaths", "Deaths and hangs", labels=labels)
        carried = GaugeMetricFamily("duplex_gateway_sessions", "Its open sessions", labels=labels)
        for supervisor in self._supervisors:
            number = supervisor.seat.gateway
            up.add_metric([str(number)], supervisor.is_warm)
            deaths.add_metric([str(number)], supervisor.deaths)
            carried.add_metric([str(number)], sessions[number])
        yield from (up, deaths, carried)

    def _tell_of_sleep(self) -> None:
        for supervisor in self._supervisors:
            supervisor.order(SleepChanged())

    def _tell_of_death(self, stages: list[str], cause: str) -> None:
        for supervisor in self._supervisors:
            supervisor.order(StagesDied(stages, cause))


@contextlib.asynccontextmanager
async def run_gateways(
    config: Config, hub: Hub, commons: Commons, listener: socket.socket
) -> AsyncIterator[Gateways]:
    """Run a gateway in each of the pipeline's seats but our own. Raises `StartError`."""
    seats = hub.pipeline.seats
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(os.close, loads := create_loads(seats))
        doors = {seat: Door.create() for seat in range(seats)}
        for door in doors.values():
            stack.callback(door.close)
        await stack.enter_async_context(doors[0].answer(partial(serve_tool, hub.tool_stage)))
        own, tools = hub.pipeline.plan_for(Seat()), hub.services.tools
        plan = GatewayPlan(config, own, tools, listener.fileno(), loads, -1, doors)
        supervisors = [GatewaySupervisor(seat, plan, hub, commons) for seat in range(1, seats)]
        gateways = Gateways(supervisors, hub, commons)
        await stack.enter_async_context(supervising(supervisors))
        yield gateways


def allow_more_files() -> None:
    """Each gateway's rings take dozens of descriptors, and the usual limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))

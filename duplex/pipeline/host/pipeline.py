"""A running pipeline is the rings, the board and the stage processes of a config."""

import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import structlog

from duplex.config.replicas import Replicas, flatten, replicate
from duplex.config.routes import SESSION, Routes, downstream, route
from duplex.config.schema import Config, Settings
from duplex.ipc.board import BoardWriter
from duplex.ipc.ring import Ring
from duplex.pipeline.chunks import Failed, Outcome
from duplex.pipeline.host.client import PipelineClient
from duplex.pipeline.host.occupancy import Occupancy
from duplex.pipeline.host.stage_supervisor import StageSupervisor
from duplex.pipeline.host.supervisor import supervising
from duplex.pipeline.meter import Meter
from duplex.pipeline.plan import ProcessPlan, StagePlan, Wiring
from duplex.pipeline.seat import Seat
from duplex.stage.contract import StreamStage
from duplex.stage.payloads import Message, Prompt, Say, Speech

_JOBS_PER_SESSION = 32
_MAX_CACHED_BYTES = 32 * 2**20  # about 12 minutes of phrases; any further ones are voiced in calls
_SPEAKING_SHARE = 0.4  # of a call, in which the agent speaks


class ClientPlan(NamedTuple):
    """A `ClientPlan` has all that a process needs to take its seat at the stages."""

    seat: Seat
    seats: int
    board: int
    occupancy: int
    rings: Mapping[tuple[str, str], Ring]
    cached: Mapping[Say, Sequence[Outcome]]

    @property
    def fds(self) -> list[int]:
        return [
            self.board,
            self.occupancy,
            *(fd for ring in self.rings.values() for fd in ring.fds),
        ]

    def open(self, config: Config, local: Sequence[StreamStage]) -> PipelineClient:
        seat, replicas, voices = self.seat, replicate(config.stages), config.abilities.voices
        board = BoardWriter(self.board, seat.gateway, self.seats, seat.numbers.start)
        occupancy = Occupancy(self.occupancy, seat.gateway, self.seats)
        client = PipelineClient(
            route(config), self.rings, board, replicas, occupancy, local, voices, seat
        )
        client.cached = self.cached
        return client


@dataclass(frozen=True)
class Pipeline:
    """A `Pipeline` is what the server holds of the stages while they run."""

    client: PipelineClient
    supervisors: list[StageSupervisor]
    rings: Mapping[tuple[str, str], Ring]
    meters: Mapping[str, Meter]
    board: int
    occupancy: int
    seats: int
    on_death: list[Callable[[list[str], str], None]]
    """Each is told the stages of a process that has died, and the cause."""

    def plan_for(self, seat: Seat) -> ClientPlan:
        rings = {edge: ring for edge, ring in self.rings.items() if seat.end in edge}
        return ClientPlan(seat, self.seats, self.board, self.occupancy, rings, self.client.cached)

    def vacate(self, seat: Seat) -> None:
        """End the jobs and the sessions of a gateway that has died."""
        BoardWriter(self.board, seat.gateway, self.seats).clear()
        Occupancy(self.occupancy, seat.gateway, self.seats).clear()
        self.client.announce_death(seat)

    @property
    def trouble(self) -> str | None:
        """Why some stage cannot be relied on now, or None if all can."""
        return "; ".join(each.trouble for each in self.supervisors if each.trouble) or None

    def crowded_s(self) -> list[float]:
        """For each process, how long it has kept one caller's urgent work waiting for another's."""
        return [
            sum(self.meters[stage].crowded_s for stage in each.stages) for each in self.supervisors
        ]

    def demands_s(self) -> list[float]:
        """For each process, how long callers' turns and replies have needed the whole of it."""
        return [
            sum(self.meters[stage].demand_s for stage in each.stages) for each in self.supervisors
        ]

    def estimate_shares(self) -> list[float]:
        """Before any call, estimate the share of each process that a caller will take.

        The only work so far has been to voice the cached phrases. Each stage in a process that did
        so is taken to cost as much again. This is in CPU time, since the estimate lasts, and the
        machine may have been busy only as the server started.
        """
        outcomes = (each for phrase in self.client.cached.values() for each in phrase)
        spoken_s = sum(each.length_s for each in outcomes if isinstance(each, Speech))
        costs_s = [
            len(each.stages) * sum(self.meters[stage].cpu_demand_s for stage in each.stages)
            for each in self.supervisors
        ]
        return [_SPEAKING_SHARE * cost_s / spoken_s if spoken_s else 0 for cost_s in costs_s]


@asynccontextmanager
async def run_pipeline(
    config: Config, phrases: Sequence[Say] = (), local: Sequence[StreamStage] = (), seats: int = 1
) -> AsyncIterator[Pipeline]:
    """Start every stage and keep it running, with the audio of `phrases` made in advance.

    The `local` stages run in this process, which has the first of the `seats`.
    Raises `StartError` if a stage cannot be loaded.
    """
    routes, replicas = route(config), replicate(config.stages)
    async with AsyncExitStack() as stack:
        cells = config.server.max_sessions * _JOBS_PER_SESSION
        board = BoardWriter.create(cells + config.http.max_requests, seats)
        stack.callback(os.close, board.fd)
        stack.callback(os.close, occupancy := Occupancy.create(replicas, seats))
        rings = {}
        for edge in _edges(routes, replicas, seats):
            rings[edge] = ring = Ring.create()
            stack.callback(ring.close)
        meters = {}
        for name in flatten(replicas):
            meters[name] = meter = Meter.create()
            stack.callback(os.close, meter.fd)
        client = ClientPlan(Seat(), seats, board.fd, occupancy, rings, {}).open(config, local)
        stack.callback(client.close)
        on_death: list[Callable[[list[str], str], None]] = [client.fail_jobs_at]

        def tell_of_death(stages: list[str], cause: str) -> None:
            for tell in on_death:
                tell(stages, cause)

        supervisors = [
            StageSupervisor(plan, config.pipeline.hang_timeout_s, tell_of_death)
            for plan in _plans(config, replicas, routes, rings, meters, board.fd)
        ]
        await stack.enter_async_context(supervising(supervisors))
        if "Say" in routes[SESSION]:
            client.cached = await _synthesise_all(phrases, client, config.pipeline.stall_timeout_s)
        yield Pipeline(client, supervisors, rings, meters, board.fd, occupancy, seats, on_death)


def opening_prompt(settings: Settings) -> Prompt:
    messages = [Message("system", settings.instructions)] if settings.instructions else []
    return Prompt(messages, max_tokens=0, tools=settings.offered_tools)


def _edges(routes: Routes, replicas: Replicas, seats: int) -> set[tuple[str, str]]:
    """The edges that carry data, and a pair between each seat and each stage for signals."""
    edges = {(sender, to) for sender, receivers in routes.items() for to in receivers.values()}
    for stage in routes.keys() - {SESSION}:
        edges |= {(SESSION, stage), (stage, SESSION)}
    ends = {stop: _names(stop, replicas) for stop in replicas}
    ends[SESSION] = [Seat(gateway).end for gateway in range(seats)]
    return {(a, b) for by, to in edges for a in ends[by] for b in ends[to]}


def _names(stop: str, replicas: Replicas) -> list[str]:
    return [SESSION] if stop == SESSION else list(replicas[stop])


def _plans(
    config: Config,
    replicas: Replicas,
    routes: Routes,
    rings: Mapping[tuple[str, str], Ring],
    meters: Mapping[str, Meter],
    board: int,
) -> Iterator[ProcessPlan]:
    opening, reserve_s = opening_prompt(config.session), config.playback.reserve_ms / 1000
    plans: dict[str, ProcessPlan] = {}
    # Those nearest the listener first: their work is heard sooner.
    for stop in sorted(replicas, key=lambda stop: len(downstream(routes, stop))):
        for name, stage in replicas[stop].items():
            wiring = Wiring(
                inbound={by: ring for (by, to), ring in rings.items() if to == name},
                outbound={to: ring for (by, to), ring in rings.items() if by == name},
                routes={kind: _names(to, replicas) for kind, to in routes[stop].items()},
                meter=meters[name].fd,
            )
            empty = ProcessPlan(
                board, stage.nice, stage.lanes, opening, reserve_s, [], config.server.log_level
            )
            plan = plans.setdefault(stage.process or name, empty)
            plan.stages.append(StagePlan(name, msgspec.to_builtins(stage), wiring))
    yield from plans.values()


async def _synthesise_all(
    says: Sequence[Say], client: PipelineClient, timeout_s: float
) -> dict[Say, list[Outcome]]:
    """Make the phrases' audio in advance: it is then free, and outlasts a failed synthesiser."""
    cache, room = {}, _MAX_CACHED_BYTES
    for key, say in {client.as_voiced(say): say for say in says}.items():
        outcomes = await client.run(say, timeout_s)
        if isinstance(end := outcomes[-1], Failed):
            structlog.get_logger().warning("a phrase is not cached", cause=end.message)
            continue
        room -= sum(len(each.pcm) for each in outcomes if isinstance(each, Speech))
        if room < 0:
            structlog.get_logger().warning("some phrases are not cached", cause="there is no room")
            break
        cache[key] = outcomes
    return cache

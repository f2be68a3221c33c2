"""These functions play calls to one server, and return what was measured."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import uvloop
from msgspec.structs import replace

from benchmarks.race import calls
from benchmarks.race.servers import Served, Server
from benchmarks.race.usage import Peak, core_seconds, peak_memory, stage_totals
from duplex.load.records import TurnRecord
from duplex.load.result import Result
from duplex.load.run import Progress, run
from duplex.load.scenario import Scenario

_SETTLE_S = 1  # for a server to close the calls of the run before


@dataclass(frozen=True)
class Run:
    """A `Run` is a scenario's result on one server, with what it cost."""

    server: str
    result: Result
    core_s: Counter[str]
    stages: Counter[tuple[str, str]]
    peak: Peak
    callers_cores: float
    """The cores that the benchmark itself kept busy."""

    @property
    def turns(self) -> int:
        return max(1, self.result.summary.turns)

    @property
    def core_s_a_turn(self) -> float:
        return self.core_s.total() / self.turns

    @property
    def first_audio_ms(self) -> float:
        """The median."""
        delays = self.result.summary.first_audio_ms
        return delays.p50 if delays else math.inf


@contextlib.contextmanager
def warm(server: Server, scenario: Scenario) -> Iterator[Served]:
    """Start a server and ask it one question, since a first turn may be slow."""
    with server.serve(scenario) as served:
        # Few tokens keep this short, and other instructions leave no prompt in a cache.
        first = calls.scenario(1, 1, seed=1, max_tokens=6, instructions="Be brief.")
        uvloop.run(_call(served, first))
        time.sleep(_SETTLE_S)
        yield served


def play(served: Served, scenario: Scenario) -> Run:
    stages, core_s = stage_totals(served), core_seconds(served)
    began, own_s = time.monotonic(), time.process_time()
    with peak_memory(served) as peak:
        result = uvloop.run(_call(served, scenario))
    callers_cores = (time.process_time() - own_s) / (time.monotonic() - began)
    core_s, stages = core_seconds(served) - core_s, stage_totals(served) - stages
    time.sleep(_SETTLE_S)
    return Run(served.name, result, core_s, stages, peak, callers_cores)


def turn_costs(served: Served, scenario: Scenario, turns: int) -> list[tuple[TurnRecord, float]]:
    """Return each turn of one call with its core-seconds, until that many or the time is up.

    A turn that fails ends the call, and so the list.
    """
    spent_s, costs = core_seconds(served).total(), []

    def note(records: list[TurnRecord]) -> None:
        nonlocal spent_s
        if len(records) > len(costs):
            before_s, spent_s = spent_s, core_seconds(served).total()
            costs.append((records[len(costs)], spent_s - before_s))

    def watch(progress: Progress) -> None:
        note(progress.log.turns)
        if costs and (len(costs) == turns or costs[-1][0].failed):
            call.cancel()

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        call = runner.get_loop().create_task(_call(served, scenario, watch))
        runner.run(asyncio.wait([call]))
    if not call.cancelled():
        note(call.result().turns)
    time.sleep(_SETTLE_S)
    return costs


def most_held(holds: Callable[[int], bool], first: int) -> int:
    """Search for the most callers that are held, to within an eighth, from a first guess."""
    held, missed, callers = 0, math.inf, first
    while missed - held > max(1, held // 8):
        if holds(callers):
            held = callers
        else:
            missed = callers
        if missed == math.inf:
            callers = math.ceil(1.5 * held)
        else:
            callers = (held + missed) // 2 if held else 2 * missed // 3
    return held


async def _call(
    served: Served, scenario: Scenario, watch: Callable[[Progress], None] | None = None
) -> Result:
    scenario = replace(scenario, url=f"ws://{served.address}/v1/realtime")
    return await run(scenario, calls.questions()[0], watch=watch)

"""Each part of the race prints a table, and yields the comparisons that it has measured."""

import compileall
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from benchmarks.race import calls, tables
from benchmarks.race.measure import Run, most_held, play, turn_costs, warm
from benchmarks.race.servers import Duplex, Pipecat, Server
from duplex.load.records import TurnRecord
from duplex.load.result import first_audio_ms

_TUNED = Pipecat(tuned=True)
_LONG_WORDS, _LONG_TURNS, _FEW_TURNS = 1500, 25, 5
_STARTS = 3
_MOST_CALLERS = 256


class Comparison(NamedTuple):
    """A `Comparison` is a figure of ours beside another, with the target for their ratio."""

    what: str
    ours: float
    theirs: float
    target: str = ""

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs if self.theirs else math.nan


@dataclass
class Race:
    """A `Race` holds the servers and options that the parts share, and the runs so far."""

    ours: Duplex
    peers: Sequence[Pipecat]
    earlier: Duplex | None
    callers: Sequence[int]
    seconds: float | None
    held_from: int
    runs: dict[tuple[Server, int, bool], Run] = field(default_factory=dict)

    @property
    def matched(self) -> Duplex:
        """Ours, with the peers' sampling if they take part."""
        options = *calls.LIKE_THE_PEER, *self.ours.options
        return replace(self.ours, options=options) if self.peers else self.ours

    @property
    def run_s(self) -> float:
        return self.seconds or 60

    def run(self, server: Server, callers: int, semantic: bool = False) -> Run:
        """Print a run's row. A run that an earlier part has made is not made again."""
        if (key := (server, callers, semantic)) not in self.runs:
            scenario = calls.scenario(callers, self.run_s, semantic=semantic)
            with warm(server, scenario) as served:
                self.runs[key] = play(served, scenario)
        tables.run_row(self.runs[key])
        return self.runs[key]


def delay(race: Race) -> Iterator[Comparison]:
    tables.runs_heading(f"Turns that end after {calls.WINDOW_MS} ms of silence")
    for callers in race.callers:
        ours = race.run(race.matched, callers)
        for peer in race.peers:
            theirs = race.run(peer, callers)
            for what, *figures, target in _against_peer(ours, theirs):
                named = f"{what}, callers: {callers}, against {peer.name}"
                yield Comparison(named, *figures, target if peer.tuned else "")


def _against_peer(*runs: Run) -> Iterator[Comparison]:
    past_ms = (run.first_audio_ms - calls.WINDOW_MS for run in runs)
    yield Comparison("Median ms past the window", *past_ms, "0.25 or less")
    stalled = (run.result.summary.stalled for run in runs)
    yield Comparison("Stalled replies", *stalled, "none of ours")
    yield Comparison("Core-seconds a turn", *(run.core_s_a_turn for run in runs), "0.5 or less")
    target = "1.2 or less" if runs[0].result.scenario.callers == 4 else ""
    yield Comparison("Peak RSS in GB", *(run.peak.rss_gb for run in runs), target)


def semantic(race: Race) -> Iterator[Comparison]:
    tables.runs_heading("Ours with semantic_vad, and the peer with its window of silence")
    ours = race.run(race.matched, 1, semantic=True)
    if _TUNED in race.peers:
        what = f"Median ms to first audio with semantic_vad, against {_TUNED.name}"
        theirs = race.run(_TUNED, 1)
        yield Comparison(what, ours.first_audio_ms, theirs.first_audio_ms, "0.6 or less")


def start(race: Race) -> Iterator[Comparison]:
    tables.heading("From the command to serving", "Server", "Seconds", "Median")
    # Installing the release compiles it, and Python may have been told not to cache our bytecode.
    for package in "duplex", "stages":
        compileall.compile_dir(race.ours.folder / package, quiet=1)
    ours_s = _start_s(race.ours)
    if race.earlier:
        what = f"Seconds to start, against {race.earlier.name}"
        yield Comparison(what, ours_s, _start_s(race.earlier), "0.5 or less")


def _start_s(server: Duplex) -> float:
    starts_s = []
    for _ in range(1 + _STARTS):
        with server.serve(calls.scenario(1, 1)) as served:
            starts_s.append(served.start_s)
    del starts_s[0]  # it may have downloaded or converted models
    median_s = statistics.median(starts_s)
    tables.row(server.name, ", ".join(f"{each:.1f}" for each in starts_s), f"{median_s:.1f}")
    return median_s


def held(race: Race) -> Iterator[Comparison]:
    tables.runs_heading("Callers held, with p95 under 1.5 s and under 1% of replies stalled")
    if race.earlier:
        theirs = _held(race, race.earlier, race.held_from)
        ours = _held(race, race.ours, max(1, 2 * theirs))
        yield Comparison(f"Callers held, against {race.earlier.name}", ours, theirs, "2 or more")
    else:
        yield Comparison("Callers held", _held(race, race.ours, race.held_from), math.nan)


def _held(race: Race, server: Duplex, first: int) -> int:
    def holds(callers: int) -> bool:
        run = play(served, calls.scenario(callers, race.run_s, patience_s=10))
        tables.run_row(run)
        return not run.result.misses

    with warm(server, calls.scenario(_MOST_CALLERS, race.run_s)) as served:
        return most_held(holds, first)


def long(race: Race) -> Iterator[Comparison]:
    late_s, short_s = _long_call(race, race.matched)
    yield Comparison("Core-seconds a turn late in a long call, against a short", late_s, short_s)


def peer_long(race: Race) -> Iterator[Comparison]:
    yield Comparison(f"The same for {_TUNED.name}", *_long_call(race, _TUNED))


def _long_call(race: Race, server: Server) -> tuple[float, float]:
    """Return the core-seconds a turn at the end of a long call, and in a short call."""
    columns = "Turns", "Failed", "Core-s a turn", "Median first audio, ms", "Mean reply, s"
    tables.heading(f"A long call and a short one, to {server.name}", "Call", *columns)
    short = calls.scenario(1, race.seconds or 16 * _FEW_TURNS, think_s=1)
    instructions = calls.long_instructions(_LONG_WORDS)
    lengthy = calls.scenario(
        1, race.seconds or 16 * _LONG_TURNS, think_s=1, instructions=instructions, patience_s=120
    )
    with warm(server, lengthy) as served:
        short_s = _turns_row("Short", turn_costs(served, short, _FEW_TURNS))
        costs = turn_costs(served, lengthy, _LONG_TURNS)
    _turns_row(f"With a {_LONG_WORDS}-word prompt", costs)
    _turns_row("Its first turn, which reads the prompt", costs[:1])
    _turns_row("Its next turns", costs[1 : 1 + _FEW_TURNS])
    return _turns_row("Its last turns", costs[1:][-_FEW_TURNS:]), short_s


def _turns_row(name: str, costs: list[tuple[TurnRecord, float]]) -> float:
    if not costs:
        return math.nan
    turns, core_s = zip(*costs, strict=True)
    mean_s = statistics.fmean(core_s)
    tables.row(
        *(name, len(turns), sum(turn.failed for turn in turns), f"{mean_s:.2f}"),
        f"{statistics.median(map(first_audio_ms, turns)):.0f}",
        f"{statistics.fmean(turn.reply_s for turn in turns):.1f}",
    )
    return mean_s

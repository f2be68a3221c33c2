"""The runtime alone: many callers, 20 ms frames both ways, and stages that take no time.

The delay that it adds runs from the sending of the frame that ends a turn to the first audio.
Speculation is off, so that every hop of a turn falls within it.

CPU time is compared with fewer callers, since a saturated gateway takes one core whatever a caller
costs. Those servers are loaded at the same time, so that the machine's moods affect them alike.
The gateways' time includes their supervisor's.

The callers and the stages share the machine with the gateways. So the report says how long each
was ready to run but had no core, and how much of the machine other programs took.
"""

import argparse
import asyncio
import contextlib
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import uvloop

from duplex.load.questions import Question
from duplex.load.result import percentiles
from duplex.load.run import run
from duplex.load.scenario import REALTIME_RATE_HZ, Scenario
from tests.support.serving import serving


class Subject(NamedTuple):
    """A server to measure: the Python whose checkout it runs, and how many gateways it has."""

    python: str
    gateways: int | None = None


class Figures(NamedTuple):
    cpu_ms: float
    """The gateways' CPU time for each caller, in a second."""
    added_p99_ms: float


def hums(rate_hz):
    """Questions of 2 to 4 s."""
    for number, seconds in enumerate(np.linspace(2, 4, 48)):
        samples = 0.3 * np.sin(np.arange(int(seconds * rate_hz)) / 5, dtype=np.float32)
        yield Question(f"hum {number}", samples, rate_hz)


def cpu_s(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def queued_s(processes):
    """How long their main threads have waited for a core, as Linux counts it."""
    files = (Path(f"/proc/{process.pid}/schedstat") for process in processes)
    return sum(int(file.read_text().split()[1]) for file in files if file.exists()) / 1e9


def busy_s():
    times = psutil.cpu_times()
    return sum(times) - times.idle - getattr(times, "iowait", 0)


def checkout_of(python):
    asking = [python, "-I", "-c", "import duplex; print(duplex.__file__)"]
    return Path(subprocess.check_output(asking, text=True).strip()).parents[1]


def started(subject):
    root = checkout_of(subject.python)
    config = ["--config", str(root / "benchmarks" / "instant.toml")]
    config += [f"--set=server.gateways={subject.gateways}"] if subject.gateways else []
    return serving(*config, command=(subject.python, "-m", "duplex"), cwd=root)


async def load(subject, server, callers, arguments):
    """Print a server's figures, and return the two that matter most."""
    rate_hz = arguments.rate if arguments.route == "duplex" else REALTIME_RATE_HZ
    url = f"ws://{server.address}/v1/{arguments.route}"
    scenario = Scenario(url=url, callers=callers, seconds=arguments.seconds, rate_hz=rate_hz)
    questions = [*hums(rate_hz)]
    groups = server.gateway_processes, server.processes, [psutil.Process()]

    def counts():
        return np.array([time.monotonic(), busy_s(), *map(cpu_s, groups), *map(queued_s, groups)])

    before = counts()
    result = await run(scenario, questions)
    seconds, machine_s, own_s, all_s, callers_s, *queued = counts() - before
    added = percentiles(
        np.inf if turn.failed else turn.first_audio_ms - turn.window_ms for turn in result.turns
    )
    cpu_ms, turn_ms = 1000 * own_s / seconds / callers, 1000 * own_s / added.count
    print(f"{subject.python}, gateways: {subject.gateways or 1}")
    print(f"  {callers} callers, {added.count} turns, {result.summary.stalled} stalled")
    print(f"  {result.summary.failures} failures; late frames: {result.generator.late_share:.1%}")
    print(f"  added: p50 {added.p50:.1f} ms, p95 {added.p95:.1f}, p99 {added.p99:.1f}")
    print(
        f"  of a core: gateways {own_s / seconds:.0%}, stages {(all_s - own_s) / seconds:.0%}, "
        f"callers {result.generator.cpu_share:.0%}, "
        f"all else {max(0, machine_s - all_s - callers_s) / seconds:.0%}"
    )
    print(
        f"  waiting for a core: gateways {queued[0] / seconds:.0%}, "
        f"stages {(queued[1] - queued[0]) / seconds:.0%}, callers {queued[2] / seconds:.0%}"
    )
    print(f"  gateways' CPU: {cpu_ms:.2f} ms a second for each caller, {turn_ms:.0f} for each turn")
    return Figures(cpu_ms, added.p99)


def measure(subjects, callers, arguments):
    """Give each server so many callers, all at the same time."""

    async def load_all(servers):
        pairs = zip(subjects, servers, strict=True)
        return await asyncio.gather(*(load(*pair, callers, arguments) for pair in pairs))

    with contextlib.ExitStack() as stack:
        return uvloop.run(load_all([stack.enter_context(started(each)) for each in subjects]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callers", type=int, default=150, help="for the delay; 0 skips it")
    parser.add_argument("--cpu-callers", type=int, default=40, help="for CPU time; 0 skips it")
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument("--route", choices=["duplex", "realtime"], default="duplex")
    parser.add_argument("--rate", type=int, default=16000, help="on the native route")
    parser.add_argument("--gateways", type=int, default=2, help="to compare with one")
    parser.add_argument("--beside", metavar="PYTHON", help="also measure that Python's checkout")
    arguments, table = parser.parse_args(), {}
    ours = [Subject(sys.executable, gateways) for gateways in (1, arguments.gateways)]
    if arguments.cpu_callers:
        theirs = [Subject(arguments.beside)] if arguments.beside else []
        one, several, *other = measure(ours + theirs, arguments.cpu_callers, arguments)
        for each in other:
            table["Gateway CPU for each caller, against the other checkout"] = (
                f"{one.cpu_ms / each.cpu_ms:.0%}"
            )
        table[f"CPU for each caller with {arguments.gateways} gateways, against one"] = (
            f"{several.cpu_ms / one.cpu_ms:.0%}"
        )
    for subject in ours if arguments.callers else ():
        [figures] = measure([subject], arguments.callers, arguments)
        name = f"Added delay at p99 with {arguments.callers} callers, gateways: {subject.gateways}"
        table[name] = f"{figures.added_p99_ms:.1f} ms"
    print()
    for name, figure in table.items():
        print(f"{name:<60}{figure:>10}")


if __name__ == "__main__":
    main()

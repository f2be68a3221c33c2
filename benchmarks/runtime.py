"""The runtime alone: many callers, 20 ms frames both ways, and stages that take no time.

The delay that it adds runs from the sending of the frame that ends a turn to the first audio.
Speculation is off, so that every hop of a turn falls within it.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import uvloop

from duplex.load.questions import Question
from duplex.load.result import percentiles
from duplex.load.run import run
from duplex.load.scenario import REALTIME_RATE_HZ, Scenario
from tests.support.serving import serving


def hums(rate_hz):
    """Questions of 2 to 4 s."""
    for number, seconds in enumerate(np.linspace(2, 4, 48)):
        samples = 0.3 * np.sin(np.arange(int(seconds * rate_hz)) / 5, dtype=np.float32)
        yield Question(f"hum {number}", samples, rate_hz)


def cpu_s(process):
    return sum(process.cpu_times()[:2])


def checkout_of(python):
    asking = [python, "-I", "-c", "import duplex; print(duplex.__file__)"]
    return Path(subprocess.check_output(asking, text=True).strip()).parents[1]


def measure(python, arguments):
    """Print the figures of the server that `python` runs, and return its gateway's CPU time."""
    root = checkout_of(python)
    config = ("--config", str(root / "benchmarks" / "instant.toml"))
    rate_hz = arguments.rate if arguments.route == "duplex" else REALTIME_RATE_HZ
    with serving(*config, command=(python, "-m", "duplex"), cwd=root) as server:
        scenario = Scenario(
            url=f"ws://{server.address}/v1/{arguments.route}",
            callers=arguments.callers,
            seconds=arguments.seconds,
            rate_hz=rate_hz,
        )
        began, before = time.monotonic(), [*map(cpu_s, server.processes)]
        result = uvloop.run(run(scenario, [*hums(rate_hz)]))
        spent_s = np.array([*map(cpu_s, server.processes)]) - before
        shares = spent_s / (time.monotonic() - began)
    added = percentiles(
        np.inf if turn.failed else turn.first_audio_ms - turn.window_ms for turn in result.turns
    )
    print(root)
    print(f"  {scenario.callers} callers, {added.count} turns, {result.summary.stalled} stalled")
    print(f"  {result.summary.failures} failures; late frames: {result.generator.late_share:.1%}")
    print(f"  added: p50 {added.p50:.1f} ms, p95 {added.p95:.1f}, p99 {added.p99:.1f}")
    print(
        f"  of a core: gateway {shares[0]:.0%}, stages {shares[1:].sum():.0%}, "
        f"callers {result.generator.cpu_share:.0%}"
    )
    print(
        f"  gateway's CPU: {1000 * shares[0] / scenario.callers:.2f} ms a second for each caller, "
        f"{1000 * spent_s[0] / added.count:.0f} ms for each turn"
    )
    return spent_s[0] / added.count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callers", type=int, default=150)
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument("--route", choices=["duplex", "realtime"], default="duplex")
    parser.add_argument("--rate", type=int, default=16000, help="on the native route")
    parser.add_argument("--beside", metavar="PYTHON", help="also measure that Python's checkout")
    arguments = parser.parse_args()
    ours = measure(sys.executable, arguments)
    if arguments.beside:
        theirs = measure(arguments.beside, arguments)
        print(f"the gateway takes {ours / theirs:.0%} of the other's CPU time for each turn")


if __name__ == "__main__":
    main()

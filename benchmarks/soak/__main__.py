"""Callers against a cascade and a model-led server, while everything that can go wrong does.

Target: no hung session, no stale or foreign audio, no lost history, and memory and descriptors
flat within 5% from the end of the first fifth of the run to the end of the last. That last fifth
spares every process, so that a leak in one has time to show, and the first spares the gateways.
"""

import argparse
import asyncio
import random
import sys
import time

from websockets.exceptions import WebSocketException

from benchmarks.soak.callers import CascadeVisit, LedVisit
from benchmarks.soak.footprint import footprint, grown
from benchmarks.soak.saboteur import GatewayVictim, Victim
from benchmarks.soak.servers import CASCADE, LED, check_log
from benchmarks.soak.tally import Tally
from benchmarks.soak.vandals import MISDEEDS
from tests.support.serving import serving

_CALLERS = {"cascade": [CascadeVisit] * 4, "model-led": [LedVisit]}
_STAGES = {"cascade": ("vad", "asr", "llm", "tts"), "model-led": ("model",)}
_MISDEED_EVERY_S = 1.0


class Soak:
    def __init__(self, servers, seed, fault_every_s):
        self.tally = Tally()
        self._servers = servers
        self._seeds = random.Random(seed)
        self._fault_every_s = fault_every_s
        self._victims = [Victim(servers[name], s) for name in servers for s in _STAGES[name]]

    def strike_gateways_too(self):
        for server in self._servers.values():
            self._victims += [GatewayVictim(server, number) for number in server.gateways]

    async def run(self, seconds, *, spared_s=0):
        """Return each server's footprint once the last call has ended."""
        ends_at = time.monotonic() + seconds
        async with asyncio.TaskGroup() as group:
            group.create_task(self._sabotage(self._rng(), ends_at - spared_s))
            group.create_task(self._vandalise(self._rng(), ends_at))
            for name, server in self._servers.items():
                for visit in _CALLERS[name]:
                    group.create_task(self._call(visit, server.address, self._rng(), ends_at))
        return {
            f"{name}: {what}": value
            for name, server in self._servers.items()
            for what, value in self._footprint(server).items()
        }

    def _footprint(self, server):
        try:
            return footprint(server)
        except AssertionError:
            self.tally.violate("hung session", "the server never came to rest")
            return {}

    def _rng(self):
        return random.Random(self._seeds.random())

    async def _call(self, visit, address, rng, ends_at):
        while time.monotonic() < ends_at:
            await visit(random.Random(rng.random()), self.tally).run(address, ends_at)

    async def _sabotage(self, rng, ends_at):
        while time.monotonic() + (wait_s := rng.uniform(0, 2 * self._fault_every_s)) < ends_at:
            await asyncio.sleep(wait_s)
            await asyncio.to_thread(rng.choice(self._victims).strike, rng, self.tally)

    async def _vandalise(self, rng, ends_at):
        while time.monotonic() < ends_at:
            server = rng.choice(list(self._servers.values()))
            try:
                await rng.choice(MISDEEDS)(server.address, random.Random(rng.random()), self.tally)
            except (OSError, WebSocketException):
                if not self.tally.has_just_lost_a_gateway:
                    raise
            await asyncio.sleep(rng.uniform(0, 2 * _MISDEED_EVERY_S))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--fault-every-s", type=float, default=10, help="on average")
    parser.add_argument("--gateways", type=int, default=2, help="of the cascade")
    arguments = parser.parse_args()
    fifth_s = arguments.minutes * 12

    gateways = f"--set=server.gateways={arguments.gateways}"
    with serving(*CASCADE, gateways) as cascade, serving(*LED) as led:
        soak = Soak({"cascade": cascade, "model-led": led}, arguments.seed, arguments.fault_every_s)
        early = asyncio.run(soak.run(fifth_s))
        soak.strike_gateways_too()
        late = asyncio.run(soak.run(4 * fifth_s, spared_s=fifth_s))
        tally = soak.tally
        for server in cascade, led:
            check_log(server.log, tally)

    early = {name: value for name, value in early.items() if name in late}
    for name in grown(early, late):
        tally.violate("growth", name)
    for name, count in [*sorted(tally.counts.items()), ("violations", tally.violations.total())]:
        print(f"{name:<40}{count:>12,}")
    print(f"\n{'':<40}{'early':>12}{'late':>10}")
    for name, before in early.items():
        print(f"{name:<40}{before:>12.1f}{late[name]:>10.1f}{late[name] / before - 1:>+9.1%}")
    return bool(tally.violations)


if __name__ == "__main__":
    sys.exit(main())

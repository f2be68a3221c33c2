"""Callers who mean well, on bad connections. All that they are sent is checked."""

import asyncio
import contextlib
import math
import time

from websockets.exceptions import WebSocketException

import duplex
from benchmarks.soak.ledger import CascadeLedger, LedLedger
from benchmarks.soak.lines import NativeLine, RealtimeLine
from benchmarks.soak.stages import AGENT_WORDS, CALLER_WORDS
from duplex import events
from tests.support import tones
from tests.support.caller import Microphone

PATIENCE_S = 60  # a turn may meet an outage at every stage, and then a stall timeout
_ASK_AGAIN_S = 6


class SessionLostError(Exception):
    """A native call has been restored in a new session."""


class Visit:
    """One call, from a random route."""

    def __init__(self, rng, tally):
        self._rng = rng
        self._tally = tally

    async def run(self, address, ends_at=math.inf):
        kind = self._rng.choice([NativeLine, RealtimeLine])
        self._ledger = ledger = self._new_ledger()
        self._line = None
        self._tally.count("calls")
        try:
            async with kind.open(address, ledger.instructions) as self._line:
                try:
                    await self._carry(ends_at)
                except* SessionLostError:
                    await self._check_restore()
        except* TimeoutError:
            self._tally.violate("hung session", f"call {ledger.instructions!r}, at {ledger.turns}")
        except* (duplex.CallError, WebSocketException, OSError) as group:
            if self._went_with_its_gateway():
                self._tally.count("calls lost with a gateway")
            else:
                self._tally.violate(
                    "lost call", f"call {ledger.instructions!r}: {group.exceptions}"
                )
        ledger.close()

    def _went_with_its_gateway(self):
        """A native call may be lost only as it opens. Once it has a snapshot it is restored."""
        if self._line is None or (self._line.lacks_snapshot and not self._ledger.turns):
            return self._tally.has_just_lost_a_gateway
        return not self._line.can_resume and self._line.port in self._tally.doomed_ports

    async def _check_restore(self):
        """The new session must have the history, and answer. The visit ends with that."""
        self._tally.count("restores")
        if not self._tally.has_just_lost_a_gateway:
            self._tally.violate("lost call", f"call {self._ledger.instructions!r} was restored")
        async with asyncio.timeout(PATIENCE_S):
            self._ledger.check_restored((await self._next(events.Restored)).items)
            await self._line.type("red")
            await self._next(events.ResponseEnded)

    async def _next(self, kind):
        return await anext(event async for event in self._line.events() if isinstance(event, kind))

    async def _carry(self, ends_at):
        self._microphone = Microphone(self._line.append)
        async with asyncio.TaskGroup() as group:
            tasks = group.create_task(self._listen()), group.create_task(self._microphone.run())
            for _ in range(self._rng.choice([1, 3, 6, 20])):
                self._tally.count("turns")
                async with asyncio.timeout(PATIENCE_S):
                    await self._take_turn()
                if time.monotonic() > ends_at:
                    break
            for task in tasks:
                task.cancel()
        if self._rng.random() < 0.5 and self._line.transport:
            self._tally.count("drops")
            self._line.transport.abort()

    async def _listen(self):
        async for event in self._line.events():
            if self._line.is_restored:
                raise SessionLostError
            self._ledger.note(event)

    async def _mishap(self):
        luck, transport = self._rng.random(), self._line.transport
        if transport and luck < 0.1:
            self._tally.count("slow readers")
            transport.pause_reading()
            await asyncio.sleep(self._rng.uniform(0.5, 8))
            transport.resume_reading()
        elif transport and luck < 0.35 and self._line.can_resume:
            await asyncio.sleep(self._rng.uniform(0, 1))
            transport.abort()
            await until(lambda: self._line.transport not in (None, transport))
            self._tally.count("drops")
            self._tally.count("resumes")


class CascadeVisit(Visit):
    def _new_ledger(self):
        return CascadeLedger(f"{self._rng.getrandbits(32):08x}", self._tally)

    async def _take_turn(self):
        """It may leave the reply playing, for the next turn to talk over or a drop to cut."""
        rng, ledger = self._rng, self._ledger
        words, turn = " ".join(rng.sample(CALLER_WORDS, rng.randint(2, 4))), ledger.turns + 1
        if barges_in := ledger.latest and not ledger.latest.status:
            self._tally.count("barge-ins")
            # Without a stop word, the server may decide that it had cut in on the caller. It then
            # hides that reply from the model, and the ledger has no way to know.
            words = f"stop {words}"
        ledger.unheard.append(words)
        if barges_in or rng.random() < 0.7:
            self._microphone.say(tones.speak(words))
        else:
            await self._line.type(words)
        await self._mishap()
        reply = await until(lambda: ledger.latest and ledger.latest.turn >= turn and ledger.latest)
        await until(lambda: reply.pcm or reply.status)
        await self._mishap()
        if (luck := rng.random()) < 0.15:
            await self._line.cancel()
        if luck < 0.7:
            await until(lambda: reply.status)


class LedVisit(Visit):
    def _new_ledger(self):
        return LedLedger(" ".join(self._rng.sample(AGENT_WORDS + CALLER_WORDS, 2)), self._tally)

    async def _take_turn(self):
        """What is said during an outage is not heard, so the caller says it again."""
        ledger = self._ledger
        ledger.turns += 1
        answers = ledger.answers
        while ledger.answers == answers:
            self._microphone.say(tones.speak(ledger.instructions))
            await self._mishap()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(until(lambda: ledger.answers > answers), _ASK_AGAIN_S)


async def until(condition):
    while not (result := condition()):  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return result

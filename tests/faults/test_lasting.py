import asyncio
import contextlib
import gc
import json
import random
import sys
from types import FunctionType, ModuleType

import numpy as np
import pytest
from websockets.asyncio.client import connect

from benchmarks.soak import vandals
from benchmarks.soak.footprint import footprint, grown
from benchmarks.soak.tally import Tally
from duplex.audio.formats import to_pcm16
from duplex.session import events
from tests.faults.stages import SLOTS
from tests.session.rig import Rig
from tests.support import tones
from tests.support.caller import calling, words_of
from tests.support.serving import wait_until

RED = to_pcm16(np.concatenate([tones.speak("red"), tones.silence(700)]))


async def short_sessions(server, count):
    """Half say goodbye. A quarter are dropped as their reply begins, and a quarter as they open."""
    rng = random.Random(0)

    async def talk(*, drop):
        async with calling(server.address, microphone=False) as caller:
            await caller.append(RED)
            await caller.next("response.created")
            if drop:
                caller.socket.transport.abort()

    for _ in range(count // 4):
        await asyncio.gather(talk(drop=False), talk(drop=False), talk(drop=True))
        await vandals.drop_while_opening(server.address, rng, Tally())
        await asyncio.to_thread(wait_until, lambda: server.health().json()["sessions"] <= 2)


@pytest.mark.slow
async def test_two_hundred_short_sessions_leave_nothing_behind(server):
    await short_sessions(server, 20)
    before = await asyncio.to_thread(footprint, server)
    await short_sessions(server, 200)
    await asyncio.to_thread(wait_until, lambda: not grown(before, footprint(server)))
    after = await asyncio.to_thread(footprint, server)
    assert all(after[name] == before[name] for name in before if not name.endswith("memory, MB"))

    async with contextlib.AsyncExitStack() as stack:
        for _ in range(SLOTS):
            caller = await stack.enter_async_context(calling(server.address, microphone=False))
            await caller.append(RED)
            assert words_of(await caller.response()) == "red"


async def test_a_flood_longer_than_a_ring_is_heard_to_its_end_beside_another_call(server):
    async with (
        calling(server.address, microphone=False) as flooder,
        calling(server.address, microphone=False) as other,
    ):
        await flooder.append(to_pcm16(tones.silence(140_000)) + RED)  # a ring holds 131 s
        await other.append(RED)
        assert words_of(await other.response()) == "red"
        assert words_of(await flooder.response()) == "red"
        assert flooder.all("input_audio_buffer.speech_started")[0]["audio_start_ms"] > 139_000


@pytest.mark.slow
async def test_a_client_that_never_reads_again_and_never_leaves_loses_its_socket(server):
    before = await asyncio.to_thread(footprint, server)
    url = f"ws://{server.address}/v1/realtime"
    deaf = await connect(url, compression=None, proxy=None, ping_interval=None)
    try:
        deaf.transport.pause_reading()
        for session in [{"instructions": "x" * 100_000}, *[{}] * 300]:
            await deaf.send(json.dumps({"type": "session.update", "session": session}))
        after = await asyncio.to_thread(footprint, server)
    finally:
        deaf.transport.abort()
    assert after["gateway descriptors"] == before["gateway descriptors"]


def bytes_held_by(root):
    seen, reached = {}, [root]
    while reached:
        each = reached.pop()
        if id(each) not in seen and not isinstance(each, type | ModuleType | FunctionType):
            seen[id(each)] = each
            reached += gc.get_referents(each)
    return sum(map(sys.getsizeof, seen.values()))


def calls_made_by(action):
    """A cost that no other load on the machine can change."""
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        action()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_in_a_long_call_a_tick_costs_no_more_and_only_the_words_are_kept():
    rig = Rig(frame_ms=200)

    def converse(turns):
        for _ in range(turns):
            rig.play("red", 3000)
        assert rig.all(events.ResponseEnded)[-1].text == "you said red"
        held = bytes_held_by(rig.core)
        frame = events.AppendAudio(bytes(9600))
        return held, calls_made_by(lambda: rig.send(frame))

    early_bytes, early_calls = converse(10)  # until 2 s of the caller's voice are remembered
    late_bytes, late_calls = converse(50)
    assert late_calls < 1.2 * early_calls
    assert late_bytes - early_bytes < 50 * 3000  # each turn has 100 kB of sound

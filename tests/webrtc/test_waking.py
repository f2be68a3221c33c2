"""A WebRTC call wakes a server that sleeps."""

import asyncio
import contextlib

import pytest

from tests.support import tones
from tests.support.caller import FRAME, RATE_HZ, Microphone, words_of
from tests.support.drowsy import serving_drowsily
from tests.support.webrtc import RtcCaller, post_offer
from tests.web.browsing import until

pytestmark = pytest.mark.slow


async def test_the_offer_is_answered_at_once_and_what_is_said_meanwhile_is_heard():
    async with contextlib.AsyncExitStack() as stack:
        server = stack.enter_context(serving_drowsily("sleep.idle_s=0.1"))
        await server.switch.until("asleep")
        caller = RtcCaller()
        stack.push_async_callback(caller.connection.close)
        with server.switch.waking("held"):
            reply = await post_offer(server.address, await caller.offer())
            accepting = asyncio.create_task(caller.accept(reply.text))
            await until(lambda: caller.channel.readyState == "open")
            microphone = Microphone(caller.mouth.append)
            stack.callback(asyncio.create_task(microphone.run()).cancel)
            microphone.say(tones.silence(200))
            microphone.say(tones.speak("red green"))
            await until(lambda: len(microphone._waiting) < FRAME)
            assert not caller.events
        await accepting
        assert words_of(await caller.response()) == "you said red green"
        await caller.next("output_audio_buffer.stopped")
        assert len(caller.audio()) > RATE_HZ / 2

"""An idle server sleeps, and its next caller wakes it without losing a word."""

import asyncio
import contextlib
import io
import json

import numpy as np
import pytest
import soundfile
from websockets.asyncio.client import connect

import duplex
from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.gateway.sleep.backlog import MAX_BACKLOG_BYTES
from tests.support import tones, twilio
from tests.support.caller import RATE_HZ, Caller, words_of
from tests.support.drowsy import serving_drowsily
from tests.support.native_caller import calling_natively
from tests.support.turnless_callers import calling_live, calling_moshi


def speech(text, rate_hz=RATE_HZ):
    silence = tones.silence(1000, rate_hz)
    return np.concatenate((silence, tones.speak(text, rate_hz), silence))


@pytest.fixture(
    scope="module",
    params=[(1, 1), pytest.param((2, 2), marks=pytest.mark.slow)],
    ids=["level 1", "level 2, two gateways"],
)
def server(request):
    level, gateways = request.param
    keys = "sleep.idle_s=0.1", f"sleep.level={level}", f"server.gateways={gateways}"
    keys += "server.max_sessions=2", "session.greeting=hello"
    with serving_drowsily(*keys, environment={"TWILIO_AUTH_TOKEN": twilio.AUTH_TOKEN}) as server:
        yield server
        assert [line for line in server.log if line["level"] == "error"] == []


@pytest.fixture
async def switch(server):
    assert (await server.switch.until("asleep"))["code"] == 200
    return server.switch


@contextlib.asynccontextmanager
async def dialling(server):
    async with connect(f"ws://{server.address}/v1/realtime") as socket:
        caller = Caller(socket)
        listening = asyncio.create_task(caller.listen())
        yield caller
    await asyncio.gather(listening, return_exceptions=True)


async def test_a_native_caller_is_answered_and_not_greeted_over_what_they_said(server, switch):
    async with contextlib.AsyncExitStack() as stack:
        with switch.waking("held"):
            caller = await stack.enter_async_context(calling_natively(server.address, speak=False))
            await caller.call.send_audio(to_pcm16(np.append(speech("red green"), speech("blue"))))
            assert (await switch.until("waking"))["code"] == 200
            assert not caller.events
        assert (await caller.next("response_ended"))["text"].endswith("blue")
        assert [each["text"] for each in caller.all("transcribed")] == ["red green", "blue"]
        assert len(caller.all("response_started")) == 1


async def test_a_realtime_callers_settings_and_words_are_taken_in_order(server, switch):
    async with contextlib.AsyncExitStack() as stack:
        with switch.waking("held"):
            caller = await stack.enter_async_context(dialling(server))
            session = {"type": "realtime", "output_modalities": ["text"]}
            await caller.send("session.update", session=session)
            await caller.append(to_pcm16(speech("red green")))
            await switch.until("waking")
        assert words_of(await caller.response()) == "you said red green"
        assert [e["type"] for e in caller.events[:2]] == ["session.created", "session.updated"]


@pytest.mark.slow
async def test_a_phone_caller_is_heard_from_their_first_word(server, switch):
    async with contextlib.AsyncExitStack() as stack:
        with switch.waking("held"):
            call = await stack.enter_async_context(twilio.phoning(server.address))
            call.say(speech("red green", twilio.RATE_HZ))
            await call.until(lambda: not len(call._unsaid))
        assert tones.hear(await call.reply(), twilio.RATE_HZ) == "you said red green"


@pytest.mark.slow
@pytest.mark.parametrize("calling", [calling_moshi, calling_live])
async def test_a_caller_with_no_turns_is_heard_from_their_first_word(server, switch, calling):
    async with contextlib.AsyncExitStack() as stack:
        with switch.waking("held"):
            caller = await stack.enter_async_context(calling(server.address))
            if calling is calling_live:
                await caller.send("session.start", session={"model": "gpt-live-1"})
            await caller.send_audio(tones.silence(960, caller.format.rate_hz))
            await caller.say("red green")
            await switch.until("waking")
            assert not caller.frames
        await caller.until(lambda: caller.heard == "you said red green")
    assert (caller.text.strip(), caller.errors) == ("you said red green", [])


async def test_a_silent_caller_is_greeted_once_the_stages_are_awake(server, switch):
    async with calling_natively(server.address, speak=False) as caller:
        assert (await caller.next("response_ended"))["text"] == "hello"


async def test_requests_for_audio_wake_the_stages(switch):
    asked = {"model": "tts-1", "input": "red green", "voice": "alloy", "response_format": "pcm"}
    reply = await switch.request("POST", "/v1/audio/speech", json=asked)
    assert tones.hear(from_pcm16(reply.content)) == "red green"
    await switch.until("asleep")
    soundfile.write(file := io.BytesIO(), speech("blue"), RATE_HZ, format="WAV")
    form = {"files": {"file": file.getvalue()}, "data": {"model": "whisper-1"}}
    reply = await switch.request("POST", "/v1/audio/transcriptions", **form)
    assert reply.json()["text"] == "blue"


async def test_waiting_callers_hold_places_until_they_hang_up_or_send_too_much(server, switch):
    with switch.waking("held"):
        async with duplex.connect(server.address), dialling(server) as flooder:
            while (await switch.health())["sessions"] < 2:
                await asyncio.sleep(0.02)
            with pytest.raises(duplex.CallError, match="full"):
                async with duplex.connect(server.address):
                    pass
            for _ in range(2):
                await flooder.socket.send(json.dumps(" " * (MAX_BACKLOG_BYTES // 2)))
            assert (await flooder.next("error"))["error"]["code"] == "input_audio_buffer_full"
    assert (await switch.until("asleep"))["sessions"] == 0


async def test_no_caller_wakes_what_a_request_has_put_to_sleep(server, switch):
    await switch.sleep(stage_ids=["vad"], level=1)
    async with dialling(server) as caller:
        assert (await caller.next("error"))["error"]["code"] == "server_asleep"
    assert (await switch.wake()).is_success

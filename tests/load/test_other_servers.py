"""Against a Realtime server that is not ours, and has faults."""

import asyncio
import base64
import contextlib
import json

import pytest
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from duplex.audio.formats import to_pcm16
from duplex.load.callers.dialects import Realtime
from duplex.load.questions import Question
from duplex.load.run import run
from duplex.load.scenario import LoadError, Scenario
from tests.support import tones

PCM = {"type": "audio/pcm", "rate": 24000}


class Mock:
    """Sends whole replies at once, with no epochs, no ids on deltas and only a final transcript."""

    def __init__(self, socket):
        self.socket = socket

    async def send(self, kind, **fields):
        text = json.dumps({"type": kind} | fields)
        await self.socket.send([text[:9], text[9:]])  # in fragments

    async def open(self):
        await self.send("session.created")
        audio = json.loads(await self.socket.recv())["session"]["audio"]
        assert audio["input"]["format"] == audio["output"]["format"] == PCM
        await self.socket.send("not JSON")
        await self.send("session.updated")

    async def until(self, *, loud):
        while any(base64.b64decode(json.loads(await self.socket.recv()).get("audio", ""))) != loud:
            pass

    async def hear_question(self):
        await self.until(loud=True)
        await self.until(loud=False)

    async def speak(self, ms):
        pcm = to_pcm16(tones.speak("hello", word_ms=ms))
        await self.send("response.output_audio.delta", delta=base64.b64encode(pcm).decode())

    async def begin(self, name, ms):
        await self.send("response.created", response={"id": name})
        await self.speak(ms)

    async def end(self, name):
        await self.send("response.output_audio_transcript.done", transcript="Hello there.")
        await self.send("response.done", response={"id": name, "status": "completed"})


async def against(behave, **scenario):
    async def handle(socket):
        with contextlib.suppress(ConnectionClosed):
            await behave(Mock(socket))
            async for _ in socket:
                pass

    async with serve(handle, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        usual = {"url": url, "callers": 1, "seconds": 1.5, "interrupt_rate": 0}
        question = Question("hello", tones.speak("hello"), 24000)
        return await run(Scenario(**usual | scenario), [question])


async def test_a_gap_in_a_reply_is_a_stall():
    async def stall(mock):
        await mock.open()
        await mock.hear_question()
        await mock.begin("a", 100)
        await asyncio.sleep(0.8)
        await mock.speak(400)
        await mock.end("a")

    result = await against(stall)
    assert (result.summary.stalled, result.summary.reply_words) == (1, 2)
    assert result.summary.reply_s == 0.5
    assert "100.0% of replies stalled" in result.misses


async def test_audio_after_a_barge_in_is_stale():
    async def run_on(mock):
        await mock.open()
        await mock.hear_question()
        await mock.begin("a", 9000)
        await mock.hear_question()
        await mock.send("input_audio_buffer.speech_started")
        await mock.speak(300)
        await mock.begin("b", 400)
        await mock.end("b")

    summary = (await against(run_on, interrupt_rate=1, seconds=3, think_s=5)).summary
    assert (summary.stale_ms.max, summary.barge_in_ms.count, summary.failures) == (300, 1, 0)


async def test_silence_is_a_failure():
    result = await against(Mock.open, patience_s=1)
    assert (result.summary.unanswered, result.turns[0].first_audio_ms) == (1, None)


async def test_a_server_that_goes_away_is_a_failure():
    async def leave(mock):
        await mock.open()
        await mock.hear_question()
        mock.socket.transport.abort()

    summary = (await against(leave)).summary
    assert (summary.disconnections, summary.unanswered) == (1, 1)


async def test_a_server_with_no_free_pipeline_refuses():
    async def refuse(mock):
        await mock.send("error", error={"type": "session_limit_reached", "message": "all in use"})

    result = await against(refuse, callers=2)
    assert [incident.message for incident in result.incidents] == ["all in use"] * 2
    assert "2 refusals" in result.misses


async def test_settings_that_are_rejected_end_the_test():
    async def reject(mock):
        await mock.send("session.created")
        await mock.send("error", error={"code": "invalid_value", "message": "too many tokens"})

    with pytest.raises(LoadError, match="too many tokens"):
        await against(reject)


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ({}, {"turn_detection": {"type": "server_vad", "silence_duration_ms": 500}}),
        (
            {"semantic": True, "transcripts": True},
            {"turn_detection": {"type": "semantic_vad"}, "transcription": {"model": "whisper-1"}},
        ),
    ],
)
def test_a_caller_asks_for_the_turn_detection_and_transcripts_of_its_scenario(scenario, expected):
    session = json.loads(Realtime().settings(Scenario(**scenario)))["session"]
    assert session["audio"]["input"] == {"format": PCM} | expected

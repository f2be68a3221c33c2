"""`duplex call FILE` speaks a recording to a Realtime server in real time, and listens."""

import asyncio
import base64
import contextlib
import io
import itertools
import json
import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import soundfile
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from duplex.audio.formats import BREATH_S, Samples, to_pcm16
from duplex.client.call import CallError, is_hang_up, route_url, unreachable, wrong_agent
from duplex.client.player import Track

RATE_HZ = 24000
_FRAME = RATE_HZ // 50
_PATIENCE_S = 45  # longer than the server takes to give up on a model
_SETTLE_S = 1.0
# From the end of the recording: how long a model that leads has to begin, and to finish.
_BEGINS_WITHIN_S = 15
_ENDS_WITHIN_S = 30


@dataclass
class Exchange:
    """An exchange is what was said and the last reply. The recording interrupted any before it.

    A model that leads is not interrupted, so the reply is all that it said.
    """

    heard: list[str] = field(default_factory=list)
    answer: str = ""
    pcm: bytearray = field(default_factory=bytearray)
    latency_s: float | None = None
    """From the end of the speech to the first audible sample of the reply."""
    dropped_ms: int = 0
    """How much of the call a model that leads was too slow to hear."""
    cut_short: bool = False
    """It was still talking when we hung up."""
    hung_up: bool = False
    """The agent ended the call."""


def speech_end(samples: Samples) -> int:
    """Where the last 20 ms that is within 25 dB of the loudest ends."""
    frames = np.pad(samples, (0, -len(samples) % _FRAME)).reshape(-1, _FRAME)
    power = np.square(frames).mean(axis=1)
    return int(np.flatnonzero(power >= power.max() / 10**2.5)[-1] + 1) * _FRAME


async def call(
    url: str,
    api_key: str | None,
    samples: Samples,
    voice_clip: Samples | None = None,
    model: str | None = None,
    voice_transcript: str = "",
) -> Exchange:
    """Raises `CallError`."""
    try:
        socket = await connect(
            route_url(url, "realtime", model),
            additional_headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            compression=None,
            max_size=None,
        )
    except (OSError, ValueError, WebSocketException) as error:
        raise unreachable(url, error) from error
    async with socket:
        try:
            session = await _open(socket, voice_clip, voice_transcript)
            if model and session.get("agent", model) != model:
                raise wrong_agent(model)
            kind = _ModelLedFileCaller if session.get("model_leads") else _FileCaller
            return await kind(socket, samples, transcribes=session.get("transcribes", True)).run()
        except ConnectionClosed as error:
            raise CallError(f"the server closed the connection: {error}") from error


async def _open(
    socket: ClientConnection, voice_clip: Samples | None, transcript: str
) -> dict[str, Any]:
    """Returns the session as the server first described it."""
    try:
        created = json.loads(await asyncio.wait_for(socket.recv(), _PATIENCE_S))
    except TimeoutError:
        raise CallError("the server never opened a session") from None
    if created["type"] == "error":
        raise CallError(created["error"]["message"])
    described: dict[str, Any] = created.get("session", {})
    detection = {"type": "server_vad", "create_response": True}
    heard = {"transcription": {"model": "whisper-1"}, "turn_detection": detection}
    session: dict[str, Any] = {"type": "realtime", "audio": {"input": heard}}
    if described.get("model_leads"):
        session["include"] = ["input_audio_buffer.dropped"]
    if voice_clip is not None:
        soundfile.write(file := io.BytesIO(), voice_clip, RATE_HZ, format="WAV", subtype="PCM_16")
        voice = {"audio": base64.b64encode(file.getvalue()).decode(), "transcript": transcript}
        session["audio"]["output"] = {"voice": voice}
    await socket.send(json.dumps({"type": "session.update", "session": session}))
    return described


class _FileCaller:
    """A `_FileCaller` sends the recording in real time, and waits until the reply has ended."""

    def __init__(self, socket: ClientConnection, samples: Samples, *, transcribes: bool) -> None:
        self._socket = socket
        self._transcribes = transcribes
        self._samples = samples
        self._exchange = Exchange()
        self._track = Track("", RATE_HZ)  # of the latest response
        self._started_at = time.monotonic()
        self._spoken_at = self._started_at + speech_end(samples) / RATE_HZ
        self._sent_at = self._started_at + len(samples) / RATE_HZ
        self._awaited: set[str] = set()  # turns without a transcript, responses without an end
        self._has_spoken = False

    async def run(self) -> Exchange:
        speaking = asyncio.create_task(self._speak())
        try:
            with contextlib.suppress(TimeoutError):
                while (wait_s := self._wait_s(time.monotonic())) > 0:
                    async with asyncio.timeout(wait_s):
                        self._note(json.loads(await self._socket.recv()))
        except ConnectionClosed as closed:
            if not is_hang_up(closed):
                raise
            self._exchange.hung_up = True
            return self._exchange
        finally:
            speaking.cancel()
        self._conclude()
        return self._exchange

    def _wait_s(self, now: float) -> float:
        """How long to wait for another event."""
        return max(0, self._sent_at - now) + (_PATIENCE_S if self._awaited else _SETTLE_S)

    def _conclude(self) -> None:
        if self._awaited:
            raise CallError(f"the server said nothing for {_PATIENCE_S} s")
        if not (any(self._exchange.heard) or self._has_spoken):
            raise CallError("the server heard no speech in the recording")

    async def _speak(self) -> None:
        """Send each frame when a microphone would have it, and then silence."""
        with contextlib.suppress(ConnectionClosed):
            for end in itertools.count(_FRAME, _FRAME):
                await asyncio.sleep(self._started_at + end / RATE_HZ - time.monotonic())
                pcm = to_pcm16(self._samples[end - _FRAME : end]).ljust(2 * _FRAME, b"\0")
                audio = base64.b64encode(pcm).decode()
                await self._socket.send(
                    json.dumps({"type": "input_audio_buffer.append", "audio": audio})
                )

    def _note(self, event: dict[str, Any]) -> None:
        exchange = self._exchange
        match event["type"].removeprefix("conversation.item.input_audio_"):
            case "input_audio_buffer.speech_started":
                self._awaited.add(event["item_id"])
            case "input_audio_buffer.committed" if not self._transcribes:
                self._awaited.discard(event["item_id"])
                self._has_spoken = True
            case "transcription.completed":
                self._awaited.discard(event["item_id"])
                exchange.heard.append(event["transcript"])
            case "response.created":
                self._awaited.add(event["response"]["id"])
                self._track = Track(event["response"]["id"], RATE_HZ)
                self._begin_reply()
            case "input_audio_buffer.dropped":
                exchange.dropped_ms += event["dropped_ms"]
            case "response.output_audio.delta":
                exchange.pcm += (pcm := base64.b64decode(event["delta"]))
                self._track.add(pcm, time.monotonic(), filler=bool(event.get("filler")))
                self._time_reply(pcm)
            case "response.output_audio_transcript.delta" | "response.output_text.delta":
                exchange.answer += event["delta"]
            case "response.done":
                response = event["response"]
                self._awaited.discard(response["id"])
                if response["status"] == "failed":
                    raise CallError(response["status_details"]["error"].get("message", "no reply"))
            case "error" | "transcription.failed":
                raise CallError(event["error"]["message"])

    def _begin_reply(self) -> None:
        self._exchange = Exchange(self._exchange.heard)

    def _time_reply(self, pcm: bytes) -> None:
        if self._exchange.latency_s is None and self._track.audible_at is not None:
            self._exchange.latency_s = self._track.audible_at - self._spoken_at


class _ModelLedFileCaller(_FileCaller):
    """This caller allows for a model that greets, talks over it, never begins or never stops."""

    _audible_until = -math.inf

    def _wait_s(self, now: float) -> float:
        if self._awaited:
            return self._sent_at + _ENDS_WITHIN_S - now
        if self._audible_until <= self._spoken_at:
            return self._sent_at + _BEGINS_WITHIN_S - now
        return min(super()._wait_s(now), self._sent_at + _ENDS_WITHIN_S - now)

    def _conclude(self) -> None:
        if not self._exchange.pcm:
            slow = ": it is slower than real time" if self._exchange.dropped_ms else ""
            raise CallError(f"the model said nothing in {_BEGINS_WITHIN_S} s{slow}")
        self._exchange.cut_short = bool(self._awaited)

    def _note(self, event: dict[str, Any]) -> None:
        # With a detector and no recogniser, no transcript would follow.
        if event["type"] != "input_audio_buffer.speech_started":
            super()._note(event)

    def _begin_reply(self) -> None:
        if self._exchange.answer:
            self._exchange.answer += " "

    def _time_reply(self, pcm: bytes) -> None:
        if sound := self._track.sound_of(pcm):
            first_at, last_at = sound
            if self._audible_until + BREATH_S < self._spoken_at < first_at:
                self._exchange.latency_s = first_at - self._spoken_at
            self._audible_until = last_at

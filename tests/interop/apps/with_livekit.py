"""A voice agent and a transcriber on LiveKit Agents, with audio in memory instead of a room."""

import asyncio
import contextlib
import logging
import time

from livekit import rtc
from livekit.agents import Agent, AgentSession, function_tool, stt
from livekit.agents.utils import http_context
from livekit.agents.voice import io
from livekit.plugins import nvidia, openai
from PIL import Image

from tests.interop.user import CAMERA_SIZE, RATE_HZ, running


class Microphone(io.AudioInput):
    def __init__(self, user):
        super().__init__(label="microphone")
        self._frames = user.microphone()

    async def __anext__(self):
        pcm = await anext(self._frames)
        return rtc.AudioFrame(pcm, RATE_HZ, 1, len(pcm) // 2)


class Camera(io.VideoInput):
    def __init__(self, user):
        super().__init__(label="camera")
        self._frames = user.camera()

    async def __anext__(self):
        pixels = Image.frombytes("RGB", CAMERA_SIZE, await anext(self._frames)).convert("RGBA")
        return rtc.VideoFrame(*CAMERA_SIZE, rtc.VideoBufferType.RGBA, pixels.tobytes())


class Speaker(io.AudioOutput):
    """Plays by the clock, and reports how far it got: that is where LiveKit truncates."""

    def __init__(self, user):
        capabilities = io.AudioOutputCapabilities(pause=False)
        super().__init__(label="speaker", capabilities=capabilities, sample_rate=RATE_HZ)
        self._user = user
        self._queued_s = 0
        self._ends_at = 0
        self._ending = None

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self._queued_s:
            self.on_playback_started(created_at=time.time())
        self._queued_s += frame.duration
        self._ends_at = max(self._ends_at, time.monotonic()) + frame.duration
        self._user.played += frame.data.tobytes()

    def flush(self):
        super().flush()
        if self._queued_s and not self._ending:
            self._ending = asyncio.get_running_loop().call_later(self._left_s(), self._end, False)

    def clear_buffer(self):
        if self._queued_s:
            self._end(True)

    def _left_s(self):
        return max(0, self._ends_at - time.monotonic())

    def _end(self, interrupted):
        if self._ending:
            self._ending.cancel()
        played_s = self._queued_s - self._left_s()
        self._queued_s, self._ends_at, self._ending = 0, 0, None
        self.on_playback_finished(playback_position=played_s, interrupted=interrupted)


class Screen(io.TextOutput):
    def __init__(self, user):
        super().__init__(label="screen", next_in_chain=None)
        self._user = user

    async def capture_text(self, text):
        self._user.captions += text

    def flush(self):
        pass


@contextlib.asynccontextmanager
async def conversation(address, user):
    @function_tool
    async def get_weather(city: str) -> str:
        """Get the weather in a city."""
        return user.weather(city)

    model = openai.realtime.RealtimeModel(api_key="unused", base_url=f"http://{address}/v1")
    async with _session(model, user, [get_weather] if user.has_tool else []) as session:
        choice = {"tool_choice": "required"} if user.forces_tool else {}
        session.generate_reply(user_input=user.opening, **choice)
        yield


@contextlib.asynccontextmanager
async def live_conversation(address, user):
    model = openai.realtime.GPTLiveModel(api_key="unused", base_url=f"http://{address}/v1")
    async with _session(model, user) as session:
        if user.opening:
            session.generate_reply(user_input=user.opening)
        yield


def moshi_conversation(address, user):
    model = nvidia.realtime.RealtimeModel(base_url=address, text_prompt=user.instructions, seed=1)
    # With its own detector LiveKit would ask for a reply, which the plugin cannot do.
    return _session(model, user, vad=None)


@contextlib.asynccontextmanager
async def _session(model, user, tools=(), **options):
    def note_transcript(event):
        if event.is_final:
            user.transcripts.append(event.transcript)

    agent = Agent(instructions=user.instructions, tools=list(tools))
    # By default LiveKit mutes the user for the first 3 s of speech, to train an echo canceller.
    async with (
        http_context.open(),
        AgentSession(llm=model, aec_warmup_duration=None, **options) as session,
    ):
        session.input.audio = Microphone(user)
        if user.colour:
            session.input.video = Camera(user)
        session.output.audio = Speaker(user)
        session.output.transcription = Screen(user)
        session.on("user_input_transcribed", note_transcript)
        session.on("error", lambda event: logging.error("LiveKit reported %r", event.error))
        await session.start(agent, record=False)
        yield session


@contextlib.asynccontextmanager
async def transcription(address, user, *, server_vad):
    async def send():
        async for frame in Microphone(user):
            stream.push_frame(frame)

    async def receive():
        async for event in stream:
            if event.type == stt.SpeechEventType.FINAL_TRANSCRIPT:
                user.transcripts.append(event.alternatives[0].text)

    # The plugin decides by the model's name whether it commits the turns itself.
    model = "gpt-4o-transcribe" if server_vad else "gpt-realtime-whisper"
    url = f"http://{address}/v1"
    async with (
        http_context.open(),
        openai.STT(api_key="unused", base_url=url, model=model, use_realtime=True) as recogniser,
        recogniser.stream() as stream,
        running(send(), receive()),
    ):
        yield

"""A voice agent and a transcriber on Pipecat, with a transport that lives in memory."""

import asyncio
import contextlib
import logging

from loguru import logger
from pipecat.audio.utils import create_stream_resampler
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import (
    InputAudioRawFrame,
    InputImageRawFrame,
    LLMRunFrame,
    TranscriptionFrame,
    TTSTextFrame,
)
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.audio.vad_processor import VADProcessor
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.live.llm import OpenAILiveLLMService
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.stt import OpenAIRealtimeSTTService
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

from tests.interop.user import BYTES_PER_S, CAMERA_SIZE, RATE_HZ, running

# Pipecat logs through loguru. The tests watch `logging`.
logger.remove()
logger.add(
    lambda line: logging.getLogger("pipecat").log(line.record["level"].no, line), level="WARNING"
)


class Microphone(BaseInputTransport):
    def __init__(self):
        super().__init__(TransportParams(audio_in_enabled=True, video_in_enabled=True))

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def record(self, user):
        resampler = create_stream_resampler()
        async for frame in user.microphone():
            if pcm := await resampler.resample(frame, RATE_HZ, self.sample_rate):
                await self.push_audio_frame(InputAudioRawFrame(pcm, self.sample_rate, 1))

    async def film(self, user):
        async for pixels in user.camera():
            await self.push_video_frame(InputImageRawFrame(pixels, CAMERA_SIZE, "RGB"))


class Speaker(BaseOutputTransport):
    def __init__(self, user):
        super().__init__(TransportParams(audio_out_enabled=True))
        self._user = user

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_audio_frame(self, frame):
        self._user.played += frame.audio
        await asyncio.sleep(len(frame.audio) / BYTES_PER_S)
        return True


class Screen(FrameProcessor):
    def __init__(self, user):
        super().__init__()
        self._user = user

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        match frame:
            case TranscriptionFrame():
                self._user.transcripts.append(frame.text)
            case TTSTextFrame():
                self._user.captions += frame.text
        await self.push_frame(frame, direction)


@contextlib.asynccontextmanager
async def conversation(address, user):
    async def get_weather(params: FunctionCallParams, city: str):
        """Get the weather in a city.

        Args:
            city: The name of the city.
        """
        if user.forces_tool:  # the choice is the session's, and would force a call for ever
            await llm.send_client_event(
                events.SessionUpdateEvent(session=events.SessionProperties(tool_choice="auto"))
            )
        await params.result_callback(user.weather(city))

    heard = events.AudioInput(transcription=events.InputAudioTranscription())
    llm = OpenAIRealtimeLLMService(
        api_key="unused",
        base_url=f"ws://{address}/v1/realtime",
        settings=OpenAIRealtimeLLMService.Settings(
            system_instruction=user.instructions,
            session_properties=events.SessionProperties(
                audio=events.AudioConfiguration(input=heard),
                tool_choice="required" if user.forces_tool else None,
            ),
        ),
    )
    context = LLMContext([{"role": "user", "content": user.opening}])
    if user.has_tool:
        context.set_tools([get_weather])
    async with _talking(llm, context, user):
        yield


@contextlib.asynccontextmanager
async def live_conversation(address, user):
    llm = OpenAILiveLLMService(
        api_key="unused",
        base_url=f"ws://{address}/v1/live/sessions",
        settings=OpenAILiveLLMService.Settings(system_instruction=user.instructions),
    )
    started = asyncio.Event()
    llm.add_event_handler("on_session_started", lambda *_: started.set())
    # A last message from the developer is how Pipecat asks the model to speak first.
    opening = [{"role": "developer", "content": user.opening}] if user.opening else []
    async with _talking(llm, LLMContext(opening), user) as worker:
        await asyncio.wait_for(started.wait(), 60)
        yield
        finished = asyncio.Event()
        worker.add_event_handler("on_pipeline_finished", lambda *_: finished.set())
        await worker.stop_when_done()
        await asyncio.wait_for(finished.wait(), 60)


@contextlib.asynccontextmanager
async def _talking(llm, context, user):
    asked, answered = LLMContextAggregatorPair(context)
    # Transcripts travel up from the model, and captions down.
    processors = asked, Screen(user), llm, Speaker(user), Screen(user), answered
    async with _pipeline(user, *processors) as worker:
        await worker.queue_frame(LLMRunFrame())
        yield worker


@contextlib.asynccontextmanager
async def transcription(address, user, *, server_vad):
    url = f"ws://{address}/v1/realtime"
    if server_vad:
        detection = {"type": "server_vad"}
        stages = [
            OpenAIRealtimeSTTService(api_key="unused", base_url=url, turn_detection=detection)
        ]
    else:
        vad = VADProcessor(vad_analyzer=SileroVADAnalyzer())
        stages = [vad, OpenAIRealtimeSTTService(api_key="unused", base_url=url)]
    async with _pipeline(user, *stages, Screen(user)):
        yield


@contextlib.asynccontextmanager
async def _pipeline(user, *processors):
    microphone = Microphone()
    worker = PipelineWorker(
        Pipeline([microphone, *processors]),
        params=PipelineParams(enable_metrics=True, enable_usage_metrics=True),
        enable_tracing=False,
    )
    started = asyncio.Event()
    worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    run = asyncio.create_task(runner.run())
    try:
        await asyncio.wait_for(started.wait(), 60)
        async with running(microphone.record(user), microphone.film(user)):
            yield worker
    finally:
        await runner.cancel()
        await run

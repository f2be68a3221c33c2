"""This is the peer's Pipecat server. The peer's own Python runs it, so it imports nothing of ours.

It speaks as much of the Realtime protocol as `duplex load` needs.
"""

import argparse
import base64
import functools
import json
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import faster_whisper.transcribe
import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, WebSocket
from loguru import logger
from pipecat.audio.utils import create_stream_resampler
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.audio.vad.vad_analyzer import VADParams
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.serializers.base_serializer import FrameSerializer
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.piper.tts import PiperTTSService
from pipecat.services.whisper.stt import WhisperSTTService
from pipecat.transports.websocket.fastapi import FastAPIWebsocketParams, FastAPIWebsocketTransport
from pipecat.turns.user_stop import SpeechTimeoutUserTurnStopStrategy
from pipecat.turns.user_turn_strategies import UserTurnStrategies
from pipecat.utils.text.simple_text_aggregator import SimpleTextAggregator
from pipecat.workers.runner import WorkerRunner
from piper import PiperConfig, PiperVoice

WIRE_HZ, MODEL_HZ = 24000, 16000


def shorten_whisper_window() -> None:
    """Read the speech and 4 s more, and at least 8 s, in place of 30 s. There is no setting."""
    pad = faster_whisper.transcribe.pad_or_trim

    def pad_less(mel: np.ndarray) -> np.ndarray:
        return pad(mel, min(3000, max(800, mel.shape[-1] // 2 * 2 + 400)))

    faster_whisper.transcribe.pad_or_trim = pad_less


def share_whisper(folder: Path, threads: int) -> None:
    """Give all calls one warm model, which decodes greedily and only once."""
    workers = max(1, os.cpu_count() // threads)
    model = faster_whisper.WhisperModel(
        str(folder), "cpu", compute_type="int8", cpu_threads=threads, num_workers=workers
    )
    model.transcribe = functools.partial(
        model.transcribe,
        beam_size=1,
        temperature=0,
        without_timestamps=True,
        condition_on_previous_text=False,
        max_new_tokens=48,
    )
    list(model.transcribe(np.zeros(MODEL_HZ, np.float32), language="en")[0])
    WhisperSTTService._load = lambda service: setattr(service, "_model", model)


def share_voice(path: Path, threads: int) -> None:
    """Give all calls one warm voice, whose threads do not spin while idle."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    config = PiperConfig.from_dict(json.loads(Path(f"{path}.json").read_text()))
    voice = PiperVoice(onnxruntime.InferenceSession(path, options), config)
    list(voice.synthesize("Hello there."))
    PiperVoice.load = lambda *_, **__: voice


class Clauses(SimpleTextAggregator):
    """`Clauses` cuts a reply at spaces: after 12 characters at first, then after ever more."""

    _limit = _FIRST_LIMIT = 12

    async def aggregate(self, text: str) -> AsyncIterator[object]:
        is_due = len(self._text) >= self._limit or self._text.endswith(tuple(".,!?;:"))
        if is_due and text[:1].isspace():
            clause = self.text
            self._limit += 2 * len(self._text)
            self._text = ""
            yield clause
        self._text += text

    async def reset(self) -> None:
        self._text, self._limit = "", self._FIRST_LIMIT

    handle_interruption = reset


class RealtimeAudio(FrameSerializer):
    """`RealtimeAudio` carries the audio both ways."""

    def __init__(self) -> None:
        super().__init__()
        self._resampler = create_stream_resampler(quality="LQ")

    async def serialize(self, frame: frames.Frame) -> str | None:
        if not isinstance(frame, frames.OutputAudioRawFrame):
            return None
        delta = base64.b64encode(frame.audio).decode()
        return json.dumps({"type": "response.output_audio.delta", "delta": delta})

    async def deserialize(self, data: str) -> frames.Frame | None:
        event = json.loads(data)
        if event["type"] != "input_audio_buffer.append":
            return None
        audio = await self._resampler.resample(base64.b64decode(event["audio"]), WIRE_HZ, MODEL_HZ)
        return frames.InputAudioRawFrame(audio, MODEL_HZ, 1) if audio else None


class RealtimeEvents(FrameProcessor):
    """`RealtimeEvents` follows the output, and reports each reply's start, words and end."""

    def __init__(self, socket: WebSocket) -> None:
        super().__init__(enable_direct_mode=True)
        self._socket = socket
        self._response: dict[str, str] | None = None

    async def process_frame(self, frame: frames.Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        match frame:
            case frames.LLMFullResponseStartFrame():
                self._response = {"id": str(frame.id)}
                await self._send("response.created", response=self._response)
            case frames.TTSTextFrame():
                await self._send("response.output_audio_transcript.delta", delta=f" {frame.text}")
            case frames.LLMFullResponseEndFrame():
                await self._end("completed")
            case frames.InterruptionFrame():
                await self._send("input_audio_buffer.speech_started")
                await self._end("cancelled")
        await self.push_frame(frame, direction)

    async def _end(self, status: str) -> None:
        response, self._response = self._response, None
        if response:
            await self._send("response.done", response=response | {"status": status})

    async def _send(self, kind: str, **fields: object) -> None:
        await self._socket.send_json({"type": kind} | fields)


def turn_taking(silence_ms: int) -> LLMUserAggregatorParams:
    """Recognition starts 200 ms into a pause, so that it overlaps the rest of the window."""
    rest = SpeechTimeoutUserTurnStopStrategy(user_speech_timeout=silence_ms / 1000 - 0.2)
    return LLMUserAggregatorParams(
        vad_analyzer=SileroVADAnalyzer(params=VADParams(stop_secs=0.2, min_volume=0)),
        user_turn_strategies=UserTurnStrategies(stop=[rest]),
        user_turn_stop_timeout=60,
    )


async def converse(socket: WebSocket, options: argparse.Namespace) -> None:
    await socket.accept()
    await socket.send_json({"type": "session.created"})
    session = (await socket.receive_json())["session"]
    silence_ms = session["audio"]["input"]["turn_detection"]["silence_duration_ms"]
    user, assistant = LLMContextAggregatorPair(
        LLMContext([{"role": "system", "content": session["instructions"]}]),
        user_params=turn_taking(silence_ms),
    )
    wire = FastAPIWebsocketParams(
        audio_in_enabled=True, audio_out_enabled=True, serializer=RealtimeAudio()
    )
    transport = FastAPIWebsocketTransport(socket, wire)
    # The long timeouts keep a busy machine from ending a turn or a reply that is only late.
    stt = WhisperSTTService(
        ttfs_p99_latency=30,
        trailing_silence_secs=0,
        settings=WhisperSTTService.Settings(model=options.whisper.name, no_speech_prob=0.6),
    )
    llm = OpenAILLMService(
        api_key="none",
        base_url=options.llm_url,
        settings=OpenAILLMService.Settings(model="llm", max_tokens=session["max_output_tokens"]),
    )
    tts = PiperTTSService(
        download_dir=options.voice.parent,
        stop_frame_timeout_s=60,
        settings=PiperTTSService.Settings(voice=options.voice.stem),
    )
    if options.tuned:
        tts._text_aggregator = Clauses()
    output, events = transport.output(), RealtimeEvents(socket)
    worker = PipelineWorker(
        Pipeline([transport.input(), stt, user, llm, tts, output, events, assistant]),
        params=PipelineParams(audio_in_sample_rate=MODEL_HZ, audio_out_sample_rate=WIRE_HZ),
        enable_rtvi=False,
    )

    @worker.event_handler("on_pipeline_started")
    async def open_session(*_: object) -> None:
        if options.tuned:  # at twice the pace of playing, the caller builds up a lead
            output._send_interval /= 2
        await socket.send_json({"type": "session.updated"})

    @transport.event_handler("on_client_disconnected")
    async def close_session(*_: object) -> None:
        await worker.cancel()

    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    await runner.run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--llm-url", required=True)
    parser.add_argument("--whisper", type=Path, required=True)
    parser.add_argument("--voice", type=Path, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--tuned", action="store_true")
    options = parser.parse_args()

    logger.remove()
    logger.add(sys.stderr, level="WARNING")
    onnxruntime.disable_telemetry_events()
    if options.tuned:
        shorten_whisper_window()
    share_whisper(options.whisper, options.threads)
    share_voice(options.voice, options.threads)

    app = FastAPI()
    app.get("/health")(lambda: "ready")

    @app.websocket("/v1/realtime")
    async def call(socket: WebSocket) -> None:
        await converse(socket, options)

    uvicorn.run(
        app, host="127.0.0.1", port=options.port, log_level="warning", ws_per_message_deflate=False
    )


if __name__ == "__main__":
    main()

"""The `sherpa-onnx` stage runs a transducer, which recognises speech as it arrives."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from duplex.audio.formats import from_pcm16
from duplex.stage.contract import BatchStageConfig, Count, Job, StageError
from duplex.stage.extras import install_advice
from duplex.stage.payloads import LISTEN_RATE_HZ, Thresholds, Transcript, Utterance
from duplex_stages.asr.spoken_language import language_code
from duplex_stages.hub import ModelFiles
from duplex_stages.sleep.stage import SleepingStage

# A session may follow a turn and a sound over a reply at once.
_MAX_STREAMS_PER_SESSION = 2
_PAUSE_BYTES = 2 * LISTEN_RATE_HZ // 4


class SherpaOnnxConfig(BatchStageConfig, frozen=True, kw_only=True):
    """A `SherpaOnnxConfig` holds the keys of a `sherpa-onnx` stage."""

    model: str = "csukuangfj/sherpa-onnx-streaming-zipformer-en-2023-06-26"
    encoder: str = "encoder-epoch-99-avg-1-chunk-16-left-128.int8.onnx"
    decoder: str = "decoder-epoch-99-avg-1-chunk-16-left-128.onnx"
    joiner: str = "joiner-epoch-99-avg-1-chunk-16-left-128.int8.onnx"
    tokens: str = "tokens.txt"
    threads: Count = 1
    # Transcripts are labelled with this language. Use "auto" for a model that knows several.
    language: str = "en"
    # The silence that pushes the last words out. It must cover the model's chunk and look-ahead.
    flush_ms: Annotated[int, Meta(ge=0, le=5000)] = 660
    # A transducer writes nothing for most noises, so by default every word is believed.
    min_confidence: Annotated[float, Meta(ge=0, le=1)] = 0.0


@dataclass(eq=False)
class TransducerStream:
    """A `TransducerStream` is the model's state for the speech from one `start`."""

    online: Any
    fed_bytes: int = 0
    is_finishing: bool = False
    """A final utterance is being decoded, so it must be given nothing more."""


@dataclass
class FedUtterance:
    """A `FedUtterance` is an utterance whose audio has all been given to a stream."""

    stream: TransducerStream
    partial: bool


class SherpaOnnxStage(SleepingStage[FedUtterance]):
    """A `SherpaOnnxStage` decodes one chunk of each job per step, so no long job delays another."""

    Config = SherpaOnnxConfig
    takes = (Utterance,)
    gives = (Transcript,)
    streams = True

    @classmethod
    def pull(cls, config: SherpaOnnxConfig) -> Sequence[Path]:
        files = ModelFiles(config.model)
        names = config.tokens, config.encoder, config.decoder, config.joiner
        return [files.get(name) for name in names]

    def __init__(self, config: SherpaOnnxConfig) -> None:
        try:
            import sherpa_onnx
        except ImportError as error:
            raise StageError(f"sherpa-onnx is missing: {install_advice('sherpa-onnx')}") from error
        paths = map(str, self.pull(config))
        try:
            self._model = sherpa_onnx.OnlineRecognizer.from_transducer(
                *paths, num_threads=config.threads, temperature_scale=1.0
            )
        except (RuntimeError, ValueError) as error:
            raise StageError(f'cannot load "{config.model}" as a transducer: {error}') from error
        self._flush = np.zeros(config.flush_ms * LISTEN_RATE_HZ // 1000, np.float32)
        self._language = None if config.language == "auto" else language_code(config.language)
        level = config.min_confidence
        self._thresholds = Thresholds(word=level, phrase=level, unhinted_word=level)
        self._streams: dict[
            int, dict[int, TransducerStream]
        ] = {}  # by session and start, oldest first
        warming = self._model.create_stream()
        warming.accept_waveform(LISTEN_RATE_HZ, np.zeros(2 * LISTEN_RATE_HZ, np.float32))
        while self._model.is_ready(warming):
            self._model.decode_stream(warming)

    def open(self, job: Job[FedUtterance]) -> FedUtterance:
        """A final utterance leaves its stream open, since the caller may yet go on.

        To the model, the silence that flushed it is then a longer pause.
        """
        utterance: Utterance = job.inbox.popleft()
        stream = self._stream_for(job.session, utterance)
        if new := utterance.pcm[stream.fed_bytes :]:
            stream.online.accept_waveform(LISTEN_RATE_HZ, from_pcm16(new))
            stream.fed_bytes = len(utterance.pcm)
        if not utterance.partial:
            stream.online.accept_waveform(LISTEN_RATE_HZ, self._flush)
        stream.is_finishing = not utterance.partial
        return FedUtterance(stream, utterance.partial)

    def is_ready(self, job: Job[FedUtterance]) -> bool:
        return True

    def step(self, jobs: Sequence[Job[FedUtterance]]) -> None:
        streams = {job.state.stream for job in jobs}
        if ready := [each.online for each in streams if self._model.is_ready(each.online)]:
            self._model.decode_streams(ready)
        for job in jobs:
            if not self._model.is_ready(job.state.stream.online):
                job.emit(self._transcript(job.state.stream))
                job.finish()

    def close(self, job: Job[FedUtterance]) -> None:
        if not job.state.partial:
            job.state.stream.is_finishing = False

    def leave(self, session: int) -> None:
        self._streams.pop(session, None)

    def _stream_for(self, session: int, utterance: Utterance) -> TransducerStream:
        # A barge-in probe ends in the middle of a word, where silence would spoil the stream.
        if utterance.start < 0 or utterance.glance:
            return TransducerStream(self._model.create_stream())
        streams = self._streams.setdefault(session, {})
        stream = streams.pop(utterance.start, None)
        # A partial may have run a little way into the pause at which a final utterance stops.
        max_bytes = len(utterance.pcm) + _PAUSE_BYTES
        if not stream or stream.is_finishing or stream.fed_bytes > max_bytes:
            stream = TransducerStream(self._model.create_stream())
        streams[utterance.start] = stream
        if len(streams) > _MAX_STREAMS_PER_SESSION:
            del streams[next(iter(streams))]
        return stream

    def _transcript(self, stream: TransducerStream) -> Transcript:
        text: str = self._model.get_result(stream.online)
        logprobs = self._model.ys_probs(stream.online)
        return Transcript(
            text.capitalize() if text.isupper() else text,  # many models write only capitals
            math.exp(statistics.fmean(logprobs)) if logprobs else 1.0,
            language=self._language if text else None,
            thresholds=self._thresholds,
        )

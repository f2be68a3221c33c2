"""The `whisper` stage: the words of an utterance of any length."""

import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import numpy as np
import structlog
from msgspec import Meta
from msgspec.structs import replace

from duplex.audio.formats import Samples, from_pcm16
from duplex.pipeline.payloads import LISTEN_RATE_HZ, Transcript, Utterance
from duplex.pipeline.stage import BatchStage, BatchStageConfig, Count, Job, StageError
from stages.options import Device, DType
from stages.threads import background_thread

if TYPE_CHECKING:
    pass

_LONGEST_PIECE = 26 * LISTEN_RATE_HZ  # leaves the default padding inside Whisper's 30 s
_SHORTEST_PIECE = 16 * LISTEN_RATE_HZ
_CUT_FRAME = LISTEN_RATE_HZ // 5
# On a CPU, longer speech takes so long that other callers must not have to wait for its step.
_MAX_FOREGROUND = 15 * LISTEN_RATE_HZ
_POLL_S = 0.02
FULL_WINDOW_S = 30
# The shortest window with which each model was measured not to repeat itself.
_MIN_WINDOWS_S = {"openai/whisper-base": 8}


class WhisperConfig(BatchStageConfig, frozen=True, kw_only=True):
    model: str = "openai/whisper-base"
    device: Device = "cpu"
    dtype: DType = "float32"
    quantization: Literal["none", "int8"] = "int8"
    threads: Count = 2
    # A CPU gains little from a batch, and its first caller would wait for its last.
    batch_size: Count = 1
    language: str = "auto"
    # The decoder sees the speech and this much silence, not the 30 s that it was trained on.
    # With less, whisper-base starts to repeat itself.
    padding_s: Annotated[float, Meta(ge=0, le=30)] = 4.0
    # By default a model gets all 30 s, unless it was measured with less. whisper-tiny needs them.
    min_window_s: Annotated[float, Meta(ge=1, le=30)] | None = None

    @property
    def shortest_window_s(self) -> float:
        return self.min_window_s or _MIN_WINDOWS_S.get(self.model, FULL_WINDOW_S)

    @property
    def compute_type(self) -> str:
        """As CTranslate2 names it."""
        return self.dtype if self.quantization == "none" else f"int8_{self.dtype}"


class Clip(NamedTuple):
    """At most 30 s of speech, and its language's token, or None to detect that."""

    samples: Samples
    language: str | None
    glance: bool = False
    hint: str = ""


@dataclass
class Dictation:
    """The clips of an utterance that are still to be read."""

    clips: deque[Clip]
    in_background: bool
    pending: "Future[Transcript] | None" = None


def split_at_pauses(samples: Samples) -> list[Samples]:
    """Cut long speech into pieces that Whisper can read, each at the quietest moment in reach."""
    pieces = []
    while len(samples) > _LONGEST_PIECE:
        # Stop short of the end: a scrap left over would be misheard.
        reach = min(_LONGEST_PIECE, len(samples) - 2 * LISTEN_RATE_HZ) // _CUT_FRAME * _CUT_FRAME
        frames = samples[_SHORTEST_PIECE:reach].reshape(-1, _CUT_FRAME)
        cut = _SHORTEST_PIECE + int((np.square(frames).sum(axis=1).argmin() + 0.5) * _CUT_FRAME)
        pieces.append(samples[:cut])
        samples = samples[cut:]
    pieces.append(samples)
    return pieces


class WhisperStage(BatchStage[Dictation]):
    Config = WhisperConfig
    takes = (Utterance,)
    gives = (Transcript,)

    @classmethod
    def pull(cls, config: WhisperConfig) -> Sequence[Path]:
        from stages.cascade.whisper_conversion import WhisperSources

        return WhisperSources(config.model, config.compute_type, repair=True).paths

    def __init__(self, config: WhisperConfig) -> None:
        from stages.cascade.whisper import Whisper

        self._whisper = Whisper(config)
        self._language = self._whisper.language_token(config.language)
        self._warned_sessions: set[int] = set()
        self._config = config
        self._background = background_thread()
        self._background_whisper: Whisper | None = None
        self._pending: set[Future[Transcript]] = set()
        for alone in {True, config.lanes == 1}:
            self._whisper.use_threads(alone=alone)
            self._whisper.transcribe([Clip(np.zeros(LISTEN_RATE_HZ, np.float32), self._language)])

    def open(self, job: Job[Dictation]) -> Dictation:
        utterance: Utterance = job.inbox.popleft()
        language = self._language
        if utterance.language:
            language = self._hinted_language(utterance.language, job.session)
        pieces = split_at_pauses(from_pcm16(utterance.pcm))
        clips = deque(Clip(piece, language, utterance.glance, utterance.hint) for piece in pieces)
        is_long = len(utterance.pcm) // 2 > _MAX_FOREGROUND
        return Dictation(clips, in_background=is_long and self._config.device == "cpu")

    def close(self, job: Job[Dictation]) -> None:
        if pending := job.state.pending:
            pending.cancel()
            self._pending.discard(pending)

    def is_ready(self, job: Job[Dictation]) -> bool:
        return job.state.pending is None or job.state.pending.done()

    def wake_at(self) -> float:
        return time.monotonic() + _POLL_S if self._pending else math.inf

    def step(self, jobs: Sequence[Job[Dictation]]) -> None:
        for job in jobs:
            if job.state.in_background:
                self._step_in_background(job)
        if jobs := [job for job in jobs if not job.state.in_background]:
            self._whisper.use_threads(alone=self.alone)
            clips = [job.state.clips.popleft() for job in jobs]
            for job, transcript in zip(jobs, self._whisper.transcribe(clips), strict=True):
                job.emit(transcript)
                if not job.state.clips:
                    job.finish()

    def _step_in_background(self, job: Job[Dictation]) -> None:
        """Hand over the clip that has been read, and begin on the next."""
        dictation = job.state
        if pending := dictation.pending:
            self._pending.discard(pending)
            job.emit(pending.result())
        if dictation.clips:
            dictation.pending = self._background.submit(self._read_aside, dictation.clips.popleft())
            self._pending.add(dictation.pending)
        else:
            job.finish()

    def _read_aside(self, clip: Clip) -> Transcript:
        """The model is loaded in the background thread, so that its own threads give way too."""
        from stages.cascade.whisper import Whisper

        if self._background_whisper is None:
            self._background_whisper = Whisper(replace(self._config, lanes=1))
        return self._background_whisper.transcribe([clip])[0]

    def leave(self, session: int) -> None:
        self._warned_sessions.discard(session)

    def _hinted_language(self, hint: str, session: int) -> str | None:
        """A session's language is only a hint: if the model does not know it, it detects one."""
        try:
            return self._whisper.language_token(hint)
        except StageError:
            if session not in self._warned_sessions:
                self._warned_sessions.add(session)
                structlog.get_logger().warning("unknown language is ignored", language=hint)
            return None

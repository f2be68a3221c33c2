"""The `whisper` stage transcribes an utterance of any length."""

import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import structlog

from duplex.audio.formats import from_pcm16
from duplex.stage.contract import Job, StageError
from duplex.stage.payloads import LISTEN_RATE_HZ, Transcript, Utterance
from duplex_stages.asr.spoken_language import LanguagePrior, language_code
from duplex_stages.asr.whisper.clips import Clip, EarlierSpeech, split_at_pauses
from duplex_stages.asr.whisper.config import WhisperConfig
from duplex_stages.ort.silero import SileroSources
from duplex_stages.sleep.stage import SleepingStage
from duplex_stages.threads import background_thread

if TYPE_CHECKING:
    from duplex_stages.asr.whisper.engines.onnx_runtime import Runs

# On a CPU, longer speech takes so long that other callers must not have to wait for its step.
_MAX_FOREGROUND = 15 * LISTEN_RATE_HZ
_POLL_S = 0.02


@dataclass(eq=False)
class ClipQueue:
    """A `ClipQueue` holds the clips of an utterance that are still to be transcribed."""

    clips: deque[Clip]
    in_background: bool
    partial: bool
    pending: "Future[Transcript] | None" = None
    runs: "Runs | None" = None
    """These are the pending clip's, so that it can be stopped."""
    language: str | None = None

    def next_clip(self) -> Clip:
        """A clip is expected to be in the language of the one before it."""
        clip = self.clips.popleft()
        return clip._replace(prior=clip.prior._replace(last=self.language or clip.prior.last))


class WhisperStage(SleepingStage[ClipQueue]):
    """A `WhisperStage` on a CPU gives partial and long utterances to a low-priority thread."""

    Config = WhisperConfig
    takes = (Utterance,)
    gives = (Transcript,)

    @classmethod
    def pull(cls, config: WhisperConfig) -> Sequence[Path]:
        from duplex_stages.asr.whisper.engines.sources import WhisperSources

        sources = [WhisperSources(each, repair=True) for each in config.for_each_model()]
        return [*(path for each in sources for path in each.paths), *SileroSources().paths]

    def __init__(self, config: WhisperConfig) -> None:
        # The engines are imported late, because the server imports every stage's module.
        from duplex_stages.asr.whisper.recogniser import Recogniser

        self._config = config
        self._recogniser = Recogniser(config)
        self._known = self._recogniser.languages
        if config.language != "auto" and language_code(config.language) not in self._known:
            known = " ".join(sorted(self._known))
            raise StageError(f"language {config.language[:40]!r} is not auto or one of: {known}")
        self._warned_sessions: set[int] = set()
        self._background = background_thread()
        self._in_background: set[ClipQueue] = set()
        self._submitted: list[Future[Transcript]] = []
        self._recogniser.warm(Clip(np.zeros(LISTEN_RATE_HZ, np.float32)))

    def open(self, job: Job[ClipQueue]) -> ClipQueue:
        utterance: Utterance = job.inbox.popleft()
        named = self._known_codes([utterance.language or self._config.language], job.session)
        last = language_code(utterance.last_language or "")
        allowed = self._known_codes(utterance.languages, job.session)
        prior = LanguagePrior(allowed, last if last in self._known else None)
        language = named[0] if named else None
        clips = deque(
            Clip(piece, language, prior, utterance.glance, utterance.partial, utterance.hint)
            for piece in split_at_pauses(from_pcm16(utterance.pcm))
        )
        if utterance.earlier_pcm:
            earlier = EarlierSpeech(from_pcm16(utterance.earlier_pcm), utterance.earlier_text)
            clips[0] = clips[0]._replace(earlier=earlier)
        is_long = len(utterance.pcm) // 2 > _MAX_FOREGROUND
        can_wait = utterance.partial or utterance.bulk or is_long
        queue = ClipQueue(clips, can_wait and self._config.runs_on_onnx, utterance.partial)
        if queue.in_background:
            self._in_background.add(queue)
        return queue

    def close(self, job: Job[ClipQueue]) -> None:
        self._in_background.discard(job.state)
        if pending := job.state.pending:
            pending.cancel()
        if runs := job.state.runs:
            runs.stop()

    def is_ready(self, job: Job[ClipQueue]) -> bool:
        if pending := job.state.pending:
            return pending.done()
        return not self._must_wait(job.state)

    def wake_at(self) -> float:
        return time.monotonic() + _POLL_S if self._in_background else math.inf

    def step(self, jobs: Sequence[Job[ClipQueue]]) -> None:
        for job in jobs:
            if job.state.in_background:
                self._step_in_background(job)
        if jobs := [job for job in jobs if not job.state.in_background]:
            self._recogniser.use_threads(alone=self.alone)
            clips = [job.state.next_clip() for job in jobs]
            for job, transcript in zip(jobs, self._recogniser.transcribe(clips), strict=True):
                self._emit(job, transcript)
        if self._in_background:
            # The model's own threads have no low priority, so background work gets few of them.
            self._recogniser.use_threads(alone=False)

    def leave(self, session: int) -> None:
        self._warned_sessions.discard(session)

    def _emit(self, job: Job[ClipQueue], transcript: Transcript) -> None:
        job.state.language = transcript.language or job.state.language
        job.emit(transcript)
        if not job.state.clips:
            self._in_background.discard(job.state)
            job.finish()

    def _must_wait(self, queue: ClipQueue) -> bool:
        """A partial never queues for the thread, so a final one waits behind one at most."""
        if not (queue.partial and queue.in_background):
            return False
        is_busy = not all(future.done() for future in self._submitted)
        return is_busy or not all(each.partial for each in self._in_background)

    def _step_in_background(self, job: Job[ClipQueue]) -> None:
        """Hand over the clip that has been transcribed, and begin on the next."""
        from duplex_stages.asr.whisper.engines.onnx_runtime import Runs

        queue = job.state
        if pending := queue.pending:
            queue.pending = None
            self._emit(job, pending.result())
        if queue.clips and not self._must_wait(queue):
            queue.runs = runs = Runs()
            queue.pending = self._background.submit(self._transcribe, queue.next_clip(), runs)
            running = [future for future in self._submitted if not future.done()]
            self._submitted = [*running, queue.pending]

    def _transcribe(self, clip: Clip, runs: "Runs") -> Transcript:
        with runs.in_this_thread():
            return self._recogniser.transcribe([clip])[0]

    def _known_codes(self, tags: Sequence[str], session: int) -> tuple[str, ...]:
        """A session's languages are only hints: one that the model does not know is left out."""
        codes = [language_code(tag) for tag in tags if tag != "auto"]
        if (unknown := set(codes) - self._known) and session not in self._warned_sessions:
            self._warned_sessions.add(session)
            structlog.get_logger().warning("unknown language is ignored", language=min(unknown))
        return tuple(dict.fromkeys(code for code in codes if code in self._known))

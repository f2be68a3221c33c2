"""These jobs examine a stretch of the input buffer: for its words, or for its ending."""

from enum import Enum, auto
from typing import NamedTuple

from duplex.pipeline.chunks import End
from duplex.pipeline.priority import Priority, Urgency
from duplex.session.context import Context, JobHandle
from duplex.session.events import PartialTranscript
from duplex.session.listening.input_buffer import SAMPLES_PER_MS, InputBuffer
from duplex.stage.payloads import (
    LISTEN_RATE_HZ,
    Completeness,
    Pause,
    Payload,
    Thresholds,
    Transcript,
    Utterance,
)

# Each pass transcribes the speech again from its start. Past this, that start moves up, so that the
# cost of a pass does not grow with the turn.
_MAX_PASS_SAMPLES = 10 * LISTEN_RATE_HZ
_STREAM_EVERY_MS = 200  # so that a streaming recogniser has little left to read as the turn ends


class Purpose(Enum):
    """The `Purpose` of a transcription sets how soon and how carefully it is made."""

    FINAL = auto()
    SPECULATION = auto()
    """Its words are final unless the caller goes on."""
    BARGE_IN = auto()
    """It is of a whole sound over a reply."""
    PROBE = auto()
    """It is a barge-in probe, of the first words of such a sound while that goes on."""
    PARTIAL = auto()


_PRIORITIES = {
    Purpose.SPECULATION: Priority.SPECULATIVE,
    Purpose.BARGE_IN: Priority.BARGE_IN,
    Purpose.PROBE: Priority.BARGE_IN,
    Purpose.PARTIAL: Priority.IDLE,
}


class Expectation(NamedTuple):
    """An `Expectation` helps the recogniser with a short sound. See `Utterance` for its parts."""

    hint: str = ""
    probe_hint: str = ""
    """A probe hears only the start of a word, which a hint of letters would make a letter of."""
    earlier_pcm: bytes = b""
    earlier_text: str = ""
    known_text: str = ""
    """These words stand if the recogniser now finds none, as it may behind a cough."""


class Transcription(JobHandle):
    """A `Transcription` is the words in some samples. It is the core's one way to a recogniser."""

    def __init__(
        self,
        context: Context,
        buffer: InputBuffer,
        samples: range,
        purpose: Purpose = Purpose.FINAL,
        *,
        expectation: Expectation | None = None,
        opening: bytes = b"",
        voiced_ms: float = 0,
    ) -> None:
        """The `opening` is audio that is no longer in the buffer, and goes before the samples."""
        super().__init__(context)
        pcm = opening + buffer.read(samples.start, samples.stop)
        self.audio_ms = len(pcm) // 2 // SAMPLES_PER_MS
        self.voiced_ms = voiced_ms
        """How long the sound had lasted."""
        self.pcm = pcm if context.config.abilities.hears else b""
        """For a language model that hears the speech itself."""
        self.text = self.discarded = ""
        self.confidence, self.no_speech, self.thresholds = 1.0, 0.0, Thresholds()
        self.language: str | None = None
        expected = expectation or Expectation()
        self._known_text = expected.known_text
        self._priority = _PRIORITIES.get(purpose, Priority.INTERACTIVE)
        if not context.config.abilities.transcribes:
            self.take(End())
            return
        settings = context.settings
        is_probe = purpose is Purpose.PROBE
        utterance = Utterance(
            pcm,
            settings.language,
            glance=is_probe,
            hint=settings.transcription_hint(expected.probe_hint if is_probe else expected.hint),
            partial=purpose is Purpose.PARTIAL,
            start=samples.start if buffer.is_live and not opening else -1,
            languages=settings.languages,
            last_language=context.spoken_language,
            bulk=context.is_flooding,
            earlier_pcm=b"" if is_probe else expected.earlier_pcm,
            earlier_text="" if is_probe else expected.earlier_text,
        )
        urgency = Urgency(context.now, self._priority)
        self._start(utterance, urgency, samples=samples if buffer.is_live else None)

    def hurry(self) -> None:
        reserve_s = self._context.reserve_s
        if self._priority.slack_s(reserve_s) > reserve_s:
            self._priority = Priority.INTERACTIVE
        self._steer(Urgency(self.started_at, self._priority))

    def _on_output(self, payload: Payload) -> None:
        assert isinstance(payload, Transcript)
        self.text = f"{self.text} {payload.text}".strip() or self._known_text
        self.confidence, self.no_speech = payload.confidence, payload.no_speech
        self.discarded = f"{self.discarded} {payload.discarded}".strip()
        self.thresholds = payload.thresholds
        self.language = payload.language or self.language
        # Long speech comes in pieces, and each waits its turn behind other callers.
        self._steer(Urgency(self._context.now, self._priority))


class EndOfTurnJob(JobHandle):
    """An `EndOfTurnJob` asks if the speaker sounds finished. If it fails, it has no say."""

    def __init__(self, context: Context, buffer: InputBuffer, samples: range) -> None:
        super().__init__(context)
        self.sounds_finished: bool | None = None
        pause = Pause(buffer.read(samples.start, samples.stop))
        self._start(pause, Urgency(context.now, Priority.INTERACTIVE), samples=samples)

    def _on_output(self, payload: Payload) -> None:
        assert isinstance(payload, Completeness)
        self.sounds_finished = payload.probability >= payload.threshold


class Partials:
    """`Partials` transcribes a turn again and again. A busy server does so less often."""

    def __init__(self, context: Context, buffer: InputBuffer, start: int) -> None:
        self._context = context
        self._buffer = buffer
        self._onset = self._start = self._read_until = start
        self._settled: list[str] = []
        self._pass: Transcription | None = None

    def follow(self, item_id: str, voiced_until: int) -> None:
        if self._pass and self._pass.done:
            self._show(item_id, self._pass.text.split())
            self._pass = None
        config, settings = self._context.config, self._context.settings
        every_ms = settings.partial_every_ms
        spoken_ms = (voiced_until - self._onset) / SAMPLES_PER_MS
        if config.abilities.streams:
            every_ms = _STREAM_EVERY_MS
        elif not config.turns.partials or spoken_ms < settings.partial_after_ms:
            return
        due = every_ms and voiced_until - self._read_until >= every_ms * SAMPLES_PER_MS
        if due and not self._pass:
            self._read_until = voiced_until
            samples = range(self._start, voiced_until)
            self._pass = Transcription(self._context, self._buffer, samples, Purpose.PARTIAL)

    def stop(self) -> None:
        if self._pass:
            self._pass.stop()
            self._pass = None

    def _show(self, item_id: str, heard: list[str]) -> None:
        words = self._settled + heard[:-1]  # the last may have been cut in two
        config = self._context.config
        if words and self._context.settings.partial_every_ms and config.turns.partials:
            self._context.emit(PartialTranscript(item_id, " ".join(words)))
        if self._read_until - self._start >= _MAX_PASS_SAMPLES and not config.abilities.streams:
            self._settled += heard
            self._start = self._read_until

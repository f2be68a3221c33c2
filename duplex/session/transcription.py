"""The jobs that examine a stretch of the tape. Their owners look at them after every input."""

from duplex.pipeline.chunks import End
from duplex.pipeline.pace import Pace
from duplex.pipeline.payloads import Completeness, Pause, Payload, Transcript, Utterance
from duplex.session.effects import Context, Work
from duplex.session.tape import SAMPLES_PER_MS


class Transcription(Work):
    """The words, maybe none. By default the caller is waiting for them."""

    def __init__(
        self,
        context: Context,
        pcm: bytes,
        *,
        yields_s: float | None = None,
        glance: bool = False,
        hint: str = "",
    ) -> None:
        super().__init__(context)
        self.audio_ms = len(pcm) // 2 // SAMPLES_PER_MS
        self.pcm = pcm if context.config.abilities.hears else b""
        """For a language model that hears the speech itself."""
        self.text = ""
        self.confidence, self.no_speech = 1.0, 0.0
        settings = context.settings
        # A recogniser that has to shorten the hint keeps its end.
        hints = settings.transcription_prompt, ", ".join(settings.keywords), hint
        self.language: str | None = None
        hint = " ".join(filter(None, hints))
        last = context.spoken_language
        utterance = Utterance(pcm, settings.language, glance, hint, last_language=last)
        self._yields_s = context.reserve_s if yields_s is None else yields_s
        if context.config.abilities.transcribes:
            self._start(utterance, Pace(context.now, self._yields_s))
        else:
            self.take(End())

    def hurry(self) -> None:
        self._yields_s = min(self._yields_s, self._context.reserve_s)
        self._steer(Pace(self.started_at, self._yields_s))

    def _on_output(self, payload: Payload) -> None:
        assert isinstance(payload, Transcript)
        self.text = f"{self.text} {payload.text}".strip()
        self.confidence, self.no_speech = payload.confidence, payload.no_speech
        self.language = payload.language or self.language
        # Long speech comes in pieces, and each waits its turn behind other callers.
        self._steer(Pace(self._context.now, self._yields_s))


class Judgement(Work):
    """Whether the speaker sounds finished. A judge that fails raises no objection."""

    def __init__(self, context: Context, pcm: bytes) -> None:
        super().__init__(context)
        self.sounds_finished = True
        self._start(Pause(pcm), Pace(context.now, context.reserve_s))

    def _on_output(self, payload: Payload) -> None:
        assert isinstance(payload, Completeness)
        self.sounds_finished = payload.probability >= 0.5

"""The job that finds the words in a stretch of the tape."""

from collections.abc import Callable

from duplex.pipeline.payloads import Payload, Transcript, Utterance
from duplex.pipeline.stage import EndReason
from duplex.session.effects import Context, Work
from duplex.session.tape import SAMPLES_PER_MS


class Transcription(Work):
    """When it is done, `error` says why it failed or `text` has the words, maybe none."""

    def __init__(
        self, context: Context, pcm: bytes, on_done: Callable[["Transcription"], None]
    ) -> None:
        super().__init__(context)
        self.audio_ms = len(pcm) // 2 // SAMPLES_PER_MS
        self.text = ""
        self.error: str | None = None
        self._on_done = on_done
        self._start(Utterance(pcm, context.settings.language))

    def on_output(self, payload: Payload) -> None:
        assert isinstance(payload, Transcript)
        self.text += payload.text

    def on_end(self, reason: EndReason) -> None:
        self._on_done(self)

    def on_failure(self, message: str) -> None:
        self.error = message
        self._on_done(self)

"""Stock phrases keep the line alive while a spoken reply is slow, or when it fails."""

import math

from duplex.config.schema import Settings
from duplex.session.context import Context
from duplex.session.languages.choice import session_tag
from duplex.session.languages.stock_phrases import Phrase, stand_in, stock_phrase
from duplex.session.speaking.generation import Generation
from duplex.stage.payloads import Say, Speech

# A synthesiser that has made no sound of a phrase by then may be the very thing that is wrong.
_TIMEOUT_S = 1.5


class Filler:
    """The `Filler` voices one stock phrase at a time.

    If the session's own phrase and voice cannot be had, it asks for those of the config. The server
    keeps that audio from its start, so it comes even when every stage is down.
    """

    def __init__(self, context: Context, settings: Settings) -> None:
        self._context = context
        self._settings = settings
        self._is_on = settings.speak and not context.model_leads
        self._job: Generation | None = None
        self.is_active = False
        self._fallback: Say | None = None
        self._times_held = 0

    @property
    def wake_at(self) -> float:
        """When to give up on a phrase that has not begun."""
        job = self._job
        return job.started_at + _TIMEOUT_S if job and job.first_output_at is None else math.inf

    @property
    def holding_after_s(self) -> float:
        """How long a silence must be to get the holding phrase. It is twice that for a repeat."""
        if not (self._is_on and self._own("holding_phrase")):
            return math.inf
        return self._settings.holding_after_ms / 1000 * (2 if self._times_held else 1)

    def say(self, phrase: Phrase) -> None:
        self._times_held += phrase == "holding_phrase"
        if self._is_on and (own := self._own(phrase)):
            cached = stand_in(self._context.config, phrase, own.voice.language)
            self._fallback = cached if cached != own else None
            self._start(own)

    def take(self) -> list[Speech]:
        """Return the speech that has come since the last call."""
        if (job := self._job) is None:
            return []
        speech = [output for output in job.outputs if isinstance(output, Speech)]
        job.outputs.clear()
        if job.done or self._context.now >= self.wake_at:
            fallback, self._fallback = self._fallback, None
            self.stop()
            if fallback and job.first_output_at is None:
                self._start(fallback)
        return speech

    def stop(self) -> None:
        if self._job:
            self._job.stop()
            self._job, self.is_active = None, False

    def _own(self, phrase: Phrase) -> Say | None:
        context, settings = self._context, self._settings
        tag = session_tag(settings, context.spoken_language)
        return stock_phrase(context.config, settings, phrase, tag, context.clone)

    def _start(self, say: Say) -> None:
        self._job = Generation(self._context, say, speculative=False, since=self._context.now)
        self.is_active = True

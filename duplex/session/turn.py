"""A stretch of the caller's speech, and what has been found out about it so far."""

import math

from duplex.pipeline.pace import GUESS_S, INTERRUPTION_S
from duplex.pipeline.payloads import LISTEN_RATE_HZ
from duplex.session import words
from duplex.session.captions import Captions
from duplex.session.echo import Echo
from duplex.session.effects import Context
from duplex.session.tape import SAMPLES_PER_MS, Tape
from duplex.session.transcription import Judgement, Transcription

_LONGEST_GLANCE = 2 * LISTEN_RATE_HZ
_LONGEST_HINTED = LISTEN_RATE_HZ


class Turn:
    """Positions are on the tape. Near the agent's own speech, a sound has no id until confirmed."""

    def __init__(
        self, context: Context, tape: Tape, onset: int, *, over_reply: bool, may_be_echo: bool
    ) -> None:
        self._context = context
        self._tape = tape
        self.item_id: str | None = None
        self.start = tape.start  # with its pre-roll
        self.onset = onset
        self.voiced_until = onset
        self.voiced_at = context.now
        self.reading: Transcription | None = None
        """Of all the speech so far. It is dropped if the caller goes on."""
        self._judgement: Judgement | None = None
        self._glance: Transcription | None = None
        self._glanced_until = onset
        self._captions = Captions(context, tape, self.start)
        self._compared = False
        self._weighed: Transcription | None = None
        self.deferred = False
        """It takes the floor as soon as the reply, which cannot be interrupted, is over."""
        self._may_be_echo = may_be_echo
        self.over_reply = over_reply
        self.wordless_ms = 0.0
        """How much of the sound has been looked at without finding that it interrupts."""

    @property
    def is_read(self) -> bool:
        return bool(
            self.reading and self.reading.done and (not self._judgement or self._judgement.done)
        )

    def voice(self, until: int) -> None:
        self.voiced_until = until
        self.voiced_at = self._context.now - (self._tape.end - until) / LISTEN_RATE_HZ
        self._drop_reading()

    def caption(self) -> None:
        if self.item_id and not self.reading:
            self._captions.follow(self.item_id, self.voiced_until)

    def read(
        self, position: int, *, speculative: bool = False, judged: bool = False
    ) -> Transcription:
        """Transcribe the speech. The range is the same wherever in the pause this is called."""
        if self.reading is None:
            self._captions.stop()
            tail = self._context.config.turns.look_after_ms * SAMPLES_PER_MS
            pcm = self._tape.read(self.start, min(position, self.voiced_until + tail))
            yields_s = GUESS_S if speculative else None if self.item_id else INTERRUPTION_S
            self.reading = Transcription(self._context, pcm, yields_s=yields_s, hint=self._hint())
            self._judgement = Judgement(self._context, pcm) if judged else None
        return self.reading

    def take_reading(self, position: int) -> Transcription:
        """End the turn, and hand over its transcription, begun now if need be."""
        if self.reading and self.reading.error:
            self._drop_reading()
        reading, self.reading = self.read(position), None
        reading.hurry()
        self.drop()
        return reading

    def drop(self) -> None:
        self._drop_reading()
        self._captions.stop()
        self.stop_glancing()

    def stop_glancing(self) -> None:
        if self._glance:
            self._glance.stop()

    def patience_ms(self) -> float:
        settings, config = self._context.settings, self._context.config.turns
        if settings.turn_detection != "semantic" or not self._context.config.abilities.transcribes:
            return settings.silence_ms
        if not (self.reading and self.is_read):
            return math.inf
        sounds_finished = not self._judgement or self._judgement.sounds_finished
        return words.patience_ms(self.reading, settings, config, sounds_finished=sounds_finished)

    def is_meant(self, echo: Echo, *, any_word: bool) -> bool | None:
        """Whether this sound takes the floor, or None if it is too soon to say.

        Echo never does. Over a reply it needs real words, or if `any_word`, even a "yeah".
        """
        config = self._context.config.turns
        interval_ms = config.glance_ms / 2 if self._glance else config.glance_ms
        unglanced_ms = (self.voiced_until - self._glanced_until) / SAMPLES_PER_MS
        glance_due = not self.reading and unglanced_ms >= interval_ms
        if not self._compared and (glance_due or self.reading):
            self._compared = True
            if self._may_be_echo and echo.explains(self._latest(self.onset)):
                return False
            if not self.over_reply:
                return True
        if not self._context.config.abilities.transcribes:
            return (self.voiced_until - self.onset >= config.barge_in_ms * SAMPLES_PER_MS) or None

        if heard := next(
            (each for each in (self.reading, self._glance) if each and each.done), None
        ):
            whole, is_news, self._weighed = heard is self.reading, heard is not self._weighed, heard
            if heard.error and whole:
                return True  # to talk on over someone is worse than to stop for a cough
            may_quote_us = self._may_be_echo and is_news and heard.text
            if may_quote_us and echo.explains(self._latest(self.onset), heard.text):
                return False
            if is_news and words.interrupts(heard, config, whole=whole):
                return True
            if whole and any_word and words.is_clear(heard):
                return True

        if self._glance and self._glance.done:
            self.wordless_ms = (self._glanced_until - self.onset) / SAMPLES_PER_MS
        if glance_due and (not self._glance or self._glance.done):
            self._glanced_until = self.voiced_until
            pcm = self._latest(self.start)
            self._glance = Transcription(
                self._context, pcm, yields_s=INTERRUPTION_S, glance=True, hint=self._hint()
            )
        return None

    def _latest(self, start: int) -> bytes:
        return self._tape.read(max(start, self.voiced_until - _LONGEST_GLANCE), self.voiced_until)

    def _hint(self) -> str:
        """Only for a few words over a reply: it makes the recogniser see them in noise too."""
        short = self.voiced_until - self.onset < _LONGEST_HINTED
        return self._context.config.turns.interruption_hint if self.over_reply and short else ""

    def _drop_reading(self) -> None:
        for work in (self.reading, self._judgement):
            if work:
                work.stop()
        self.reading = self._judgement = None

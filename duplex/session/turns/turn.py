"""A turn in progress is a stretch of the caller's speech, with what is known of it so far."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from duplex.session.context import Context
from duplex.session.events import Role
from duplex.session.languages.language import is_spelled, words_of
from duplex.session.listening.echo import Echo
from duplex.session.listening.input_buffer import SAMPLES_PER_MS, InputBuffer
from duplex.session.listening.transcription import (
    EndOfTurnJob,
    Expectation,
    Partials,
    Purpose,
    Transcription,
)
from duplex.session.speaking.generation import Generation
from duplex.session.speaking.response import Response
from duplex.session.turns import barge_in, end_of_turn
from duplex.session.turns.continuation import Continuation
from duplex.session.turns.overheard import OverheardSound
from duplex.stage.payloads import LISTEN_RATE_HZ

_MAX_PROBE_SAMPLES = 2 * LISTEN_RATE_HZ
_MIN_LATE_MS = 128  # between the probes of a long noise, which would otherwise fill a core
_MIN_COMPARED_MS = 256  # less of a sound does not show that it is no echo
_MAX_HINTED_SAMPLES = LISTEN_RATE_HZ


@dataclass(eq=False)
class Turn:
    """A `Turn` is the sound being followed. Its positions are in the input buffer.

    Near the agent's own speech, it has no id until it is known to take the floor.
    """

    _context: Context
    _buffer: InputBuffer
    onset: int
    over: Response | None
    """It was said over this reply, if it might stop that reply."""
    continuation: Continuation | None
    may_be_echo: bool
    expectation: Expectation
    """The recogniser is told to expect this of a short sound."""

    def __post_init__(self) -> None:
        self.item_id: str | None = None
        self.start = self._buffer.start  # with its pre-roll
        self.voiced_until = self._probed_until = self.onset
        self.voiced_at = self._context.now
        self.opening = b""
        """These sounds came before `start`, and have proved to be part of it."""
        self.transcription: Transcription | None = None
        """This covers all the speech so far. It is dropped if the caller goes on."""
        self._end_of_turn: EndOfTurnJob | None = None
        self._reasons: dict[bool | None, end_of_turn.Reason] = {}  # cached, by `may_end`
        self._probe: Transcription | None = None
        self._partials = Partials(self._context, self._buffer, self.start)
        self._compared = self._began_as_symbol = False
        self._examined: Transcription | None = None
        self.deferred = False
        """It takes the floor as soon as the reply, which cannot be interrupted, is over."""
        self.over_ms = self.over.played_ms if self.over else 0.0
        """So much of the reply had been played."""
        self.wordless_ms = 0.0
        """So much of the sound has been probed without finding that it interrupts."""

    @property
    def is_transcribed(self) -> bool:
        is_judged = not self._end_of_turn or self._end_of_turn.done
        return bool(self.transcription and self.transcription.done and is_judged)

    @property
    def latest_words(self) -> str:
        return self._examined.text if self._examined else ""

    @property
    def pcm(self) -> bytes:
        return self.opening + self._buffer.read(self.start, self.voiced_until)

    def open_with(self, sounds: Sequence[OverheardSound]) -> None:
        """Transcribe it again, with these earlier sounds at its start."""
        self.opening = b"".join(sound.pcm for sound in sounds)
        language, words = self._context.language, self.latest_words
        hint = (is_spelled(words) and language.spelling_hint) or language.hint_after(words)
        self.expectation = Expectation(hint, known_text=words)
        self._drop_transcription()

    def voice(self, until: int) -> None:
        self.voiced_until = until
        self.voiced_at = self._context.now - (self._buffer.end - until) / LISTEN_RATE_HZ
        self._drop_transcription()

    def report_partials(self) -> None:
        if self.item_id and not self.transcription:
            self._partials.follow(self.item_id, self.voiced_until)

    def transcribe(
        self, position: int, *, speculative: bool = False, judged: bool = False
    ) -> Transcription:
        """Transcribe the speech. The range is the same wherever in the pause this is called."""
        if self.transcription is None:
            self._partials.stop()
            tail = self._context.config.turns.look_after_ms * SAMPLES_PER_MS
            samples = range(self.start, min(position, self.voiced_until + tail))
            purpose = Purpose.FINAL if self.item_id else Purpose.BARGE_IN
            self.transcription = self._start_job(
                samples, Purpose.SPECULATION if speculative else purpose
            )
            if judged:
                self._end_of_turn = EndOfTurnJob(self._context, self._buffer, samples)
        return self.transcription

    def take_transcription(self, position: int) -> Transcription:
        """End the turn, and hand over its transcription, begun now if need be."""
        if self.transcription and self.transcription.error:
            self._drop_transcription()
        transcription, self.transcription = self.transcribe(position), None
        transcription.hurry()
        self.drop()
        return transcription

    def drop(self) -> None:
        self._drop_transcription()
        self._partials.stop()
        self.stop_probing()

    def stop_probing(self) -> None:
        if self._probe:
            self._probe.stop()

    def required_pause_ms(
        self, speculation: Generation | None, last_words: Callable[[Role], str]
    ) -> float:
        """How long the pause must be to end the turn. This is asked for every frame of a pause."""
        context, heard = self._context, self.transcription
        settings, able = context.settings, context.config.abilities
        if settings.turn_detection != "semantic" or not able.transcribes:
            return settings.silence_ms
        if not (heard and self.is_transcribed):
            return math.inf

        def wait_ms(*verdicts: bool | None) -> float:
            given = [verdict for verdict in verdicts if verdict is not None]
            may_end = all(given) if given else None
            if may_end not in self._reasons:
                self._reasons[may_end] = end_of_turn.reason_to_wait(
                    heard, context.language, may_end=may_end, said_before=last_words("assistant")
                )
            return end_of_turn.wait_ms(self._reasons[may_end], settings)

        by_sound = self._end_of_turn.sounds_finished if self._end_of_turn else None
        by_words = speculation.may_end if speculation else None
        if able.judges_words and speculation and by_words is None and not speculation.done:
            # The verdict comes before the answer's first token, so waiting for it delays no answer.
            bounded_ms = min(wait_ms(False), end_of_turn.wait_ms("doubtful", settings))
            return max(wait_ms(by_sound), bounded_ms)
        return wait_ms(by_sound, by_words)

    def takes_floor(self, echo: Echo, *, any_word: bool) -> bool | None:
        """Whether this sound takes the floor, or None if it is too soon to say.

        Echo never does. Over a reply it needs real words, or if `any_word`, even a "yeah".
        """
        config = self._context.config.turns
        # Most sentences show themselves just after the first probe, so the next come sooner.
        is_early = self._probed_until - self.onset < 2 * config.glance_ms * SAMPLES_PER_MS
        later_ms = config.glance_ms / 4 if is_early else max(config.glance_ms / 2, _MIN_LATE_MS)
        interval_ms = later_ms if self._probe else config.glance_ms
        unprobed_ms = (self.voiced_until - self._probed_until) / SAMPLES_PER_MS
        probe_due = not self.transcription and unprobed_ms >= interval_ms
        voiced_ms = (self.voiced_until - self.onset) / SAMPLES_PER_MS
        is_long = voiced_ms >= max(config.glance_ms, _MIN_COMPARED_MS)
        if not self._compared and (is_long or self.transcription):
            self._compared = True
            if self.may_be_echo and echo.explains(self._latest_pcm()):
                return False
            if not self.over:
                return True
        if not (self.over or self._compared):
            return None
        if not self._context.config.abilities.transcribes:
            return (voiced_ms >= config.barge_in_ms) or None

        done = (each for each in (self.transcription, self._probe) if each and each.done)
        if heard := next(done, None):
            whole, is_news = heard is self.transcription, heard is not self._examined
            self._examined = heard
            if heard.error and whole:
                return True  # to talk on over someone is worse than to stop for a cough
            may_quote_us = self.may_be_echo and is_news and heard.text
            if may_quote_us and echo.explains(self._latest_pcm(), heard.text):
                return False
            if is_news and (whole or not self._is_too_soon(heard)):
                is_meant = barge_in.interrupts(heard, self._context.language, whole=whole)
                if is_meant or self._goes_on(heard, whole=whole):
                    return True
            if whole and any_word and barge_in.is_clear(heard):
                return True

        if self._probe and self._probe.done:
            self.wordless_ms = (self._probed_until - self.onset) / SAMPLES_PER_MS
        if probe_due and (not self._probe or self._probe.done):
            self._probed_until = self.voiced_until
            start = max(self.start, self.voiced_until - _MAX_PROBE_SAMPLES)
            self._probe = self._start_job(range(start, self.voiced_until), Purpose.PROBE)
        return None

    def _latest_pcm(self) -> bytes:
        start = max(self.onset, self.voiced_until - _MAX_PROBE_SAMPLES)
        return self._buffer.read(start, self.voiced_until)

    def _is_too_soon(self, probe: Transcription) -> bool:
        """Whether a lone word must be heard to its end, as it began like a digit or a letter.

        Prompted with digits, a probe takes half of "wait" for "one", and half of "nine" for "no".
        """
        if self.continuation is Continuation.BROKEN_OFF:
            self._began_as_symbol |= barge_in.is_symbols(probe.text, self._context.language)
        return self._began_as_symbol and len(words_of(probe.text)) == 1

    def _goes_on(self, heard: Transcription, *, whole: bool) -> bool:
        """Whether this is the rest of the last turn, which needs less proof than a barge-in."""
        language = self._context.language
        is_meant = bool(barge_in.meant_words(heard.text, language))
        is_dictated = whole and barge_in.is_dictated(heard, language)
        match self.continuation:
            case Continuation.BROKEN_OFF:
                return is_meant or is_dictated
            case Continuation.JUST_BEGUN:
                return is_meant and whole
            case Continuation.RECENT:
                return is_meant and is_dictated
        return False

    def _start_job(self, samples: range, purpose: Purpose) -> Transcription:
        """A hint is only for a few words, as it is also heard where it is not."""
        voiced = self.voiced_until - self.onset
        return Transcription(
            self._context,
            self._buffer,
            samples,
            purpose,
            expectation=self.expectation if voiced < _MAX_HINTED_SAMPLES else None,
            opening=self.opening,
            voiced_ms=voiced / SAMPLES_PER_MS,
        )

    def _drop_transcription(self) -> None:
        for job in (self.transcription, self._end_of_turn):
            if job:
                job.stop()
        self.transcription = self._end_of_turn = None
        self._reasons.clear()

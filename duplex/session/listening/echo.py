"""Echo detection tells the agent's own voice in the microphone from the caller's."""

import itertools
import math

import numpy as np

from duplex.audio.formats import from_pcm16
from duplex.session.languages.language import words_of
from duplex.session.listening.echo_path import (
    FRAME_S,
    MAX_COMPARED_S,
    MAX_DELAY_S,
    EchoPath,
    Powers,
    band_powers,
    find_delay,
    played_powers,
)
from duplex.session.listening.echo_removal import EchoRemover
from duplex.session.listening.input_buffer import Frame
from duplex.session.listening.loudspeaker import Loudspeaker
from duplex.stage.payloads import LISTEN_RATE_HZ

_FRAME = round(FRAME_S * LISTEN_RATE_HZ)
_MIN_COMPARED = 12 * _FRAME
_MEMORY_BYTES = 2 * 2 * LISTEN_RATE_HZ
_TAIL_S = 0.4
# An echo later than this would have shown itself during any reply of some length.
_USUAL_DELAY_S = 0.5
# How alike the waveforms must be: by themselves, and if the words are the agent's too.
_MIN_LIKENESS = 0.45
_MIN_QUOTED_LIKENESS = 0.33
# Speech that is let through is compared with what was played after each so much of it.
_COMPARE_EVERY_S = 0.25
# A sound is the caller's if this many of its frames are more than echo.
_MIN_CALLER_FRAMES = 3
# Until an echo's path is known, they must also hold this share of its power.
_MAX_UNEXPLAINED = 0.7
# Input that arrives this much later than it has been doing has had a gap, and not only jitter.
_MAX_JITTER_S = 0.2
_MAX_DRIFT = 0.002


class Echo:
    """The `Echo` detector finds the echo's path, and then the frames that are only echo."""

    def __init__(self, speaker: Loudspeaker) -> None:
        self._speaker = speaker
        self._remover = EchoRemover(speaker)
        self._reply_number = 0
        self._path: EchoPath | None = None
        self._met_lately = False
        self._input_began_at = math.inf  # on the server's clock
        self._heard = bytearray()  # the latest input, as it came
        self._heard_until = 0  # in the input buffer, like the next
        self._passed_until = 0
        self.found_until = 0
        """The speech that was let through up to here has since been found to be echo."""
        self._uncompared_s = 0.0

    def is_possible(self, now: float) -> bool:
        if self._path:
            delay_s = max(self._path.delay_s, _USUAL_DELAY_S)
        else:
            delay_s = _USUAL_DELAY_S if self._speaker.reply_s > 2 * MAX_DELAY_S else MAX_DELAY_S
        return now < self._speaker.silent_from + delay_s + _TAIL_S

    def masks(self, frame: Frame, now: float) -> bool:
        """Return whether a frame is only echo, and have echo removed. Every frame must be shown."""
        self._follow_clock(frame, now)
        if self._reply_number != self._speaker.reply_number:
            self._follow_replies()
        if not self.is_possible(now):
            return False
        self._remember(frame)
        if path := self._path:
            is_echo, played_at = self._covers_latest(path), self._time_of(frame.end) - path.delay_s
            self._remover.take(frame, self._heard, played_at, is_echo=is_echo)
            if is_echo:
                self._met_lately |= frame.is_speech
                return True
        if frame.is_speech:
            self._passed_until = frame.end
            self._uncompared_s += (frame.end - frame.start) / LISTEN_RATE_HZ
            if self._uncompared_s >= _COMPARE_EVERY_S and not frame.is_taken:
                self._is_echo(_MIN_COMPARED, _MIN_LIKENESS)
        return False

    def explains(self, pcm: bytes, text: str = "") -> bool:
        """Return whether the sound that was let through last is echo. `text` is its transcript."""
        quotes_us = _quotes(text, self._speaker.said)
        return self._is_echo(len(pcm) // 2, _MIN_QUOTED_LIKENESS if quotes_us else _MIN_LIKENESS)

    def _follow_clock(self, frame: Frame, now: float) -> None:
        """Tie the input to the clock by the audio that arrives soonest, with least jitter."""
        began_at = now - frame.buffer.end / LISTEN_RATE_HZ
        drifted = self._input_began_at + _MAX_DRIFT * (frame.end - frame.start) / LISTEN_RATE_HZ
        is_jitter = drifted < began_at <= drifted + _MAX_JITTER_S
        self._input_began_at = drifted if is_jitter else began_at

    def _follow_replies(self) -> None:
        """A long reply that had no echo shows that the caller has put on headphones."""
        speaker = self._speaker
        if not self._met_lately and speaker.previous_reply_s > MAX_DELAY_S:
            self._path = None
        self._reply_number, self._met_lately = speaker.reply_number, False

    def _time_of(self, position: int) -> float:
        return self._input_began_at + position / LISTEN_RATE_HZ

    def _remember(self, frame: Frame) -> None:
        if frame.start != self._heard_until:
            self._heard.clear()
        self._heard += frame.pcm
        self._heard_until = frame.end
        del self._heard[:-_MEMORY_BYTES]

    def _covers_latest(self, path: EchoPath) -> bool:
        if len(self._heard) < 2 * _FRAME:
            return False
        heard = band_powers(from_pcm16(self._heard[-2 * _FRAME :]))
        start = self._time_of(self._heard_until - _FRAME) - path.delay_s
        [played] = played_powers(self._speaker, start, 1)
        path.follow_noise(heard)
        if is_covered := bool(path.covers(heard, played)):
            path.learn(heard, played)
        return is_covered

    def _is_echo(self, size: int, min_likeness: float) -> bool:
        """Compare so many of the samples let through last with what was played, and learn."""
        self._uncompared_s = 0.0
        samples = from_pcm16(self._heard)
        until = max(0, len(samples) - (self._heard_until - self._passed_until))
        # A short sound is compared with what surrounds it, since a moment of anything can match.
        end = min(len(samples), until + max(0, _MIN_COMPARED // 2 - size))
        count = min(max(size, _MIN_COMPARED), end, round(MAX_COMPARED_S * LISTEN_RATE_HZ)) // _FRAME
        if not (until and count):
            return False
        start = self._time_of(self._heard_until - len(samples) + end - count * _FRAME)
        sound = samples[end - count * _FRAME : end]
        delay_s, likeness = find_delay(self._speaker, sound, start)
        if likeness < min_likeness:
            return False
        heard = band_powers(sound.reshape(count, _FRAME))
        played = played_powers(self._speaker, start - delay_s, count)
        if not self._path and _is_repetition(heard, played):
            return False
        path = self._path or EchoPath(delay_s, heard, played)
        powers = heard.sum(axis=1)
        is_covered = path.covers(heard, played * path.growth(heard, played))
        stands_out = ~is_covered & (powers > powers.max() / 30)
        if np.count_nonzero(stands_out) >= _MIN_CALLER_FRAMES and (
            self._path or powers[stands_out].sum() > _MAX_UNEXPLAINED * powers.sum()
        ):
            return False
        for each in zip(heard[~stands_out], played[~stands_out], strict=True):
            path.learn(*each)
        self._path, path.delay_s, self._met_lately = path, delay_s, True
        if delay_s <= _USUAL_DELAY_S:  # a later match may be a caller who repeats our words
            self.found_until = self._passed_until
        return True


def _is_repetition(heard: Powers, played: Powers) -> bool:
    """Return whether a sound is as loud as ours, yet lacks what was played just before it."""
    ours, theirs = played.sum(axis=1), heard.sum(axis=1)
    onset = int(np.argmax(theirs > theirs.max() / 100))
    missed = np.count_nonzero(ours[:onset] > ours.max() / 4)
    return bool(missed > 2 and theirs.max() > ours.max() / 3)


def _quotes(text: str, said: str) -> bool:
    """Return whether half the pairs of words are ours. "$5" may come back as "five dollars"."""
    ours = set(itertools.pairwise(words_of(said)))
    pairs = [pair in ours for pair in itertools.pairwise(words_of(text))]
    return any(pairs) and 2 * sum(pairs) >= len(pairs) - 2 * any(map(str.isdigit, said))

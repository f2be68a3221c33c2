"""When audio that arrives in chunks would be heard, worked out without playing it."""

import math

import numpy as np

from duplex.audio.formats import Samples, from_pcm16

AUDIBLE = 0.02  # of full scale: -34 dB
BREATH_S = 0.3  # sounds that are closer than this are one stretch of talk


def audible_span(samples: Samples) -> range:
    """From the first audible sample to the last. Empty if there is none."""
    audible = np.flatnonzero(np.abs(samples) > AUDIBLE)
    return range(audible[0], audible[-1] + 1) if len(audible) else range(0)


class Playhead:
    """One reply in a player with no buffer of its own: a chunk plays as soon as it can."""

    def __init__(self, rate_hz: int) -> None:
        self.audible_at: float | None = None
        """When the first audible sample plays. That may be yet to come."""
        self.ends_at = -math.inf
        """When the audio so far runs out, leaving aside a pause that is still on."""
        self.length_s = 0.0
        self.gaps_s: list[float] = []
        """Each time that it has run dry since `audible_at`, and then had more to play."""
        self._rate_hz = rate_hz
        self._paused_at = math.inf

    @property
    def paused(self) -> bool:
        return self._paused_at < math.inf

    @property
    def silent_at(self) -> float:
        return min(self.ends_at, self._paused_at)

    def played_s(self, now: float) -> float:
        return max(0, self.length_s - max(0, self.ends_at - min(now, self._paused_at)))

    def queue_behind(self, busy_until: float) -> None:
        self.ends_at = max(self.ends_at, busy_until)

    def add(self, pcm16: bytes, now: float, *, filler: bool = False) -> None:
        """A `filler`, such as a holding phrase, takes its time but is not the reply's start."""
        starts_at = max(min(now, self._paused_at), self.ends_at)
        if self.audible_at is None:
            if not filler and (span := audible_span(from_pcm16(pcm16))):
                self.audible_at = starts_at + span.start / self._rate_hz
        elif starts_at > self.ends_at:
            self.gaps_s.append(starts_at - self.ends_at)
        chunk_s = len(pcm16) / 2 / self._rate_hz
        self.length_s += chunk_s
        self.ends_at = starts_at + chunk_s

    def sound_of(self, pcm16: bytes) -> tuple[float, float] | None:
        """When the audible part of the chunk just added starts and ends, if it has one."""
        if not (span := audible_span(from_pcm16(pcm16))):
            return None
        starts_at = self.ends_at - len(pcm16) / 2 / self._rate_hz
        return starts_at + span.start / self._rate_hz, starts_at + span.stop / self._rate_hz

    def pause(self, now: float) -> None:
        self._paused_at = min(now, self._paused_at)

    def resume(self, now: float) -> None:
        held_s = max(0, now - self._paused_at)
        if self.audible_at is not None and self.audible_at >= self._paused_at:
            self.audible_at += held_s
        self.ends_at += held_s
        self._paused_at = math.inf

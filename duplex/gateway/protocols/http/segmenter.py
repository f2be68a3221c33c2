"""A recording is cut at its pauses into pieces to transcribe, and its silences are left out."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from duplex.audio.formats import from_pcm16
from duplex.stage.payloads import LISTEN_RATE_HZ

FRAME = 512
# Lower than in a call: the recogniser can discard a noise, but cannot find a word that is left out.
THRESHOLD = 0.3
PRE_ROLL_MS = 500
# With longer pauses a piece often has two speakers, and a recogniser may leave one of them out.
PAUSE_MS = 400
MAX_PIECE_S = 24
_HELD_SHARE = 0.7  # of the threshold, down to which speech goes on once it has begun
# The longer a piece is, the shorter the pause that ends it, as a share of the full pause.
_LENGTHS_S, _PAUSE_SHARES = (2, 6, 12, 18), (1, 0.5, 0.25, 0.1)
_FORCED_WITHIN = 8 * LISTEN_RATE_HZ
_QUIET_SAMPLES = LISTEN_RATE_HZ // 10  # longer than the closure of a consonant
_SAMPLES_PER_MS = LISTEN_RATE_HZ // 1000
_MIN_PAUSE = 30 * _SAMPLES_PER_MS


class Piece(NamedTuple):
    """A `Piece` has some speech and the quiet around it. Its times are those of the speech."""

    pcm: bytes
    start_s: float
    end_s: float


class Segmenter:
    """A `Segmenter` gives no sample twice, and keeps only the audio that it may still give."""

    def __init__(
        self, threshold: float = THRESHOLD, pre_roll_ms: int = PRE_ROLL_MS, pause_ms: int = PAUSE_MS
    ) -> None:
        self._threshold = threshold
        self._pre_roll = pre_roll_ms * _SAMPLES_PER_MS
        self._pause = pause_ms * _SAMPLES_PER_MS
        self._pcm = bytearray()
        self._kept_from = self._voiced_until = self._judged = 0
        self._start: int | None = None
        self.samples = 0

    def push(self, pcm: bytes, probabilities: Iterable[float]) -> Iterator[Piece]:
        """Take audio with each frame's probability of speech, and yield the pieces that it ends.

        Only the last frame of a file may be short.
        """
        self._pcm += pcm
        self.samples += len(pcm) // 2
        for probability in probabilities:
            at, self._judged = self._judged, min(self.samples, self._judged + FRAME)
            threshold = self._threshold * (1 if self._start is None else _HELD_SHARE)
            if probability >= threshold:
                self._start = at if self._start is None else self._start
                self._voiced_until = self._judged
            if self._start is None:
                self._take_until(self._judged - self._pre_roll)
            elif (cut := self._find_cut(self._start)) is not None:
                yield self._cut(self._start, cut)

    def end(self) -> Iterator[Piece]:
        if self._start is not None:
            yield self._cut(self._start, self.samples)

    def _find_cut(self, start: int) -> int | None:
        if (pause := self._judged - self._voiced_until) >= _MIN_PAUSE:
            length_s = (self._voiced_until - start) / LISTEN_RATE_HZ
            if pause >= self._pause * np.interp(length_s, _LENGTHS_S, _PAUSE_SHARES):
                return self._quietest(self._voiced_until + pause // 3, self._judged)
        if self._judged - start >= MAX_PIECE_S * LISTEN_RATE_HZ:
            return self._quietest(self._judged - _FORCED_WITHIN, self._judged - LISTEN_RATE_HZ)
        return None

    def _quietest(self, start: int, stop: int) -> int:
        samples = from_pcm16(
            self._pcm[2 * (start - self._kept_from) : 2 * (stop - self._kept_from)]
        )
        width = min(_QUIET_SAMPLES, len(samples) // 2)
        energy = np.cumsum(np.square(samples), dtype=np.float64)
        return start + int((energy[width:] - energy[:-width]).argmin()) + width // 2

    def _cut(self, start: int, cut: int) -> Piece:
        self._start = cut if cut < self._voiced_until else None
        end = min(cut, self._voiced_until)
        return Piece(self._take_until(cut), start / LISTEN_RATE_HZ, end / LISTEN_RATE_HZ)

    def _take_until(self, sample: int) -> bytes:
        size = 2 * max(0, sample - self._kept_from)
        taken = bytes(self._pcm[:size])
        del self._pcm[:size]
        self._kept_from += size // 2
        return taken

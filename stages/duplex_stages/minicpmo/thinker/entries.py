"""A position of the Thinker's sequence holds a token, a tenth of a second or part of a picture.

The audio encoder reads audio as log-mel frames, of a whole clip or of a call second by second.
"""

import hashlib
import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from duplex.audio.formats import Samples, from_pcm16
from duplex.audio.resample import resample
from duplex.stage.payloads import LISTEN_RATE_HZ, ImagePart
from duplex_stages.mel import HOP, log_levels, log_mel
from duplex_stages.minicpmo.vision.slicing import Grid, grid_for

FRAMES_PER_POSITION = 2
POSITIONS_PER_EMBEDDING = 5
_LONGEST_CLIP_S = 30
MARGIN_FRAMES = 2  # what the convolutions need on each side of a second's own frames
_FRAMES_PER_S = LISTEN_RATE_HZ // HOP
_HALF_WINDOW = 200
# The model hears 35 ms late, so that each second comes with its margin and a frame to spare.
_DELAY = 560
_AHEAD_FRAMES = 3


@dataclass(frozen=True)
class AudioClip:
    """An `AudioClip` is encoded in one piece. Clips of equal audio are equal."""

    digest: bytes
    rate_hz: int
    pcm: bytes = field(compare=False, repr=False)

    @property
    def frames(self) -> int:
        return math.ceil(len(self.pcm) // 2 * LISTEN_RATE_HZ / (self.rate_hz * HOP))


@dataclass(frozen=True)
class SlicedPicture:
    """A `SlicedPicture` has the embeddings of its tiles, one tile after another."""

    digest: str
    grid: Grid
    image: ImagePart = field(compare=False, repr=False)

    @classmethod
    def of(cls, image: ImagePart, max_slices: int) -> Self:
        grid = grid_for(image.width, image.height, 1 if image.detail == "low" else max_slices)
        return cls(image.digest, grid, image)


Source = AudioClip | SlicedPicture


class MediaEntry(NamedTuple):
    """A `MediaEntry` names one of the embeddings of a clip or a picture."""

    source: Source
    at: int


Entry = int | MediaEntry

LIVE = AudioClip(b"", LISTEN_RATE_HZ, b"")  # stands for the latest second of a duplex call
LIVE_SECOND = tuple(MediaEntry(LIVE, at) for at in range(10))


def heard(pcm: bytes, rate_hz: int) -> list[MediaEntry]:
    """The entries for whole audio of any length."""
    entries = []
    size = 2 * rate_hz * _LONGEST_CLIP_S
    for start in range(0, len(pcm), size):
        piece = pcm[start : start + size]
        clip = AudioClip(hashlib.sha256(piece).digest(), rate_hz, piece)
        count = math.ceil(clip.frames / FRAMES_PER_POSITION) // POSITIONS_PER_EMBEDDING
        entries += [MediaEntry(clip, at) for at in range(count)]
    return entries


def clip_frames(clip: AudioClip, bins: int) -> Samples:
    """[frames, bins]. The frames that overlap the clip's end count towards its peak."""
    samples = resample(from_pcm16(clip.pcm), clip.rate_hz, LISTEN_RATE_HZ)
    return log_mel(samples, bins, clip.frames + 2)[:, : clip.frames].T


class MelStream:
    """A `MelStream` floors its frames 80 dB under the peak of the last 20 to 30 s, after 5 s."""

    def __init__(self, bins: int) -> None:
        self._bins = bins
        self._tail: Samples = np.zeros(_HALF_WINDOW + _DELAY, np.float32)
        self._peaks: list[float] = []  # of each second's own frames

    def push(self, second: Samples) -> Samples:
        """[frames, bins]: the second's own and their margins. The first has none before it."""
        before = MARGIN_FRAMES if self._peaks else 0
        own_end = before + _FRAMES_PER_S
        samples = np.concatenate((self._tail, second))
        self._tail = samples[(own_end - MARGIN_FRAMES) * HOP :]
        arrived = samples[: _HALF_WINDOW + (own_end + _AHEAD_FRAMES) * HOP]
        padded = np.pad(arrived, (0, _HALF_WINDOW - HOP), mode="reflect")
        levels = log_levels(padded, self._bins)

        self._peaks.append(float(levels[before:own_end].max()))
        if len(self._peaks) == 30:
            del self._peaks[:10]
        if len(self._peaks) >= 5:
            np.maximum(levels, max(*self._peaks, float(levels.max())) - 8, out=levels)
        return (levels[: own_end + MARGIN_FRAMES] + np.float32(4)) / np.float32(4)

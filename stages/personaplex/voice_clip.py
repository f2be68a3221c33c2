"""A voice's clip on its way to becoming codes, in slices short enough to fit between ticks."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np

from duplex.audio.formats import Samples, from_pcm16
from duplex.pipeline.stage import StageError
from stages.personaplex.loudness import LoudnessMeter
from stages.personaplex.mimi_format import FRAME_SAMPLES, RATE_HZ

_LOUDNESS_LUFS = -24  # as the model's own voices
_LONGEST_S = 30
_REMEMBERED_CLIPS = 32

Codes = list[list[int]]


class VoiceClip:
    def __init__(self, pcm: bytes) -> None:
        if len(pcm) % 2 or len(pcm) > 2 * RATE_HZ * _LONGEST_S:
            raise StageError(f"a voice's clip must be at most {_LONGEST_S} s of 16-bit samples")
        self.digest = hashlib.sha256(pcm).digest()
        self.codes: Codes = []
        self._frames = -(-len(pcm) // (2 * FRAME_SAMPLES))
        self._slices = _slices(pcm)

    @property
    def is_encoded(self) -> bool:
        return len(self.codes) == self._frames

    def advance(self) -> Samples | None:
        """The next frame to encode into `codes`, or None while the loudness is being measured."""
        return next(self._slices)


class ClipCache:
    """The codes of the clips that were used last."""

    def __init__(self) -> None:
        self._codes: OrderedDict[bytes, Codes] = OrderedDict()

    def recall(self, clip: VoiceClip) -> None:
        clip.codes = self._codes.get(clip.digest, clip.codes)

    def keep(self, clip: VoiceClip) -> None:
        self._codes[clip.digest] = clip.codes
        self._codes.move_to_end(clip.digest)
        if len(self._codes) > _REMEMBERED_CLIPS:
            self._codes.popitem(last=False)


def _slices(pcm: bytes) -> Iterator[Samples | None]:
    meter = LoudnessMeter(RATE_HZ)
    for second in _pieces(pcm, RATE_HZ):
        meter.add(second)
        yield None
    gain = meter.gain_to(_LOUDNESS_LUFS)
    for frame in _pieces(pcm, FRAME_SAMPLES):
        yield np.pad(frame * np.float32(gain), (0, FRAME_SAMPLES - len(frame)))


def _pieces(pcm: bytes, samples: int) -> Iterator[Samples]:
    return (from_pcm16(pcm[at : at + 2 * samples]) for at in range(0, len(pcm), 2 * samples))

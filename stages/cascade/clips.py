"""This module cuts an utterance into clips that fit Whisper's window."""

from typing import NamedTuple

import numpy as np

from duplex.audio.formats import Samples
from duplex.pipeline.payloads import LISTEN_RATE_HZ
from stages.cascade.spoken_language import LanguagePrior

_MAX_PIECE = 26 * LISTEN_RATE_HZ  # leaves the default padding inside Whisper's 30 s
_MIN_PIECE = 16 * LISTEN_RATE_HZ
_CUT_FRAME = LISTEN_RATE_HZ // 5


class Clip(NamedTuple):
    """This is at most 30 s of speech, and what its `Utterance` says of it."""

    samples: Samples
    language: str | None = None
    """A code such as "de", or None to detect it."""
    prior: LanguagePrior = LanguagePrior()
    glance: bool = False
    partial: bool = False
    hint: str = ""

    @property
    def seconds(self) -> float:
        return len(self.samples) / LISTEN_RATE_HZ

    @property
    def expected_language(self) -> str:
        return self.language or self.prior.expected

    @property
    def needs_detection(self) -> bool:
        return not (self.language or self.glance) and self.prior.may_change(len(self.samples))


def split_at_pauses(samples: Samples) -> list[Samples]:
    """Cut long speech into pieces that Whisper can read, each at the quietest moment in reach."""
    pieces = []
    while len(samples) > _MAX_PIECE:
        # Stop short of the end: a scrap left over would be misheard.
        reach = min(_MAX_PIECE, len(samples) - 2 * LISTEN_RATE_HZ) // _CUT_FRAME * _CUT_FRAME
        frames = samples[_MIN_PIECE:reach].reshape(-1, _CUT_FRAME)
        cut = _MIN_PIECE + int((np.square(frames).sum(axis=1).argmin() + 0.5) * _CUT_FRAME)
        pieces.append(samples[:cut])
        samples = samples[cut:]
    pieces.append(samples)
    return pieces

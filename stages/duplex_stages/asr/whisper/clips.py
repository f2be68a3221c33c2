"""An utterance is cut into clips that fit Whisper's window."""

from typing import NamedTuple

import numpy as np

from duplex.audio.formats import Samples
from duplex.stage.payloads import LISTEN_RATE_HZ
from duplex_stages.asr.spoken_language import LanguagePrior

PIECE_MARGIN = LISTEN_RATE_HZ // 5
"""A piece that is cut from a clip gets this much silence at each end."""

_CUT_FRAME = LISTEN_RATE_HZ // 8


class EarlierSpeech(NamedTuple):
    """`EarlierSpeech` is the end of a dictation that a clip may go on with."""

    samples: Samples
    text: str


class Clip(NamedTuple):
    """A `Clip` is at most 30 s of speech, with the settings of its `Utterance`."""

    samples: Samples
    language: str | None = None
    """The language is a code such as "de", or None if it is to be detected."""
    prior: LanguagePrior = LanguagePrior()
    probe: bool = False
    """The clip is a barge-in probe, of which only the first word or two is wanted."""
    partial: bool = False
    hint: str = ""
    earlier: EarlierSpeech | None = None

    @property
    def seconds(self) -> float:
        return len(self.samples) / LISTEN_RATE_HZ

    @property
    def is_final(self) -> bool:
        return not (self.probe or self.partial)

    @property
    def expected_language(self) -> str:
        return self.language or self.prior.expected

    @property
    def needs_detection(self) -> bool:
        return not (self.language or self.probe) and self.prior.may_change(len(self.samples))


def split_at_pauses(samples: Samples, min_s: float = 16, max_s: float = 26) -> list[Samples]:
    """Cut speech at its quietest moments. By default, a piece and its padding fit in 30 s."""
    shortest, longest = int(min_s * LISTEN_RATE_HZ), int(max_s * LISTEN_RATE_HZ)
    # Cuts stop short of the end: a scrap left over would be misheard.
    scrap = min(shortest // 2, 2 * LISTEN_RATE_HZ)
    pieces = []
    while len(samples) > longest:
        reach = samples[shortest : min(longest, len(samples) - scrap)]
        frames = reach[: len(reach) // _CUT_FRAME * _CUT_FRAME].reshape(-1, _CUT_FRAME)
        cut = shortest + int((np.square(frames).sum(axis=1).argmin() + 0.5) * _CUT_FRAME)
        pieces.append(samples[:cut])
        samples = samples[cut:]
    return [*pieces, samples]

"""`duplex check` gives the language model and Mimi's decoder these jobs, of random codes."""

import numpy as np

from duplex.stage.checking import Sample
from duplex.stage.payloads import Briefed, Briefing, Sampling
from duplex_stages.codecs.mimi.format import CODEBOOK_SIZE, CODEBOOKS
from duplex_stages.personaplex.payloads import FRAME_S, Heard, Persona, Voiced

_FRAMES = 25
# Of hundreds of codes that are about as likely, the least rounding would draw another.
_GREEDY = Sampling(text_top_k=1, audio_top_k=1)


def heard(row: int) -> Sample:
    persona = Persona(Briefing("You enjoy a good conversation.", sampling=_GREEDY), [])
    return Sample([Heard(codes) for codes in _frames(row)], _FRAMES * FRAME_S, [persona])


def voiced(row: int) -> Sample:
    return Sample([Voiced(codes, "") for codes in _frames(row)], _FRAMES * FRAME_S, [Briefed()])


def _frames(row: int) -> list[list[int]]:
    codes = np.random.default_rng(row).integers(CODEBOOK_SIZE, size=(_FRAMES, CODEBOOKS))
    return list(codes.tolist())

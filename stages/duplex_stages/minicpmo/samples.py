"""`duplex check` gives the Talker and Code2Wav these jobs: a call with speech in every unit."""

import ml_dtypes
import numpy as np

from duplex.stage.checking import Sample
from duplex.stage.payloads import Payload, Sampling, Voice
from duplex_stages.minicpmo.payloads import Cast, Codes, Place, Thought

_UNITS, _UNIT_TOKENS, _UNIT_CODES = 4, 4, 25
# Of thousands of codes that are about as likely, the least rounding would draw another.
_CAST = Cast(Voice(), Sampling(audio_temperature=0), is_duplex=True)
_PLACE = Place(epoch=0, turn=0, ends_unit=True)


def thoughts(row: int, width: int) -> Sample:
    random = np.random.default_rng(row)

    def thought() -> Thought:
        hidden = random.standard_normal((_UNIT_TOKENS, width), np.float32)
        tokens = random.integers(256, size=_UNIT_TOKENS).tolist()
        return Thought(_PLACE, "", tokens, "float32", (_UNIT_TOKENS, width), hidden.tobytes())

    return Sample([thought() for _ in range(_UNITS)], _UNITS, [_CAST])


def codes(row: int) -> Sample:
    units = np.random.default_rng(row).integers(4096, size=(_UNITS, _UNIT_CODES)).tolist()
    return Sample([Codes(_PLACE, "", unit) for unit in units], _UNITS, [_CAST])


def comparable(payload: Payload) -> object:
    """A thought's states are compared as numbers."""
    if not isinstance(payload, Thought):
        return payload
    dtype = ml_dtypes.bfloat16 if payload.dtype == "bfloat16" else payload.dtype
    return payload.tokens, np.frombuffer(payload.hidden, dtype).astype(np.float32)

"""Both models' Talkers have these config keys."""

from typing import Annotated

from msgspec import Meta, Struct

from duplex.stage.contract import Count
from duplex.stage.payloads import Temperature


class CodeSampling(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`CodeSampling` says how codes are drawn. Temperature 0 takes the likeliest."""

    temperature: Temperature = 0.9
    top_k: Annotated[int, Meta(ge=1, le=512)] = 50
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0


class TalkerSampling(CodeSampling, frozen=True, kw_only=True):
    """`TalkerSampling` is for each frame's first code, which is less likely to come twice."""

    repetition_penalty: Annotated[float, Meta(ge=1, le=10)] = 1.05


class FrameBudget(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A `FrameBudget` stops a Talker that never ends, as about one utterance in 250 does not.

    Speech takes 3 to 4 frames a token. A limit of 6 is known to cut slow speakers off.
    """

    frames_per_token: Count = 12
    spare_frames: Count = 40

    def frames_for(self, tokens: int) -> int:
        return self.spare_frames + self.frames_per_token * tokens

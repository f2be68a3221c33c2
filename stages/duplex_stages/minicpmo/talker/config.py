"""The `minicpmo-talker` stage has these config keys."""

from typing import Annotated

import msgspec
from msgspec import Meta

from duplex.stage.checking import Footprint
from duplex.stage.contract import Count
from duplex.stage.payloads import Temperature
from duplex_stages.minicpmo.stage_config import MiniCPMConfig
from duplex_stages.options import DType, dtype_bytes, dtype_tolerance

_PARAMETERS, _KV_VALUES_PER_TOKEN, _TRAINED_TOKENS = 320_000_000, 20 * 2 * 768, 4096


class CodeSampling(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`CodeSampling` says how codes are drawn. Its defaults are the makers' for taking turns."""

    temperature: Temperature = 0.8
    top_k: Annotated[int, Meta(ge=0, le=1_000_000)] = 25  # 0 keeps all
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.85
    # Applied once for each time that a code is among the last `repetition_window`.
    repetition_penalty: Annotated[float, Meta(ge=1, le=10)] = 1.05
    repetition_window: Count = 16


class TalkerConfig(MiniCPMConfig, frozen=True, kw_only=True):
    """A `TalkerConfig` sets the sampling, and the limits on how many codes a text gets."""

    dtype: DType = "float32"
    # Off, a GPU runs each step as it is written, which is slower but starts sooner.
    cuda_graphs: bool = True
    sampling: CodeSampling = CodeSampling()
    # Codes leave this many at a time, so that Code2Wav need not wait for a whole unit.
    piece_codes: Count = 5
    # A turn-based reply does not end before it has this many codes in all.
    min_codes: Annotated[int, Meta(ge=0, le=1000)] = 50
    # Stops a Talker that never ends. Speech takes about 7 codes a token.
    max_codes_per_token: Count = 20
    # Allowed beyond those, as the speech may be behind the text when the text ends.
    catch_up_codes: Annotated[int, Meta(ge=0, le=1000)] = 100
    # By default the checkpoint's. A longer turn goes on from its last block of text.
    context_tokens: Annotated[int, Meta(ge=128, lt=2**31)] | None = None

    def footprint(self) -> Footprint | None:
        if not self.has_published_size():
            return None
        size = dtype_bytes(self.dtype)
        tokens = min(self.context_tokens or _TRAINED_TOKENS, _TRAINED_TOKENS)
        return Footprint(self.device, _PARAMETERS * size, tokens * _KV_VALUES_PER_TOKEN * size)

    def captures_graphs(self) -> bool:
        return self.cuda_graphs and self.device != "cpu"

    def tolerance(self) -> float:
        return dtype_tolerance(self.dtype)

    def has_fixed_shapes(self) -> bool:
        return True

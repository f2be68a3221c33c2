"""The Thinker has these config keys, whether it leads the call or answers turn by turn."""

from typing import Annotated

from msgspec import Meta

from duplex.stage.checking import Footprint
from duplex.stage.contract import Count
from duplex_stages.minicpmo.stage_config import MiniCPMConfig
from duplex_stages.minicpmo.vision.slicing import TILE_EMBEDDINGS
from duplex_stages.options import DType, Ranks, TokenSampling, dtype_bytes, dtype_tolerance

_PARAMETERS, _VISION_PARAMETERS = 8_520_000_000, 510_000_000
_KV_VALUES_PER_TOKEN, _ENCODER_KV_VALUES = 36 * 2 * 8 * 128, 24 * 2 * 1024 * 1500
Factor = Annotated[float, Meta(gt=0)]
Slices = Annotated[int, Meta(ge=1, le=9)]
_MAX_BLIND_UNIT = 34  # the positions of a second's audio, marks and text


class TextSampling(TokenSampling, frozen=True, kw_only=True):
    """`TextSampling` holds the sampling keys that both of the Thinker's stages have."""

    top_k: Annotated[int, Meta(ge=0)] = 20
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.8
    repetition_penalty: Factor = 1.05
    repetition_window: Count = 512


class UnitSampling(TextSampling, frozen=True, kw_only=True):
    """`UnitSampling` says how the tokens of a duplex call are drawn."""

    # Above 1, the model's turns get longer.
    turn_end_penalty: Factor = 1.1


class ReplySampling(TextSampling, frozen=True, kw_only=True):
    """`ReplySampling` says how the tokens of a turn-based reply are drawn."""

    top_k: Annotated[int, Meta(ge=0)] = 100
    repetition_penalty: Factor = 1.02
    repetition_window: Count = 128
    max_tokens: Count = 256


class BaseThinkerConfig(MiniCPMConfig, frozen=True, kw_only=True):
    """A `BaseThinkerConfig` holds the keys that both of the Thinker's stages have."""

    dtype: DType = "float32"
    sampling: TextSampling
    # One conversation's share, with its instructions and voice. The oldest of the rest drops out.
    context_tokens: Annotated[int, Meta(ge=256)] = 4096
    # The KV of all conversations. By default, a whole context for each row of a batch.
    cache_tokens: Count | None = None
    # Prompt tokens read in one step. Those who are being answered wait that long for a token.
    prefill_tokens: Count = 128
    context_parallel: Ranks = 1
    # Without it, the image encoder is not loaded, which saves half a billion weights.
    sees: bool = True
    # A large picture is also cut into up to this many slices. At 1 it has only its overview.
    max_slices: Slices = 9

    def __post_init__(self) -> None:
        if self.slots < self.context_tokens:
            raise ValueError("cache_tokens must be at least context_tokens")

    def allows_pictures(self) -> bool:
        return self.sees

    @property
    def slots(self) -> int:
        return self.cache_tokens or self.batch_size * self.context_tokens

    def footprint(self) -> Footprint | None:
        if not self.has_published_size():
            return None
        size = dtype_bytes(self.dtype)
        values = self.context_tokens // self.context_parallel * _KV_VALUES_PER_TOKEN
        parameters = _PARAMETERS + _VISION_PARAMETERS * self.allows_pictures()
        return Footprint(self.device, parameters * size, (values + _ENCODER_KV_VALUES) * size)

    def captures_graphs(self) -> bool:
        return self.device != "cpu" and self.context_parallel == 1

    def tolerance(self) -> float:
        return dtype_tolerance(self.dtype)


class ThinkerConfig(BaseThinkerConfig, frozen=True, kw_only=True):
    """A `ThinkerConfig` holds the keys of a `minicpmo-thinker` stage."""

    sampling: UnitSampling = UnitSampling()
    # The seconds for which the model may only listen: as a call begins, and once interrupted.
    opening_units: Annotated[int, Meta(ge=0)] = 3
    hush_units: Count = 1
    # A second's text stays shorter than this, or the Talker could not say it in a second.
    unit_chars: Count = 28
    # Every tile of a camera's frames shortens the memory of what was said.
    max_slices: Slices = 1

    def allows_pictures(self) -> bool:
        """The half of the context that the instructions leave must hold two units."""
        tiles = self.max_slices + (self.max_slices > 1)
        longest_unit = _MAX_BLIND_UNIT + tiles * (TILE_EMBEDDINGS + 2)
        return self.sees and self.context_tokens >= 4 * longest_unit


class TurnThinkerConfig(BaseThinkerConfig, frozen=True, kw_only=True):
    """A `TurnThinkerConfig` holds the keys of a `minicpmo-turn-thinker` stage."""

    sampling: ReplySampling = ReplySampling()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.context_tokens < 2 * self.sampling.max_tokens:
            raise ValueError("context_tokens must be at least twice sampling.max_tokens")

    def max_reply_tokens(self) -> int | None:
        return self.sampling.max_tokens

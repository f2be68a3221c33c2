"""The `moshi` stage has these config keys."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from duplex.stage.checking import Footprint
from duplex.stage.contract import Count
from duplex.stage.payloads import Temperature, TopK
from duplex_stages.options import DType, SeededConfig, dtype_bytes, dtype_tolerance

_PARAMETERS, _KV_VALUES_PER_FRAME = 7_700_000_000, 32 * 2 * 4096
_VALUES_PER_SCALE = 128
_PRESETS = tuple(
    f"{group}{number}"
    for group, size in {"NATF": 4, "NATM": 4, "VARF": 5, "VARM": 5}.items()
    for number in range(size)
)


class MoshiSampling(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`MoshiSampling` says how text and codes are drawn. Its defaults are the makers'."""

    text_temperature: Temperature = 0.7
    text_top_k: TopK = 25
    audio_temperature: Temperature = 0.8
    audio_top_k: TopK = 250


class MoshiConfig(SeededConfig, frozen=True, kw_only=True):
    """A `MoshiConfig` names the model, and sets its context, its voices and its prompts."""

    model: str = "nvidia/personaplex-7b-v1"
    dtype: DType = "float32"
    sampling: MoshiSampling = MoshiSampling()
    # What a call remembers. The model was trained on 3000; at full size each takes 512 KiB a row.
    context_frames: Annotated[int, Meta(ge=2, le=3000)] = 3000
    # "int8" keeps that in half the memory, at a small cost in precision.
    kv_quantization: Literal["none", "int8"] = "none"
    # Moshi's checkpoints were not trained on prompts: turn this off for them.
    takes_prompt: bool = True
    # The presets on offer. The first is the default.
    voices: tuple[str, ...] = _PRESETS
    max_prompt_frames: Count = 750
    # The KV of recent prompts, for calls that have the same voice and text.
    prompt_cache_frames: Annotated[int, Meta(ge=0, lt=2**31)] = 3000
    # Keep the prompt in context for the whole call. The makers let it slide out.
    pin_prompt: bool = False
    # How long a cancelled agent is kept silent: a pause in its own speech, for it to take up from.
    hush_ms: Annotated[int, Meta(ge=80, le=10_000)] = 640

    def __post_init__(self) -> None:
        if self.takes_prompt and self.context_frames < 2 * self.max_prompt_frames:
            raise ValueError("context_frames must be at least twice max_prompt_frames")

    def voice_names(self) -> Sequence[str]:
        return self.voices if self.takes_prompt else ()

    def allows_clips(self) -> bool:
        return self.takes_prompt

    def footprint(self) -> Footprint | None:
        if not self.has_published_size():
            return None
        size = dtype_bytes(self.dtype)
        frame_bytes = _KV_VALUES_PER_FRAME * size
        if self.kv_quantization == "int8":
            frame_bytes = _KV_VALUES_PER_FRAME + frame_bytes // _VALUES_PER_SCALE
        fixed_bytes = _PARAMETERS * size + self.prompt_cache_frames * frame_bytes
        return Footprint(self.device, fixed_bytes, self.context_frames * frame_bytes)

    def captures_graphs(self) -> bool:
        return self.device != "cpu"

    def tolerance(self) -> float:
        return dtype_tolerance(self.dtype)

    def has_fixed_shapes(self) -> bool:
        return True

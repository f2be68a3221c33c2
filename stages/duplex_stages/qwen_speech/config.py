"""The stages of both models have these config keys."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from duplex.stage.checking import Footprint
from duplex.stage.contract import Count
from duplex.stage.payloads import Temperature
from duplex_stages.options import DType, SeededConfig, dtype_bytes, dtype_tolerance


class QwenConfig(SeededConfig, frozen=True, kw_only=True):
    """A `QwenConfig` says in which form a stage keeps its weights."""

    is_talker: ClassVar[bool] = False
    dtype: DType = "float32"
    # "fp16" halves the weights that a CPU reads in each step. The arithmetic stays in float32.
    # "int8" halves them again, and is only for a Talker, as a codec's rounding would be heard.
    quantization: Literal["auto", "none", "fp16", "int8"] = "auto"

    def __post_init__(self) -> None:
        if self.quantization in ("fp16", "int8") and not self._is_on_cpu:
            raise ValueError(
                f'quantization "{self.quantization}" is for float32 on the cpu; set it to "none"'
            )
        if self.quantization == "int8" and not self.is_talker:
            raise ValueError('quantization "int8" is only for the Talker; set it to "fp16"')

    @property
    def weight_format(self) -> str:
        """A Talker's published weights fit fp16. A full batch of a codec is slower in it."""
        if self.quantization != "auto":
            return self.quantization
        return "fp16" if self.is_talker and self._is_on_cpu else "none"

    @property
    def _is_on_cpu(self) -> bool:
        return (self.device, self.dtype) == ("cpu", "float32")

    def captures_graphs(self) -> bool:
        return self.device != "cpu"

    def tolerance(self) -> float:
        return dtype_tolerance("bfloat16" if self.quantization == "int8" else self.dtype)

    def _footprint(self, parameters: int, shared: int = 0, each: int = 0) -> Footprint | None:
        """`shared` counts other values that all callers share, and `each` those of one row."""
        if not self.has_published_size():
            return None
        size = dtype_bytes(self.dtype)
        weight_size = 1 if self.weight_format == "int8" else size
        if self.weight_format == "fp16":
            from duplex_stages.nn.layers.linear import can_pack_fp16  # late, since it loads torch

            weight_size = 2 if can_pack_fp16() else size
        return Footprint(self.device, parameters * weight_size + shared * size, each * size)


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

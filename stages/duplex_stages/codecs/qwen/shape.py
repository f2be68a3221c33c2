"""The decoder's sizes come from a checkpoint, under the names that both models use."""

import math
from typing import Any, Literal

import msgspec


class CodecShape(msgspec.Struct, frozen=True, kw_only=True):
    """A `CodecShape` is Qwen3-Omni's `code2wav_config`."""

    codebook_size: int
    num_quantizers: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    sliding_window: int
    decoder_dim: int
    upsampling_ratios: tuple[int, ...]
    upsample_rates: tuple[int, ...]
    head_dim: int | None = None
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_parameters: dict[str, Any] | None = None  # holds the above, since transformers 5

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope_base(self) -> float:
        return float((self.rope_parameters or {}).get("rope_theta", self.rope_theta))

    @property
    def frame_samples(self) -> int:
        return math.prod(self.upsampling_ratios + self.upsample_rates)


class QuantizedCodecShape(CodecShape, frozen=True, kw_only=True):
    """A `QuantizedCodecShape` is Qwen3-TTS's `decoder_config`, which begins with a quantizer."""

    codebook_dim: int
    latent_dim: int

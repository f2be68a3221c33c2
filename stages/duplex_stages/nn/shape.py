"""A decoder's sizes and rotary frequencies are read from its config, for any engine."""

import math
from collections.abc import Mapping
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from duplex.stage.contract import StageError
from duplex_stages.hub import ModelFiles

UNUSED_TENSORS = ("lm_head.weight", "rotary_emb.inv_freq")
"""A checkpoint may hold these although its decoder has no use for them."""


class DecoderShape(msgspec.Struct, frozen=True):
    """A `DecoderShape` holds the sizes that we read from a checkpoint's config.json."""

    model_type: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    vocab_size: int
    max_position_embeddings: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # the two above, since transformers 5
    tie_word_embeddings: bool = False
    # With experts, every layer's MLP is a mixture of them.
    num_experts: int = 0
    num_local_experts: int = 0  # the same, as transformers 5 saves it
    num_experts_per_tok: int = 0
    norm_topk_prob: bool = False
    moe_intermediate_size: int = 0
    shared_expert_intermediate_size: int = 0

    @classmethod
    def read(cls, files: ModelFiles) -> Self:
        with files.reading("config.json") as path:
            config = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
            for key, supported in {
                "model_type": ("llama", "qwen2", "qwen3"),
                "hidden_act": ("silu", None),
                "use_sliding_window": (False, None),
                "quantization_config": (None,),
            }.items():
                if config.get(key) not in supported:
                    raise StageError(
                        f'"{files.name}" has {key} = {config.get(key)!r}. This stage runs '
                        "unquantized Llama, Qwen2 and Qwen3; serve others through --llm-url"
                    )
            return msgspec.convert(config, cls)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def experts(self) -> int:
        return self.num_experts or self.num_local_experts

    @property
    def rope_axes(self) -> list[int]:
        """For interleaved M-RoPE: whether each pair turns with time (0), row (1) or column (2)."""
        scaling = self.rope_parameters or self.rope_scaling or {}
        sizes = scaling.get("mrope_section", (24, 20, 20))
        return [at % 3 if at // 3 < sizes[at % 3] else 0 for at in range(self.head_size // 2)]

    @property
    def frequencies(self) -> NDArray[np.float32]:
        scaling = self.rope_parameters or self.rope_scaling or {}
        return rope_frequencies(self.head_size, scaling.get("rope_theta", self.rope_theta), scaling)


def rope_frequencies(head_dim: int, base: float, scaling: Mapping[str, Any]) -> NDArray[np.float32]:
    """Radians per position for each pair of channels: [head_dim / 2]."""
    plain = np.asarray(base ** -(np.arange(0, head_dim, 2) / head_dim), np.float32)
    match scaling.get("rope_type") or scaling.get("type") or "default":
        case "default":
            return plain
        case "linear":
            return plain / float(scaling["factor"])
        case "llama3":
            # Pairs that turn often within the original context stay; slow ones are stretched.
            turns = plain * int(scaling["original_max_position_embeddings"]) / (2 * math.pi)
            low, high = float(scaling["low_freq_factor"]), float(scaling["high_freq_factor"])
            kept = ((turns - low) / (high - low)).clip(0, 1)
            return np.asarray(plain * (kept + (1 - kept) / float(scaling["factor"])), np.float32)
        case other:
            raise StageError(f'RoPE scaling "{other}" is not supported; linear and llama3 are')

"""Encoders of sound and of pictures stack this layer, and differ in what may attend to what."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import gelu

from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import Linear


@dataclass(frozen=True)
class EncoderLayer:
    """An `EncoderLayer` is attention and then a GELU MLP, each after a norm."""

    heads: int
    attention_norm: Linear
    qkv: Linear
    out: Linear
    mlp_norm: Linear
    up: Linear
    down: Linear
    approximate: str = "none"  # the kind of GELU

    def __call__(self, x: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        """x [..., positions, width]. `attend` takes [3, ..., heads, positions, head size]."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        attended = attend(qkv.movedim(-3, 0).transpose(-3, -2))
        x = self.out(attended.transpose(-3, -2).flatten(-2)).add_(x)
        return self.down(gelu(self.up(self.mlp_norm(x)), approximate=self.approximate)).add_(x)


def whisper_layer(
    layers: Layers, width: int, inner: int, heads: int, *, has_key_bias: bool = False
) -> EncoderLayer:
    """Read a layer whose tensors are named as Whisper's are in transformers."""
    attention = layers.under("self_attn")
    matrices = [attention.tensor(f"{name}_proj.weight", width, width) for name in "qkv"]
    q_bias, v_bias = (attention.tensor(f"{name}_proj.bias", width) for name in "qv")
    k_bias = attention.tensor("k_proj.bias", width) if has_key_bias else torch.zeros_like(q_bias)
    return EncoderLayer(
        heads,
        layers.norm("self_attn_layer_norm", width),
        layers.placement.linear(torch.cat(matrices), torch.cat((q_bias, k_bias, v_bias))),
        attention.linear("out_proj", width, width),
        layers.norm("final_layer_norm", width),
        layers.linear("fc1", inner, width),
        layers.linear("fc2", width, inner),
    )

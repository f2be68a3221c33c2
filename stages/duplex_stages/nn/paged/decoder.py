"""The decoder runs Llama, Qwen2 and Qwen3. It holds only weights, and its caller owns the KV."""

from functools import partial
from typing import Self

import torch
from torch import Tensor

from duplex_stages.hub import ModelFiles
from duplex_stages.nn.layers import rope
from duplex_stages.nn.layers.experts import Experts, gated_mlp
from duplex_stages.nn.layers.linear import Linear, Placement
from duplex_stages.nn.paged.attention import Attention, StepLayout
from duplex_stages.nn.shape import UNUSED_TENSORS, DecoderShape
from duplex_stages.nn.weights import Checkpoint, Weights


class DecoderLayer:
    """A `DecoderLayer` is attention followed by a gated MLP or experts, each after a norm."""

    def __init__(
        self, shape: DecoderShape, weights: Weights, at: str, placement: Placement
    ) -> None:
        width, inner, dim = shape.hidden_size, shape.intermediate_size, shape.head_size
        heads, kv_heads = shape.num_attention_heads, shape.kv_heads

        def take(name: str, *size: int) -> Tensor:
            tensor = weights.take(f"{at}.{name}", *size)
            rotated = name.startswith(("self_attn.q_", "self_attn.k_"))
            return rope.pair_halves(tensor, dim) if rotated else tensor

        def fused(block: str, inputs: int, **outputs: int) -> Linear:
            """Projections that read the same input, as one matrix."""
            sizes = {f"{block}.{name}_proj": size for name, size in outputs.items()}
            matrices = [take(f"{name}.weight", size, inputs) for name, size in sizes.items()]
            weight = torch.cat(matrices)
            if not any(f"{at}.{name}.bias" in weights for name in sizes):
                return placement.linear(weight)
            bias = torch.cat([take(f"{name}.bias", size) for name, size in sizes.items()])
            return placement.linear(weight, bias)

        norm = partial(placement.rms_norm, eps=shape.rms_norm_eps)
        self._attention_norm = norm(take("input_layernorm.weight", width))
        self._qkv = fused("self_attn", width, q=heads * dim, k=kv_heads * dim, v=kv_heads * dim)
        self._qk_norm = None
        if shape.model_type == "qwen3":
            q, k = take("self_attn.q_norm.weight", dim), take("self_attn.k_norm.weight", dim)
            self._qk_norm = norm(torch.stack([q] * heads + [k] * kv_heads))
        self._out = fused("self_attn", heads * dim, o=width)
        self._mlp_norm = norm(take("post_attention_layernorm.weight", width))
        self._mlp: Linear
        if shape.experts:
            self._mlp = Experts(shape, weights, f"{at}.mlp", placement)
        else:
            gate_up = fused("mlp", width, gate=inner, up=inner)
            self._mlp = gated_mlp(gate_up, fused("mlp", inner, down=width))

    def __call__(self, x: Tensor, attend: Attention, store: Tensor) -> Tensor:
        """x [tokens, width] -> [tokens, width]"""
        attend.qkv.copy_(self._qkv(self._attention_norm(x)))
        if self._qk_norm:
            attend.qk.copy_(self._qk_norm(attend.qk))
        x = self._out(attend(store)).add_(x)
        return self._mlp(self._mlp_norm(x)).add_(x)


class Backbone:
    """A `Backbone` is a decoder's layers and last norm, without embeddings or a head."""

    tap: int | None = None
    """If set, each output is followed by the residual stream after this many layers."""

    def __init__(
        self, shape: DecoderShape, weights: Weights, placement: Placement, prefix: str = ""
    ) -> None:
        """`prefix` stands before "model." in the names of the tensors."""
        self.shape = shape
        self.placement = placement
        norm = weights.take(f"{prefix}model.norm.weight", shape.hidden_size)
        self._norm = placement.rms_norm(norm, shape.rms_norm_eps)
        self._layers = [
            DecoderLayer(shape, weights, f"{prefix}model.layers.{index}", placement)
            for index in range(shape.num_hidden_layers)
        ]
        self.frequencies = torch.from_numpy(shape.frequencies).to(placement.device)
        self._axes = torch.tensor(shape.rope_axes, device=placement.device)

    def new_store(self, slots: int) -> Tensor:
        """KV for all rows: [layers, slots, 2 * kv_heads, head_size]. Pages are paid as used."""
        size = len(self._layers), slots, 2 * self.shape.kv_heads, self.shape.head_size
        return torch.empty(size, device=self.placement.device, dtype=self.placement.dtype)

    def __call__(self, embeddings: Tensor, step: StepLayout, store: Tensor) -> Tensor:
        """embeddings [tokens, width] -> hidden states after the last norm [tokens, width]

        Embeddings may be several widths wide. The second is added after the first layer, the third
        after the second, and so on, which is how a picture's deep-stack features come in.
        """
        if step.positions.ndim == 2:
            step = step._replace(positions=step.positions[:, self._axes])
        attend = Attention(step, self.shape.num_attention_heads, self.frequencies, store[0])
        x, *deeper = embeddings.split(self.shape.hidden_size, dim=1)
        tapped = x
        for depth, (layer, kv) in enumerate(zip(self._layers, store.unbind(), strict=True), 1):
            x = layer(x, attend, kv)
            if depth == self.tap:
                tapped = x
            if deeper:
                x = x + deeper.pop(0)
        return self._norm(x) if self.tap is None else torch.cat((self._norm(x), tapped), dim=1)


class Decoder(Backbone):
    """A `Decoder` is a backbone with token embeddings and a head that gives logits."""

    def __init__(
        self, shape: DecoderShape, weights: Weights, placement: Placement, prefix: str = ""
    ) -> None:
        super().__init__(shape, weights, placement, prefix)
        size = shape.vocab_size, shape.hidden_size
        head = embeddings = weights.take(f"{prefix}model.embed_tokens.weight", *size)
        if not shape.tie_word_embeddings:
            head = weights.take(f"{prefix}lm_head.weight", *size)
        self._embeddings = embeddings.to(placement.device, copy=True)  # widened after look-up
        self.logits = placement.linear(head)

    @classmethod
    def load(cls, files: ModelFiles, placement: Placement) -> Self:
        shape, weights = DecoderShape.read(files), Checkpoint(files)
        decoder = cls(shape, weights, placement)
        weights.finish(ignoring=UNUSED_TENSORS)
        return decoder

    def embed(self, tokens: Tensor) -> Tensor:
        """[tokens] -> [tokens, width]"""
        return self._embeddings[tokens].to(self.placement.dtype)

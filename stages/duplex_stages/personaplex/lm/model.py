"""Moshi's language model is a transformer along time, and a small one across a frame's codes.

It holds weights only: rows and KV belong to its caller.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding, scaled_dot_product_attention, silu

from duplex.stage.contract import StageError
from duplex_stages.codecs.mimi.format import CODEBOOK_SIZE, CODEBOOKS
from duplex_stages.nn.layers.linear import Linear, Placement
from duplex_stages.nn.streaming.ring import KvRing, RingAttention
from duplex_stages.nn.streaming.rows import Batch, Rows
from duplex_stages.nn.weights import Checkpoint, Weights
from duplex_stages.personaplex.payloads import DELAYS

HEAD_SIZE, DEPFORMER_HEAD_SIZE = 128, 64
Choose = Callable[[int, Tensor], Tensor]
"""Given one of the agent's streams and its logits [rows, tokens], returns its tokens [rows]."""


@dataclass(frozen=True)
class MoshiShape:
    """A `MoshiShape` is read off the tensors. PersonaPlex has 16 depformer steps to Moshi's 8."""

    width: int = 4096
    hidden: int = 11264
    layers: int = 32
    text_tokens: int = 32000
    depformer_width: int = 1024
    depformer_hidden: int = 2816
    depformer_layers: int = 6
    depformer_steps: int = 8

    @classmethod
    def read(cls, weights: Checkpoint) -> Self:
        width, hidden = weights.shape("transformer.layers.0.gating.linear_out.weight")
        dep_width, dep_hidden = weights.shape("depformer.layers.0.gating.0.linear_out.weight")
        if (steps := weights.how_many("linears.{}.weight")) not in (8, 16):
            raise StageError(f"the depformer has {steps} steps: Moshi's has 8, PersonaPlex's 16")
        if width % HEAD_SIZE or dep_width % DEPFORMER_HEAD_SIZE:
            raise StageError(f"widths of {width} and {dep_width} do not divide into Moshi's heads")
        return cls(
            width=width,
            hidden=hidden,
            layers=weights.how_many("transformer.layers.{}.norm1.alpha"),
            text_tokens=weights.shape("text_linear.weight")[0],
            depformer_width=dep_width,
            depformer_hidden=dep_hidden,
            depformer_layers=weights.how_many("depformer.layers.{}.norm1.alpha"),
            depformer_steps=steps,
        )


TINY = MoshiShape(128, 256, 2, 64, 64, 128, 1)


class MoshiLayer:
    """A `MoshiLayer` is a transformer layer whose caller supplies the attention."""

    def __init__(self, norms: list[Linear], matrices: list[Tensor], placement: Placement) -> None:
        self._attention_norm, self._gating_norm = norms
        self._qkv, self._out, self._gate_up, self._down = map(placement.linear, matrices)

    def __call__(self, x: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        """x [tokens, width] -> [tokens, width]"""
        x = self._out(attend(self._qkv(self._attention_norm(x)))).add_(x)
        gate, up = self._gate_up(self._gating_norm(x)).chunk(2, dim=1)
        return self._down(silu(gate).mul_(up)).add_(x)


class Temporal:
    """The `Temporal` transformer reads one position for each frame."""

    def __init__(self, shape: MoshiShape, weights: Weights, placement: Placement) -> None:
        width, device = shape.width, placement.device
        self._sizes = shape.layers, width // HEAD_SIZE, HEAD_SIZE, placement.dtype
        sizes = {"text_emb": shape.text_tokens}
        sizes |= {f"emb.{k}": CODEBOOK_SIZE for k in range(2 * CODEBOOKS)}
        tables = [weights.take(f"{name}.weight", size + 1, width) for name, size in sizes.items()]
        self._table = torch.cat([placement.tensor(table) for table in tables])
        starts = torch.tensor(list(sizes.values()))
        self._starts = starts.to(device)
        self._offsets = ((starts + 1).cumsum(0) - starts - 1).to(device)
        self._delays = torch.tensor(DELAYS, device=device)
        self._layers = []
        for index in range(shape.layers):
            at = f"transformer.layers.{index}"
            matrices = _attention(weights, at, width, steps=1)
            matrices += _gating(weights, f"{at}.gating", width, shape.hidden)
            norms = _norms(weights, at, width, placement)
            self._layers.append(MoshiLayer(norms, matrices, placement))
        self._norm = _norm(weights, "out_norm", width, placement)

    def new_ring(self, rows: Rows, *, in_8_bits: bool = False) -> KvRing:
        return KvRing(rows, *self._sizes, in_8_bits=in_8_bits)

    def embed(self, frames: Tensor, before: Tensor, passes: Tensor) -> Tensor:
        """The inputs [n, width] of passes [n], from their frames [n, 17] and the ones before."""
        tokens = torch.where(self._delays > 0, before, frames)
        tokens = torch.where(passes[:, None] > self._delays, tokens, self._starts)
        return embedding(tokens + self._offsets, self._table).sum(1)

    def __call__(self, x: Tensor, ring: KvRing, batch: Batch) -> Tensor:
        """x [rows * new, width] -> hidden states after the last norm"""
        attention = RingAttention(ring, batch)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            attention.qkv.copy_(qkv)
            return attention(layer)

        for index, layer in enumerate(self._layers):
            x = layer(x, partial(attend, index))
        return self._norm(x)


class Depformer:
    """The `Depformer` writes a frame's eight codes. Its steps for the caller's are left out."""

    def __init__(self, shape: MoshiShape, weights: Weights, placement: Placement) -> None:
        width, steps = shape.depformer_width, range(CODEBOOKS)
        self._heads = width // DEPFORMER_HEAD_SIZE
        inputs = [weights.take(f"depformer_in.{k}.weight", width, shape.width) for k in steps]
        self._inputs = placement.linear(torch.cat(inputs))
        tables = [weights.take("depformer_text_emb.weight", shape.text_tokens + 1, width)]
        tables += [
            weights.take(f"depformer_emb.{k}.weight", CODEBOOK_SIZE + 1, width) for k in steps[:-1]
        ]
        self._tables = [placement.tensor(table) for table in tables]
        self._logits = [
            placement.linear(weights.take(f"linears.{k}.weight", CODEBOOK_SIZE, width))
            for k in steps
        ]
        self._layers: list[list[MoshiLayer]] = [[] for _ in steps]
        for index in range(shape.depformer_layers):
            at = f"depformer.layers.{index}"
            norms = _norms(weights, at, width, placement)
            stacked = _attention(weights, at, width, shape.depformer_steps)
            for k in steps:
                matrices = [matrix.chunk(shape.depformer_steps)[k] for matrix in stacked]
                matrices += _gating(weights, f"{at}.gating.{k}", width, shape.depformer_hidden)
                self._layers[k].append(MoshiLayer(norms, matrices, placement))

    def __call__(self, hidden: Tensor, text: Tensor, choose: Choose) -> Tensor:
        """hidden [rows, width], text [rows] -> the text and the eight codes [rows, 9]"""
        rows, tokens = len(hidden), [text]
        size = len(self._layers[0]), rows, 3 * self._heads, CODEBOOKS, DEPFORMER_HEAD_SIZE
        stores = hidden.new_empty(size).unbind()

        def attend(store: Tensor, step: int, qkv: Tensor) -> Tensor:
            store[:, :, step] = qkv.unflatten(1, (-1, DEPFORMER_HEAD_SIZE))
            queries, keys, values = store[:, :, : step + 1].chunk(3, dim=1)
            return scaled_dot_product_attention(queries[:, :, step:], keys, values).flatten(1)

        for step, given in enumerate(self._inputs(hidden).chunk(CODEBOOKS, dim=1)):
            x = embedding(tokens[-1], self._tables[step]).add_(given)
            for layer, store in zip(self._layers[step], stores, strict=True):
                x = layer(x, partial(attend, store, step))
            tokens.append(choose(1 + step, self._logits[step](x)))
        return torch.stack(tokens, dim=1)


class LanguageModel:
    """A `LanguageModel` holds both transformers, and the head that gives the text."""

    def __init__(self, shape: MoshiShape, weights: Weights, placement: Placement) -> None:
        self.shape, self.placement = shape, placement
        self.temporal = Temporal(shape, weights, placement)
        self._depformer = Depformer(shape, weights, placement)
        head = weights.take("text_linear.weight", shape.text_tokens, shape.width)
        self._text_logits = placement.linear(head)

    @classmethod
    def of_checkpoint(cls, weights: Checkpoint, placement: Placement) -> Self:
        shape = MoshiShape.read(weights)
        for k in range(CODEBOOKS, shape.depformer_steps):
            weights.leave_out(
                f"depformer_in.{k}.",
                f"depformer_emb.{k - 1}.",
                f"linears.{k}.",
                *(f"depformer.layers.{at}.gating.{k}." for at in range(shape.depformer_layers)),
            )
        model = cls(shape, weights, placement)
        weights.finish()
        return model

    def predict(self, hidden: Tensor, choose: Choose) -> Tensor:
        """hidden [rows, width] -> what the next pass reads in the agent's streams [rows, 9]"""
        return self._depformer(hidden, choose(0, self._text_logits(hidden)), choose)


def _norm(weights: Weights, name: str, width: int, placement: Placement) -> Linear:
    return placement.rms_norm(weights.take(f"{name}.alpha", 1, 1, width).flatten(), 1e-8)


def _norms(weights: Weights, at: str, width: int, placement: Placement) -> list[Linear]:
    return [_norm(weights, f"{at}.{name}", width, placement) for name in ("norm1", "norm2")]


def _attention(weights: Weights, at: str, width: int, steps: int) -> list[Tensor]:
    return [
        weights.take(f"{at}.self_attn.in_proj_weight", steps * 3 * width, width),
        weights.take(f"{at}.self_attn.out_proj.weight", steps * width, width),
    ]


def _gating(weights: Weights, at: str, width: int, hidden: int) -> list[Tensor]:
    return [
        weights.take(f"{at}.linear_in.weight", 2 * hidden, width),
        weights.take(f"{at}.linear_out.weight", width, hidden),
    ]

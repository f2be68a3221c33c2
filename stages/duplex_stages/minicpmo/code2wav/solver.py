"""Flow matching carries noise to a mel in a few Euler steps, with classifier-free guidance."""

import math
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, mish, scaled_dot_product_attention, silu

from duplex_stages.minicpmo.code2wav.config import MEL_BINS, RECENT_FRAMES, DitShape, SolverShape
from duplex_stages.minicpmo.code2wav.padding import Extent, continued, finish, tail_places, within
from duplex_stages.nn.graphs import RowGraphs, upload
from duplex_stages.nn.layers.biased import Layers

TAIL_FRAMES = 2  # what a causal convolution needs of the chunk before
_SINUSOIDS = 256


class DitInputs(NamedTuple):
    """`DitInputs` are padded rows. Each has two passes: with the conditions and without them."""

    x: Tensor  # [rows, passes, frames, 4 * bins]: the noisy mel, and then the conditions
    keys: Tensor  # [rows, passes, depth, 2, heads, frames + past, size], with room for x's first
    tails: Tensor  # [rows, passes, depth, 2, TAIL_FRAMES, width]
    counts: Tensor  # [rows, passes, 2]: the true frames of x, and of the past


class Dit:
    """The `Dit` says how a noisy mel should change. It runs only at the solver's fixed times."""

    def __init__(self, layers: Layers, shape: DitShape, times: Tensor) -> None:
        width, half = shape.hidden_size, _SINUSOIDS // 2
        angles = 1000 * times[:, None] * torch.exp(-math.log(10000) * torch.arange(half) / half)
        clock = layers.placement.tensor(torch.cat((angles.cos(), angles.sin()), 1))
        clock = silu(linear(clock, *layers.affine("t_embedder.mlp.0", width, _SINUSOIDS)))
        clock = silu(linear(clock, *layers.affine("t_embedder.mlp.2", width, width)))
        self._in = layers.linear("in_proj", width, 4 * MEL_BINS)
        blocks = [layers.under(f"blocks.{index}") for index in range(shape.depth)]
        self._blocks = [_DitBlock(block, shape) for block in blocks]
        final = layers.under("final_layer")
        tables = [*(_modulation(block, clock, 9) for block in blocks), _modulation(final, clock, 2)]
        self.modulations = torch.cat(tables, 1)
        """[steps, vectors, width]: each norm's shift and scale, then its branch's gate."""
        self.modulations[:, 1::3] += 1
        self._out = final.linear("linear", MEL_BINS, width)

    def __call__(self, inputs: DitInputs, modulation: Tensor) -> Generator[None, None, Tensor]:
        """-> [rows, passes, frames, bins]. The keys and tails are updated in place.

        It can be paused after each block.
        """
        x, keys, tails, counts = (each.flatten(0, 1) for each in inputs)
        (new, old), room = counts.unbind(1), x.shape[1]
        seen = torch.cat((within(new, room), within(old, keys.shape[-2] - room)), 1)
        mask = torch.where(seen, 0.0, -torch.inf)[:, None, None]
        places = tail_places(new, tails[:, 0, 0])
        *by_block, final = modulation.split(9)
        x = self._in(x)
        for index, block in enumerate(self._blocks):
            block(x, by_block[index], keys[:, index], mask, tails[:, index], places)
            yield
        return torch.unflatten(self._out(_adaptive_norm(x, *final)), 0, (-1, 2))


def _modulation(layers: Layers, clock: Tensor, vectors: int) -> Tensor:
    """[steps, vectors, width]. A third of the DiT's weights are needed only for this."""
    width = clock.shape[1]
    table = linear(clock, *layers.affine("adaLN_modulation.1", vectors * width, width))
    return table.view(-1, vectors, width)


def _adaptive_norm(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.layer_norm(x, scale.shape, scale, shift, 1e-6)


class _DitBlock:
    """A `_DitBlock` is attention, a causal convolution and an MLP, each gated by the time."""

    def __init__(self, layers: Layers, shape: DitShape) -> None:
        width, inner = shape.hidden_size, shape.num_heads * shape.head_dim
        self._heads = shape.num_heads
        self._qkv = layers.fused(["attn.to_q", "attn.to_k", "attn.to_v"], inner, width)
        self._query_norm = layers.norm("attn.q_norm", shape.head_dim)
        self._key_norm = layers.norm("attn.k_norm", shape.head_dim)
        self._out = layers.linear("attn.proj", width, inner)
        self._first_conv = layers.conv("conv.block.1", width, TAIL_FRAMES + 1)
        self._conv_norm = layers.norm("conv.block.3", width)
        self._second_conv = layers.conv("conv.block.6", width, TAIL_FRAMES + 1)
        self._up = layers.linear("mlp.fc1", int(width * shape.mlp_ratio), width)
        self._down = layers.linear("mlp.fc2", width, int(width * shape.mlp_ratio))

    def __call__(
        self, x: Tensor, vectors: Tensor, keys: Tensor, mask: Tensor, tails: Tensor, places: Tensor
    ) -> None:
        """Adds to x in place."""
        (*norm, gate), (*mlp_norm, mlp_gate), (*conv_norm, conv_gate) = vectors.split(3)
        x.addcmul_(self._attend(_adaptive_norm(x, *norm), keys[:, 0], keys[:, 1], mask), gate)
        hidden = self._first_conv(continued(tails[:, 0], _adaptive_norm(x, *conv_norm), places))
        hidden = continued(tails[:, 1], mish(self._conv_norm(hidden)), places)
        x.addcmul_(self._second_conv(hidden), conv_gate)
        hidden = gelu(self._up(_adaptive_norm(x, *mlp_norm)), approximate="tanh")
        x.addcmul_(self._down(hidden), mlp_gate)

    def _attend(self, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        query, key, value = self._qkv(x).unflatten(-1, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        keys[:, :, : x.shape[1]] = self._key_norm(key)
        values[:, :, : x.shape[1]] = value
        mixed = scaled_dot_product_attention(self._query_norm(query), keys, values, mask)
        return self._out(mixed.transpose(1, 2).flatten(2))


class SolverPast(NamedTuple):
    """A `SolverPast` is a row's cache for each step, with the conditions and without them."""

    keys: tuple[Tensor, ...]
    """Runs of keys and values [steps, passes, depth, 2, heads, frames, size], the newest first.

    They are 1.3 MB a frame. None is ever written to, so all who have a voice share its run.
    """
    tails: Tensor
    """[steps, passes, depth, 2, TAIL_FRAMES, width]"""

    @property
    def frames(self) -> int:
        return sum(run.shape[-2] for run in self.keys)


class Solver:
    """A `Solver` takes the Euler steps, and calls the DiT for the slope of each."""

    def __init__(self, layers: Layers, shape: SolverShape, steps: int) -> None:
        times = 1 - torch.cos(torch.linspace(0, 1, steps + 1) * (math.pi / 2))
        self._strides: list[float] = times.diff().tolist()
        self._guidance = shape.inference_cfg_rate
        self._shape = dit = shape.estimator
        self._dit = Dit(layers.under("decoder.estimator"), dit, times[:-1])
        tails = torch.zeros(steps, 2, dit.depth, 2, TAIL_FRAMES, dit.hidden_size)
        self.blank = SolverPast((), layers.placement.tensor(tails))
        self._modulation = self._dit.modulations[0].clone()  # so that one graph serves every step

    def capture(self, extent: Extent) -> RowGraphs[DitInputs]:
        """A graph is one pass. To hold all the steps, it would need a copy of each row's past."""
        return RowGraphs(
            lambda rows: finish(self._dit(rows, self._modulation)), self._inputs(extent)
        )

    def __call__(
        self,
        mel: Tensor,
        conditions: Tensor,
        frames: Sequence[int],
        pasts: Sequence[SolverPast],
        voice_frames: int,
        graphs: RowGraphs[DitInputs] | None = None,
    ) -> Generator[None, None, tuple[Tensor, list[SolverPast]]]:
        """Denoise mel [rows, padded frames, bins], given [rows, padded frames, 3 * bins].

        Without `graphs`, it can be paused.
        """
        (rows, room, _), before = mel.shape, [past.frames for past in pasts]
        inputs = graphs.inputs if graphs else self._inputs(Extent(rows, room, max(before)))
        upload(inputs.counts, np.array([frames, before]).T[:, None].repeat(2, 1))
        x, keys, step_tails, _ = (each[:rows] for each in inputs)
        x[:, 0, :, MEL_BINS:] = conditions
        for own, count in zip(keys, before, strict=True):
            own[..., room + count :, :] = 0  # a mask does not hide a NaN that was left here
        made = [own[..., :count, :] for own, count in zip(keys, frames, strict=True)]
        runs = [mel.new_empty(len(self._strides), *each.shape) for each in made]
        tails = torch.stack([past.tails for past in pasts], 1)
        for step, stride in enumerate(self._strides):
            for own, past in zip(keys, pasts, strict=True):
                _gather(own[..., room:, :], past.keys, step)
            x[..., :MEL_BINS] = mel[:, None]
            step_tails.copy_(tails[step])
            if graphs:
                self._modulation.copy_(self._dit.modulations[step])
                slopes = graphs(rows)
            else:
                slopes = yield from self._dit(inputs, self._dit.modulations[step])
            mel = mel + stride * torch.lerp(slopes[:, 1], slopes[:, 0], 1 + self._guidance)
            tails[step] = step_tails
            for run, own in zip(runs, made, strict=True):
                run[step] = own
        return mel, [
            SolverPast(_shorten((run, *past.keys), voice_frames), own.clone())
            for run, past, own in zip(runs, pasts, tails.unbind(1), strict=True)
        ]

    def _inputs(self, extent: Extent) -> DitInputs:
        shape, like, (rows, frames, past) = self._shape, self._modulation, extent
        return DitInputs(
            like.new_zeros(rows, 2, frames, 4 * MEL_BINS),
            like.new_empty(rows, 2, shape.depth, 2, shape.num_heads, frames + past, shape.head_dim),
            like.new_zeros(rows, *self.blank.tails.shape[1:]),
            like.new_ones(rows, 2, 2, dtype=torch.int64),
        )


def _gather(into: Tensor, runs: Sequence[Tensor], step: int) -> None:
    for run in runs:
        into[..., : run.shape[-2], :] = run[step]
        into = into[..., run.shape[-2] :, :]


def _shorten(runs: tuple[Tensor, ...], voice_frames: int) -> tuple[Tensor, ...]:
    """The makers' window: as many of the newest frames as the voice has, and the voice's end."""
    total = sum(run.shape[-2] for run in runs)
    if total <= voice_frames + RECENT_FRAMES:
        return runs
    return *_between(runs, 0, voice_frames), *_between(runs, total - RECENT_FRAMES, total)


def _between(runs: Sequence[Tensor], start: int, stop: int) -> Generator[Tensor]:
    for run in runs:
        if start < run.shape[-2] and stop > 0:
            yield run[..., max(start, 0) : stop, :]
        start, stop = start - run.shape[-2], stop - run.shape[-2]

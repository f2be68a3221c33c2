"""The flow's encoder turns codes into a rough mel, by attention at their rate and at the mel's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, scaled_dot_product_attention, silu

from duplex_stages.minicpmo.code2wav.config import (
    MEL_BINS,
    RECENT_FRAMES,
    FlowEncoderShape,
    FlowShape,
)
from duplex_stages.minicpmo.code2wav.padding import Extent, continued, padded, tail_places, within
from duplex_stages.nn.graphs import RowGraphs, upload
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import Linear


class EncoderPast(NamedTuple):
    """An `EncoderPast` is a row's tails [time, width] and KV [layers, 2, heads, time, size]."""

    code_tail: Tensor
    code_keys: Tensor
    frame_tail: Tensor
    frame_keys: Tensor


class EncoderInputs(NamedTuple):
    """`EncoderInputs` are padded rows. Their KV is the past and then room for the new positions.

    A past is padded at its start, so that its distance from the new positions stays true.
    """

    code_tail: Tensor
    code_keys: Tensor
    frame_tail: Tensor
    frame_keys: Tensor
    codes: Tensor
    counts: Tensor  # [rows, 3]: the codes that are given, that are used up, and that came before


class Encoder:
    """An `Encoder` attends over codes, upsamples them to frames, and attends again."""

    def __init__(self, layers: Layers, flow: FlowShape) -> None:
        self._shape = shape = flow.encoder
        width, own = shape.output_size, layers.under("encoder")
        self._table = layers.tensor("input_embedding.weight", flow.vocab_size, flow.input_size)
        self._embed = _embedding(own.under("embed"), width, flow.input_size)
        self._look_ahead = own.conv("pre_lookahead_layer.conv1", width, shape.pre_lookahead_len + 1)
        self._look_back = own.conv("pre_lookahead_layer.conv2", width, 3)
        self._code_blocks = _EncoderStack(own.under("encoders"), shape, shape.num_blocks)
        self._smooth = own.conv("up_layer.conv", width, 2 * shape.up_stride + 1)
        self._up_embed = _embedding(own.under("up_embed"), width, width)
        self._frame_blocks = _EncoderStack(own.under("up_encoders"), shape, shape.num_up_blocks)
        self._norm = own.norm("after_norm", width)
        self._project = layers.linear("encoder_proj", MEL_BINS, width)

    def blank(self) -> EncoderPast:
        return EncoderPast(*(each[0] for each in self._inputs(Extent(1, 0, 0))[:4]))

    def capture(self, extent: Extent) -> RowGraphs[EncoderInputs]:
        return RowGraphs(self._step, self._inputs(extent))

    def __call__(
        self,
        codes: Sequence[Sequence[int]],
        frames: Sequence[int],
        pasts: Sequence[EncoderPast],
        voice_frames: int,
        graphs: RowGraphs[EncoderInputs] | None = None,
    ) -> tuple[Tensor, list[EncoderPast]]:
        """-> [rows, padded frames, bins]. Codes beyond a row's `frames` are only looked at."""
        stride, rows = self._shape.up_stride, len(codes)
        before = [past.frame_keys.shape[-2] for past in pasts]
        inputs = graphs.inputs if graphs else self._inputs(Extent(rows, max(frames), max(before)))
        upload(inputs.codes, padded([np.array(row) for row in codes], inputs.codes.shape[1]))
        counts = np.array([[*map(len, codes)], frames, before]).T // [1, stride, stride]
        upload(inputs.counts, counts)
        start = inputs.code_keys.shape[-2] - inputs.codes.shape[1] + self._shape.pre_lookahead_len
        for keys in inputs.code_keys, inputs.frame_keys:
            keys[:rows].zero_()  # a mask does not hide a NaN that another stream left here
        spans = []
        for row, (past, (_, new, old)) in enumerate(zip(pasts, counts.tolist(), strict=True)):
            first, stop = start - old, start + new
            span = EncoderPast(
                inputs.code_tail[row],
                inputs.code_keys[row, ..., first:stop, :],
                inputs.frame_tail[row],
                inputs.frame_keys[row, ..., stride * first : stride * stop, :],
            )
            for into, kept in zip(span, past, strict=True):
                into[..., : kept.shape[-2], :] = kept
            spans.append(span)
        rough = graphs(rows) if graphs else self._step(inputs)
        return rough, [self._shortened(span, voice_frames) for span in spans]

    def _inputs(self, extent: Extent) -> EncoderInputs:
        shape, zeros, rows = self._shape, self._table.new_zeros, extent.rows
        width, heads, stride = shape.output_size, shape.attention_heads, shape.up_stride
        total = (extent.past + extent.frames) // stride
        return EncoderInputs(
            zeros(rows, 2, width),
            zeros(rows, shape.num_blocks, 2, heads, total, width // heads),
            zeros(rows, 2 * stride, width),
            zeros(rows, shape.num_up_blocks, 2, heads, total * stride, width // heads),
            zeros(rows, extent.frames // stride + shape.pre_lookahead_len, dtype=torch.int64),
            self._table.new_ones(rows, 3, dtype=torch.int64),
        )

    def _step(self, inputs: EncoderInputs) -> Tensor:
        """The tails and the KV are updated in place."""
        ahead, stride = self._shape.pre_lookahead_len, self._shape.up_stride
        code_tail, code_keys, frame_tail, frame_keys, codes, counts = inputs
        given, new, old = counts.unbind(1)
        x = self._embed(self._table[codes]) * within(given, codes.shape[1])[:, :, None]
        seen = continued(code_tail, leaky_relu(self._look_ahead(x)), tail_places(new, code_tail))
        x = self._code_blocks(x[:, :-ahead] + self._look_back(seen), code_keys, new, old)
        new, old = new * stride, old * stride
        x = continued(frame_tail, x.repeat_interleave(stride, 1), tail_places(new, frame_tail))
        x = self._frame_blocks(self._up_embed(self._smooth(x)), frame_keys, new, old)
        return self._project(self._norm(x))

    def _shortened(self, past: EncoderPast, voice_frames: int) -> EncoderPast:
        """As in the makers' code, only the frames' window slides: the codes' keeps its oldest."""
        code_tail, code_keys, frame_tail, frame_keys = past
        code_keys = code_keys[..., : (voice_frames + RECENT_FRAMES) // self._shape.up_stride, :]
        if frame_keys.shape[-2] > voice_frames + RECENT_FRAMES:
            kept = frame_keys[..., :voice_frames, :], frame_keys[..., -RECENT_FRAMES:, :]
            frame_keys = torch.cat(kept, -2)
        # Copies, since the next batch may use the same inputs.
        return EncoderPast(*map(torch.clone, (code_tail, code_keys, frame_tail, frame_keys)))


def _embedding(layers: Layers, width: int, inputs: int) -> Linear:
    project, norm = layers.linear("out.0", width, inputs), layers.norm("out.1", width)
    return lambda x: norm(project(x)) * math.sqrt(width)


class _EncoderStack:
    """An `_EncoderStack` runs the blocks of one rate, with the distances that they share."""

    def __init__(self, layers: Layers, shape: FlowEncoderShape, count: int) -> None:
        self._blocks = [_EncoderBlock(layers.under(str(index)), shape) for index in range(count)]
        width = shape.output_size
        rates = torch.exp(torch.arange(0, width, 2) * (-math.log(10000) / width))
        self._rates = layers.placement.tensor(rates)

    def __call__(self, x: Tensor, keys: Tensor, new: Tensor, old: Tensor) -> Tensor:
        """Each row has `new` true positions in x, and `old` before them in `keys`."""
        room, total = x.shape[1], keys.shape[-2]
        angles = torch.arange(1 - room, total, device=x.device)[:, None] * self._rates
        distances = torch.stack((angles.sin(), angles.cos()), -1).flatten(1)
        positions = torch.arange(room - total, room, device=x.device)
        which = positions[-room:, None] - positions + (room - 1)
        unseen = ((positions < -old[:, None]) | (positions >= new[:, None]))[:, None, None]
        for block, own in zip(self._blocks, keys.unbind(1), strict=True):
            x = block(x, own, distances, which, unseen)
        return x


class _EncoderBlock:
    """An `_EncoderBlock` is a pre-norm layer with the relative positions of Transformer-XL."""

    def __init__(self, layers: Layers, shape: FlowEncoderShape) -> None:
        width, heads, own = shape.output_size, shape.attention_heads, layers.under("self_attn")
        self._heads = heads
        self._attention_norm = layers.norm("norm_mha", width, 1e-12)
        self._qkv = own.fused(["linear_q", "linear_k", "linear_v"], width, width)
        self._distance = layers.placement.linear(own.tensor("linear_pos.weight", width, width))
        self._content_bias = own.tensor("pos_bias_u", heads, width // heads)[:, None]
        self._distance_bias = own.tensor("pos_bias_v", heads, width // heads)[:, None]
        self._out = own.linear("linear_out", width, width)
        self._mlp_norm = layers.norm("norm_ff", width, 1e-12)
        self._up = layers.linear("feed_forward.w_1", shape.linear_units, width)
        self._down = layers.linear("feed_forward.w_2", width, shape.linear_units)

    def __call__(
        self, x: Tensor, keys: Tensor, distances: Tensor, which: Tensor, unseen: Tensor
    ) -> Tensor:
        """`which` [new, total] says which of `distances` lies between a query and a key."""
        qkv = self._qkv(self._attention_norm(x)).unflatten(-1, (3, self._heads, -1))
        qkv = qkv.permute(0, 2, 3, 1, 4)
        query, keys[..., -x.shape[1] :, :] = qkv[:, 0], qkv[:, 1:]
        by_head = self._distance(distances).unflatten(-1, (self._heads, -1)).permute(1, 2, 0)
        scores = (query + self._distance_bias) / math.sqrt(query.shape[-1]) @ by_head
        scores = scores.gather(-1, which.expand(*query.shape[:2], -1, -1))
        scores.masked_fill_(unseen, -torch.inf)
        query = query + self._content_bias
        mixed = scaled_dot_product_attention(query, keys[:, 0], keys[:, 1], scores)
        x = x + self._out(mixed.transpose(1, 2).flatten(2))
        return x + self._down(silu(self._up(self._mlp_norm(x))))

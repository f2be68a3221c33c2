"""The vision encoder gives one token for each square of four patches, at several depths."""

import math
from typing import Literal

import msgspec
import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor
from torch.nn.functional import gelu, interpolate, scaled_dot_product_attention

from duplex.stage.payloads import ImagePart
from duplex.stage.pictures import decode_picture
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.encoder import EncoderLayer
from duplex_stages.nn.layers.linear import Linear
from duplex_stages.nn.layers.rope import Rotation, pair_halves
from duplex_stages.nn.shape import rope_frequencies

_EPS = 1e-6
_MIN_PIXELS = 56 * 56
_LOW_DETAIL_TOKENS = 256


class VisionShape(msgspec.Struct, frozen=True):
    """A `VisionShape` holds what we read of `vision_config`."""

    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    out_hidden_size: int
    patch_size: int
    spatial_merge_size: int
    temporal_patch_size: int
    deepstack_visual_indexes: tuple[int, ...]
    num_position_embeddings: int = 2304
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    def grid_of(self, picture: ImagePart, max_tokens: int) -> tuple[int, int]:
        """The rows and columns of tokens that the picture is scaled to."""
        side = self.patch_size * self.spatial_merge_size
        most = min(max_tokens, _LOW_DETAIL_TOKENS) if picture.detail == "low" else max_tokens
        sides, area = (picture.height, picture.width), picture.height * picture.width
        rows, columns = (round(each / side) for each in sides)
        if rows * columns > most:
            shrink = math.sqrt(area / (most * side**2))
            rows, columns = (max(1, math.floor(each / shrink / side)) for each in sides)
        elif rows * columns * side**2 < _MIN_PIXELS:
            grow = math.sqrt(_MIN_PIXELS / area)
            rows, columns = (math.ceil(each * grow / side) for each in sides)
        return rows, columns


class VisionEncoder:
    """A `VisionEncoder` embeds one still picture at a time."""

    def __init__(self, shape: VisionShape, layers: Layers) -> None:
        self._shape, self._placement, width = shape, layers.placement, shape.hidden_size
        kernel = 3, shape.temporal_patch_size, shape.patch_size, shape.patch_size
        weight, bias = layers.affine("patch_embed.proj", width, *kernel)
        # A still picture is a video whose frames are all the same.
        self._embed = layers.placement.linear(weight.float().sum(dim=2).flatten(1), bias)
        side = math.isqrt(shape.num_position_embeddings)
        self._places = layers.tensor("pos_embed.weight", side**2, width).T.view(1, -1, side, side)
        rates = torch.from_numpy(rope_frequencies(width // shape.num_heads // 2, 10_000, {}))
        self._frequencies = rates.repeat(2).to(layers.placement.device)  # for rows, then columns
        self._blocks = [_block(shape, layers.under(f"blocks.{at}")) for at in range(shape.depth)]
        self._merger = _merger(shape, layers.under("merger"), width)
        self._deep_mergers = {
            depth: _merger(shape, layers.under(f"merger_list.{index}"))
            for index, depth in enumerate(shape.deepstack_visual_indexes)
        }

    def __call__(self, picture: ImagePart, grid: tuple[int, ...]) -> Tensor:
        """[tokens, widths]: each token's embedding, and then its deep-stack features."""
        patch, placement = self._shape.patch_size, self._placement
        rows, columns = (each * self._shape.spatial_merge_size for each in grid)
        scaled = decode_picture(picture).resize((columns * patch, rows * patch), Resampling.BICUBIC)
        pixels = torch.from_numpy(np.array(scaled)).to(placement.device) / 127.5 - 1
        patches = pixels.unfold(0, patch, patch).unfold(1, patch, patch).flatten(2)
        places = interpolate(self._places, (rows, columns), mode="bilinear", align_corners=True)
        x = self._by_square(self._embed(patches.to(placement.dtype)) + places[0].permute(1, 2, 0))
        cells = torch.from_numpy(np.indices((rows, columns))).to(placement.device)
        positions = self._by_square(cells.permute(1, 2, 0))
        positions = positions.repeat_interleave(len(self._frequencies) // 2, dim=1)

        def attend(qkv: Tensor) -> Tensor:
            Rotation(qkv[:2].flatten(0, 1).transpose(0, 1), positions, self._frequencies)()
            return scaled_dot_product_attention(qkv[:1], qkv[1:2], qkv[2:])[0]

        deep = []
        for depth, block in enumerate(self._blocks):
            x = block(x, attend)
            if merge := self._deep_mergers.get(depth):
                deep.append(merge(x))
        return torch.cat((self._merger(x), *deep), dim=1)

    def _by_square(self, grid: Tensor) -> Tensor:
        """[rows, columns, n] -> [patches, n], in which those of one token are neighbours."""
        side = self._shape.spatial_merge_size
        return grid.unfold(0, side, side).unfold(1, side, side).movedim(2, -1).flatten(0, 3)


def _block(shape: VisionShape, layers: Layers) -> EncoderLayer:
    width, inner, heads = shape.hidden_size, shape.intermediate_size, shape.num_heads
    weight, bias = (
        torch.cat((pair_halves(each[: 2 * width], width // heads), each[2 * width :]))
        for each in layers.affine("attn.qkv", 3 * width, width)
    )
    return EncoderLayer(
        heads,
        layers.norm("norm1", width, _EPS),
        layers.placement.linear(weight, bias),
        layers.linear("attn.proj", width, width),
        layers.norm("norm2", width, _EPS),
        layers.linear("mlp.linear_fc1", inner, width),
        layers.linear("mlp.linear_fc2", width, inner),
        approximate="tanh",
    )


def _merger(shape: VisionShape, layers: Layers, normed: int | None = None) -> Linear:
    """Its norm is over `normed` channels, by default those of a token's patches together."""
    joined = shape.hidden_size * shape.spatial_merge_size**2
    normed = normed or joined
    norm, mix = layers.norm("ln_q", normed, _EPS), layers.linear("mlp.0", joined, joined)
    project = layers.linear("mlp.2", shape.out_hidden_size, joined)
    return lambda x: project(gelu(mix(norm(x.view(-1, normed)).view(-1, joined))))

"""SigLIP reads a tile's patches, and the resampler's queries sum them up for the Thinker."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from duplex_stages.minicpmo.vision.slicing import PATCH, Tile
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.encoder import EncoderLayer
from duplex_stages.nn.layers.linear import Placement
from duplex_stages.nn.weights import Weights

_RESAMPLER_HEAD = 128
_RESAMPLER_EPS = 1e-6
MAX_BATCH_TILES = 16  # at full size, each takes about 50 MB while it is encoded


class SiglipShape(msgspec.Struct, frozen=True):
    """A `SiglipShape` holds what we read of `vision_config`."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    image_size: int
    patch_size: Literal[14] = 14
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class VisionShape(msgspec.Struct, frozen=True):
    """A `VisionShape` holds what we read about pictures from the top of config.json."""

    vision_config: SiglipShape
    hidden_size: int
    query_num: Literal[64] = 64
    drop_vision_last_layer: bool = True


class VisionEncoder:
    """A `VisionEncoder` embeds the tiles of any callers. Those of one size share a pass."""

    def __init__(self, shape: VisionShape, weights: Weights, placement: Placement) -> None:
        layers, self._placement = Layers(weights, placement), placement
        self.siglip = Siglip(shape, layers.under("vpm"))
        self.resampler = Resampler(shape, layers.under("resampler"))

    @torch.inference_mode()
    def encode(self, tiles: Sequence[Tile]) -> list[Tensor]:
        """Return [queries, width] for each tile."""
        by_size = defaultdict(list)
        embeddings: dict[int, Tensor] = {}
        for index, tile in enumerate(tiles):
            by_size[tile.shape].append(index)
        for alike in by_size.values():
            for at in range(0, len(alike), MAX_BATCH_TILES):
                batch = alike[at : at + MAX_BATCH_TILES]
                pixels = torch.from_numpy(np.stack([tiles[index] for index in batch]))
                levels = pixels.to(self._placement.device) / 127.5 - 1
                patches = self.siglip(levels.to(self._placement.dtype))
                embeddings.update(zip(batch, self.resampler(patches), strict=True))
        return [embeddings[index] for index in range(len(tiles))]


class Siglip:
    """`Siglip` is a vision transformer for tiles of any proportions."""

    def __init__(self, vision: VisionShape, layers: Layers) -> None:
        shape = vision.vision_config
        width, self._side = shape.hidden_size, shape.image_size // PATCH
        self._embed = layers.linear("embeddings.patch_embedding", width, 3, PATCH, PATCH)
        places = layers.tensor("embeddings.position_embedding.weight", self._side**2, width)
        self._places = places.view(self._side, self._side, width)
        self._layers = [
            _siglip_layer(shape, layers.under(f"encoder.layers.{index}"))
            for index in range(shape.num_hidden_layers - vision.drop_vision_last_layer)
        ]
        self._norm = layers.norm("post_layernorm", width, shape.layer_norm_eps)

    def __call__(self, pixels: Tensor) -> Tensor:
        """[tiles, height, width, 3] -> [tiles, rows, columns, channels]"""
        x = self._embed(pixels.unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH).flatten(3))
        grid = x.shape[1:3]
        rows, columns = (table_entries(count, self._side).to(x.device) for count in grid)
        x = (x + self._places[rows[:, None], columns]).flatten(1, 2)
        for layer in self._layers:
            x = layer(x, lambda qkv: scaled_dot_product_attention(*qkv))
        return torch.unflatten(self._norm(x), 1, grid)


def _siglip_layer(shape: SiglipShape, layers: Layers) -> EncoderLayer:
    width, inner, eps = shape.hidden_size, shape.intermediate_size, shape.layer_norm_eps
    return EncoderLayer(
        shape.num_attention_heads,
        layers.norm("layer_norm1", width, eps),
        layers.fused([f"self_attn.{name}_proj" for name in "qkv"], width, width),
        layers.linear("self_attn.out_proj", width, width),
        layers.norm("layer_norm2", width, eps),
        layers.linear("mlp.fc1", inner, width),
        layers.linear("mlp.fc2", width, inner),
        approximate="tanh",
    )


class Resampler:
    """A `Resampler` is one cross-attention from learned queries to a tile's patches."""

    def __init__(self, shape: VisionShape, layers: Layers) -> None:
        width, linear = shape.hidden_size, layers.placement.linear
        self._heads = max(1, width // _RESAMPLER_HEAD)
        self._widen = linear(
            layers.tensor("kv_proj.weight", width, shape.vision_config.hidden_size)
        )
        self._patch_norm = layers.norm("ln_kv", width, _RESAMPLER_EPS)
        matrices = layers.tensor("attn.in_proj_weight", 3 * width, width).chunk(3)
        biases = layers.tensor("attn.in_proj_bias", 3 * width).chunk(3)
        to_queries, self._to_keys, self._to_values = map(linear, matrices, biases)
        learned = layers.tensor("query", shape.query_num, width)
        self._queries = to_queries(layers.norm("ln_q", width, _RESAMPLER_EPS)(learned))
        self._out = layers.linear("attn.out_proj", width, width)
        self._norm = layers.norm("ln_post", width, _RESAMPLER_EPS)
        self._project = linear(layers.tensor("proj", width, width).T.contiguous())
        quarter = width // 4
        self._frequencies = 10000 ** -(torch.arange(quarter) / quarter).to(learned.device)

    def __call__(self, patches: Tensor) -> Tensor:
        """[tiles, rows, columns, channels] -> [tiles, queries, width]"""
        x = self._patch_norm(self._widen(patches))
        tiles, rows, columns, _ = x.shape
        waves = torch.broadcast_tensors(self._waves(columns), self._waves(rows)[:, None])
        keys = self._to_keys(x + torch.cat(waves, dim=-1).to(x.dtype)).flatten(1, 2)
        values = self._to_values(x).flatten(1, 2)
        summary = _attend(self._queries.expand(tiles, -1, -1), keys, values, self._heads)
        return self._project(self._norm(self._out(summary)))

    def _waves(self, count: int) -> Tensor:
        """The place of each row or column, as [count, width / 2]."""
        angles = torch.arange(count, device=self._frequencies.device)[:, None] * self._frequencies
        return torch.cat((angles.sin(), angles.cos()), dim=1)


@lru_cache(maxsize=256)
def table_entries(count: int, side: int) -> Tensor:
    """Which entries of the position table stand for `count` patches along one side.

    Patch i takes entry floor(i * side / count). The model was trained with that reckoned in
    float32, which lands one lower at some exact multiples, so we round in the same places.
    """
    edges = torch.arange(1 / side, 1, 1 / side)
    fractions = torch.arange(0, 1 - 1e-6, float(np.float32(1 / count)))
    return torch.bucketize(fractions, edges, right=True)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    """Each is [tiles, positions, width], and so is the result."""
    q, k, v = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in (queries, keys, values))
    return scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

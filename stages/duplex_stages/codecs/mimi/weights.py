"""Mimi's tensors are read under Kyutai's names, from Kyutai's file or from transformers'."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from duplex.stage.contract import StageError
from duplex_stages.codecs.mimi.format import CODEBOOK_SIZE, CODEBOOKS, RATE_HZ
from duplex_stages.hub import ModelFiles
from duplex_stages.nn.layers import rope
from duplex_stages.nn.weights import Checkpoint, RandomWeights, Weights

KYUTAI_FILE = "tokenizer-e351c8d8-checkpoint125.safetensors"
STRIDES = (4, 5, 6, 8)
"""Of the encoder. The decoder's are the same, backwards."""
ROPE_BASE = 10_000
NORM_EPS = 1e-5

_FIRST_CONV = "encoder.model.0.conv.conv.weight"
_TO_TRANSFORMERS = {
    r"\.model\.": ".layers.",
    r"(\.conv|\.convtr)+\.": ".conv.",
    r"\.transformer\.": ".",
    r"\.out_proj\.": ".o_proj.",
    r"\.linear(\d)": r".mlp.fc\1",
    r"\.norm1": ".input_layernorm",
    r"\.norm2": ".post_attention_layernorm",
    r"layer_scale_1": "self_attn_layer_scale",
    r"layer_scale_2": "mlp_layer_scale",
    r"rvq_first": "semantic_residual_vector_quantizer",
    r"rvq_rest": "acoustic_residual_vector_quantizer",
    r"\.vq\.": ".",
    r"\._": ".",
    r"embedding_sum": "embed_sum",
}
_FIXED_BY_MIMI = {
    "hidden_act": "gelu",
    "norm_eps": NORM_EPS,
    "pad_mode": "constant",
    "rope_theta": ROPE_BASE,
    "sampling_rate": RATE_HZ,
    "trim_right_ratio": 1,
    "use_causal_conv": True,
}

Sizes = Iterator[tuple[str, tuple[int, ...]]]


class MimiShape(msgspec.Struct, frozen=True):
    """A `MimiShape` has transformers' names for Mimi's sizes, and the published defaults."""

    num_filters: int = 64
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 8
    codebook_dim: int = 256
    num_quantizers: int = 32
    head_dim: int = 64
    sliding_window: int = 250

    def tensors(self) -> Sizes:
        """Every name in Kyutai's file, with its shape."""
        width = self.hidden_size
        yield from self._convolutions()
        yield "downsample.conv.conv.conv.weight", (width, width, 4)
        yield "upsample.convtr.convtr.convtr.weight", (width, 1, 4)
        for half in ("encoder", "decoder"):
            for index in range(self.num_hidden_layers):
                yield from self._layer(f"{half}_transformer.transformer.layers.{index}")
        yield from self._branch("quantizer.rvq_first", 1)
        yield from self._branch("quantizer.rvq_rest", self.num_quantizers - 1)

    def _convolutions(self) -> Sizes:
        def conv(at: str, outputs: int, inputs: int, kernel: int) -> Sizes:
            yield f"{at}.conv.conv.weight", (outputs, inputs, kernel)
            yield f"{at}.conv.conv.bias", (outputs,)

        widest = self.num_filters << len(STRIDES)
        yield from conv("encoder.model.0", self.num_filters, 1, 7)
        yield from conv("encoder.model.14", self.hidden_size, widest, 3)
        yield from conv("decoder.model.0", widest, self.hidden_size, 7)
        yield from conv("decoder.model.14", 1, self.num_filters, 3)
        for level, stride in enumerate(STRIDES):
            width, up = self.num_filters << level, f"decoder.model.{11 - 3 * level}.convtr.convtr"
            yield from conv(f"encoder.model.{3 + 3 * level}", 2 * width, width, 2 * stride)
            yield f"{up}.weight", (2 * width, width, 2 * stride)
            yield f"{up}.bias", (width,)
            for at in (f"encoder.model.{1 + 3 * level}", f"decoder.model.{12 - 3 * level}"):
                yield from conv(f"{at}.block.1", width // 2, width, 3)
                yield from conv(f"{at}.block.3", width, width // 2, 1)

    def _layer(self, at: str) -> Sizes:
        width, inner = self.hidden_size, self.intermediate_size
        yield f"{at}.self_attn.in_proj_weight", (3 * width, width)
        yield f"{at}.self_attn.out_proj.weight", (width, width)
        yield f"{at}.linear1.weight", (inner, width)
        yield f"{at}.linear2.weight", (width, inner)
        for n in (1, 2):
            for name in (f"norm{n}.weight", f"norm{n}.bias", f"layer_scale_{n}.scale"):
                yield f"{at}.{name}", (width,)

    def _branch(self, at: str, levels: int) -> Sizes:
        yield f"{at}.input_proj.weight", (self.codebook_dim, self.hidden_size, 1)
        yield f"{at}.output_proj.weight", (self.hidden_size, self.codebook_dim, 1)
        for level in range(levels):
            book = f"{at}.vq.layers.{level}._codebook"
            yield f"{book}.embedding_sum", (CODEBOOK_SIZE, self.codebook_dim)
            yield f"{book}.cluster_usage", (CODEBOOK_SIZE,)
            yield f"{book}._initialized", (1,)


class MimiWeights(NamedTuple):
    """`MimiWeights` holds all of Mimi's tensors, and the shape that they have."""

    shape: MimiShape
    tensors: dict[str, Tensor]
    """They may be views of the file. Whoever keeps one copies it."""


def find_weights(files: ModelFiles) -> tuple[MimiShape, Checkpoint]:
    if shape := _read_config(files):
        return shape, Checkpoint(files)
    if not files.find(KYUTAI_FILE):
        raise StageError(
            f'"{files.name}" has neither {KYUTAI_FILE} nor the config.json of a Mimi: is it the '
            "right model for this stage?"
        )
    checkpoint = Checkpoint(files, KYUTAI_FILE)
    return _measure(checkpoint), checkpoint


def read_weights(files: ModelFiles) -> MimiWeights:
    """Raises `StageError` unless the file has every tensor of Mimi and no other."""
    shape, checkpoint = find_weights(files)
    is_kyutais = _FIRST_CONV in checkpoint
    tensors = {
        name: checkpoint.take(name, *size)
        if is_kyutais
        else _translate(checkpoint, shape, name, size)
        for name, size in shape.tensors()
    }
    checkpoint.finish()
    if shape.num_quantizers < CODEBOOKS or shape.hidden_size % shape.head_dim:
        raise StageError(
            f'the Mimi of "{files.name}" has {shape.num_quantizers} codebooks and a width of '
            f"{shape.hidden_size}; it needs at least {CODEBOOKS}, and heads of {shape.head_dim}"
        )
    return MimiWeights(shape, tensors)


def encoder_weights(shape: MimiShape, weights: Weights, prefix: str) -> MimiWeights:
    """Take the encoder's half alone, from a model that holds it under transformers' names."""
    half = (each for each in shape.tensors() if not each[0].startswith(("decoder", "upsample")))
    return MimiWeights(
        shape, {name: _translate(weights, shape, name, size, prefix) for name, size in half}
    )


def random_weights(seed: int, *, full: bool = False) -> MimiWeights:
    """A Mimi, small unless `full`, whose codes follow its input. Its output is noise."""
    shape = MimiShape() if full else MimiShape(2, 32, 64, 1, 8, CODEBOOKS, head_dim=16)
    source = RandomWeights(seed)
    tensors = {name: source.take(name, *size) for name, size in shape.tensors()}
    tensors["decoder.model.14.conv.conv.weight"] /= 4  # about as loud as speech
    return MimiWeights(shape, tensors)


def _measure(checkpoint: Checkpoint) -> MimiShape:
    """Kyutai's file comes with no config. The size of a head and the context leave no trace."""
    layer = "encoder_transformer.transformer.layers.{}.linear1.weight"
    codebook = "quantizer.rvq_rest.vq.layers.{}._codebook.cluster_usage"
    inner, width = checkpoint.shape(layer.format(0))[:2]
    return MimiShape(
        num_filters=checkpoint.shape(_FIRST_CONV)[0],
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=checkpoint.how_many(layer),
        codebook_dim=checkpoint.shape("quantizer.rvq_first.input_proj.weight")[0],
        num_quantizers=1 + checkpoint.how_many(codebook),
    )


def _read_config(files: ModelFiles) -> MimiShape | None:
    """None unless these are the files of transformers' Mimi."""
    if not files.find("config.json"):
        return None
    with files.reading("config.json") as path:
        config = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        return mimi_shape(config, files.name) if config.get("model_type") == "mimi" else None


def mimi_shape(config: dict[str, Any], model: str) -> MimiShape:
    """Read transformers' config. Raises `StageError` if it changes what is fixed here."""
    config = config | (config.get("rope_parameters") or {})
    for key, value in _FIXED_BY_MIMI.items():
        if config.get(key, value) != value:
            raise StageError(f'"{model}" has {key} = {config[key]}, not {value}')
    return msgspec.convert(config, MimiShape)


def _translate(
    checkpoint: Weights, shape: MimiShape, name: str, size: tuple[int, ...], prefix: str = ""
) -> Tensor:
    for pattern, replacement in _TO_TRANSFORMERS.items():
        name = re.sub(pattern, replacement, name)
    name = prefix + name
    if not name.endswith("in_proj_weight"):
        return checkpoint.take(name, *size)
    at, width = name.removesuffix("in_proj_weight"), shape.hidden_size
    q, k, v = (checkpoint.take(f"{at}{part}_proj.weight", width, width) for part in "qkv")
    return torch.cat([rope.pair_halves(q, shape.head_dim), rope.pair_halves(k, shape.head_dim), v])

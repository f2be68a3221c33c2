"""A checkpoint is converted once, in two passes: the first measures what the second balances."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from duplex.stage.contract import StageError
from duplex_stages.derived import derived
from duplex_stages.hub import ModelFiles
from duplex_stages.nn.int8.engine import step_inputs
from duplex_stages.nn.shape import DecoderShape
from duplex_stages.nn.tensor_files import Arrays
from duplex_stages.ort.session import open_session

if TYPE_CHECKING:
    from duplex_stages.nn.int8.graph import Levels
    from duplex_stages.ort.int8 import Floats

_FORM = "decoder-int8-2"
_GRAPH = "decoder.onnx"
_SAMPLE_TOKENS = 256
_HEAD_SIZE_STEP = 16  # ONNX Runtime's attention takes no other heads


def can_convert(shape: DecoderShape) -> bool:
    return shape.head_size % _HEAD_SIZE_STEP == 0


def converted(model: str, *, repair: bool = False) -> Path:
    """Return the path of a model's graph."""
    files = ModelFiles(model)
    shape = DecoderShape.read(files)
    if not can_convert(shape):
        raise StageError(
            f'"{model}" has heads of size {shape.head_size}, and quantization "int8" needs a '
            f'multiple of {_HEAD_SIZE_STEP}: set it to "fp16"'
        )
    Arrays(files)  # the result is cached under the files that these two have found
    return derived(files, _FORM, partial(_convert, files, shape), repair=repair) / _GRAPH


def _convert(files: ModelFiles, shape: DecoderShape, folder: Path) -> None:
    from duplex_stages.nn.int8.graph import write_graph  # only a conversion needs onnx

    with TemporaryDirectory(dir=folder) as scratch:
        write_graph(shape, Arrays(files), None, rough := Path(scratch, _GRAPH))
        levels = _measure(rough, shape)
    write_graph(shape, Arrays(files), levels, folder / _GRAPH)


def _measure(graph: Path, shape: DecoderShape) -> "Levels":
    """The same channels are large whatever the text, so any tokens will do.

    They are drawn so that low numbers, which a tokenizer gives to common tokens, are common.
    """
    count = min(_SAMPLE_TOKENS, shape.max_position_embeddings)
    tokens = (shape.vocab_size ** np.random.default_rng(0).uniform(0.5, 1, count)).astype(int)
    inputs = step_inputs([tokens.tolist()], [count], [0]) | {"wanted": np.arange(count)}
    session = open_session(graph, "cpu", 1)
    kv = np.zeros((1, shape.kv_heads, 2 * count, shape.head_size), np.float32)
    inputs |= {each.name: kv for each in session.get_inputs() if each.name not in inputs}
    names = [each.name for each in session.get_outputs() if each.name.startswith("model.")]
    return dict(zip(names, map(_levels, session.run(names, inputs)), strict=True))


def _levels(x: "Floats") -> "Floats":
    """Each token has its own scale, so a huge one, such as the first, counts like any other."""
    sizes = np.linalg.norm(x, axis=1, keepdims=True)
    levels: Floats = np.linalg.norm(x / np.where(sizes, sizes, 1), axis=0)
    return levels

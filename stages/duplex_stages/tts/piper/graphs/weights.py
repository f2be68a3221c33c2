"""A voice's weights are read from its exported graph, by the names that they had in training."""

from collections.abc import Iterator
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from duplex_stages.ort.int8 import Floats


class Conv(NamedTuple):
    """A `Conv` has a weight [outputs, inputs, taps]. If transposed, the first two are swapped."""

    weight: Floats
    bias: Floats
    dilation: int = 1
    stride: int = 1

    @property
    def taps(self) -> int:
        return int(self.weight.shape[2])

    @property
    def reach(self) -> int:
        """How many steps an output depends on, to each side."""
        return self.taps // 2 * self.dilation

    @property
    def matrix(self) -> Floats:
        """The weight as [outputs, taps * inputs]."""
        return self.weight.transpose(0, 2, 1).reshape(len(self.weight), -1)

    def scaled(self, factor: float) -> "Conv":
        """Return the convolution that acts as if its input were `factor` times as large."""
        return self._replace(weight=self.weight * np.float32(factor))


class Weights:
    """`Weights` are those of one speaker. A lookup raises `LookupError` if there is no such part.

    The exporter renames each weight that it has computed, so a layer is found by any input that
    has kept its name, such as the bias.
    """

    def __init__(self, graph: onnx.GraphProto, speaker: int) -> None:
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._makers = {name: node for node in graph.node for name in node.output}
        self._users = {name: node for node in graph.node for name in node.input}
        self._convs = {
            name.rpartition(".")[0]: node
            for node in graph.node
            if node.op_type in ("Conv", "ConvTranspose")
            for name in node.input[1:]
        }
        self._tables = {n.input[1]: n.input[0] for n in graph.node if n.op_type == "Gather"}
        self._speaker = self.table("sid")[speaker] if "sid" in self._tables else None

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        node = self._makers[name]
        inputs = {each: self[each] for each in node.input}
        return np.asarray(ReferenceEvaluator(node).run([name], inputs)[0])  # type: ignore[index]

    def table(self, graph_input: str) -> Floats:
        """Return the embeddings that an input of the graph chooses from."""
        return self[self._tables[graph_input]]

    def affine(self, name: str) -> tuple[Floats, Floats]:
        """Return the shift and the scale of a layer that computes (x - shift) * scale."""
        product = self._users[self._users[f"{name}.m"].output[0]]
        return self[f"{name}.m"].ravel(), self[product.input[1]].ravel()

    def has_conv(self, name: str) -> bool:
        return name in self._convs

    def numbers(self, pattern: str) -> Iterator[int]:
        """Count from 0 for as long as `pattern`, with the number in its {}, names a convolution."""
        return takewhile(lambda number: self.has_conv(pattern.format(number)), count())

    def conv(self, name: str, shift: Floats | float = 0.0) -> Conv:
        """`shift` is added to the bias."""
        node = self._convs[name]
        weight, *bias = (self[each] for each in node.input[1:])
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        [dilation], [stride] = (given.get(key, [1]) for key in ("dilations", "strides"))
        return Conv(weight, (bias or [np.zeros(len(weight), "f")])[0] + shift, dilation, stride)

    def for_speaker(self, name: str, parts: int = 1) -> list[Floats | float]:
        """Return, in equal parts, the constant that the layer `name` makes of the speaker."""
        if self._speaker is None:
            return [0.0] * parts
        conv = self.conv(name)
        return [*np.split(conv.weight[:, :, 0] @ self._speaker + conv.bias, parts)]

"""A graph is written as a series of calls, each of which adds a node and returns its output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import external_data_helper, helper, numpy_helper

Value = str
"""A `Value` is the name of a tensor in the graph."""
Operand = Value | NDArray[Any] | np.generic | None
"""An array becomes a constant, and None leaves an optional input out."""

_OPSETS = {"": 21, "com.microsoft": 1}
_MAX_INLINE_BYTES = 1024
_PAGE_BYTES = 65536  # a weight that starts at a page is mapped, and not copied


class GraphBuilder:
    """A `GraphBuilder` writes large constants to a file at once, so a model of any size fits."""

    def __init__(self, weights: BinaryIO) -> None:
        self.graph = onnx.GraphProto(name="duplex")
        self._weights = weights
        self._names = (f"v{number}" for number in count())

    def input(self, name: str, dtype: DTypeLike, *shape: int | str) -> Value:
        """A size that varies between runs is given by a name."""
        self.graph.input.append(helper.make_tensor_value_info(name, _type(dtype), shape))
        return name

    def output(self, name: str, value: Value, dtype: DTypeLike = np.float32) -> None:
        """Rename `value`, without a copy. Nodes that are added later must use the new name."""
        for node in self.graph.node:
            for names in (node.input, node.output):
                names[:] = [name if each == value else each for each in names]
        self.graph.output.append(helper.make_tensor_value_info(name, _type(dtype), None))

    def constant(self, array: NDArray[Any] | np.generic) -> Value:
        """A large array never enters a protobuf message, which holds at most 2 GB."""
        name = next(self._names)
        if array.nbytes <= _MAX_INLINE_BYTES:
            tensor = numpy_helper.from_array(np.asarray(array), name)
        else:
            tensor = onnx.TensorProto(
                name=name, data_type=_type(array.dtype), dims=array.shape, raw_data=b""
            )
            offset = self._weights.seek(-self._weights.tell() % _PAGE_BYTES, 1)
            length = self._weights.write(np.ascontiguousarray(array).data)
            file = Path(self._weights.name).name
            external_data_helper.set_external_data(tensor, file, offset, length)
            tensor.ClearField("raw_data")
        self.graph.initializer.append(tensor)
        return tensor.name

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> Value:
        """`kind` is an operator, such as "MatMul" or "com.microsoft.BiasGelu"."""
        return self.ops(1, kind, *operands, **attributes)[0]

    def ops(self, outputs: int, kind: str, *operands: Operand, **attributes: Any) -> list[Value]:
        """As `op`, for an operator with several outputs."""
        domain, _, op_type = kind.rpartition(".")
        inputs = [self._name_of(operand) for operand in operands]
        names = [next(self._names) for _ in range(outputs)]
        node = helper.make_node(op_type, inputs, names, domain=domain, **attributes)
        self.graph.node.append(node)
        return names

    def reshape(self, value: Value, *shape: int) -> Value:
        return self.op("Reshape", value, np.array(shape))

    def concat_loop(self, times: Value, piece: Callable[[Value], Value]) -> Value:
        """Join the vectors that `piece` makes of the numbers from 0. It is called only once."""
        outer, self.graph = self.graph, onnx.GraphProto(name=next(self._names))
        number = self.input(next(self._names), np.int64)
        goes_on = self.input(next(self._names), np.bool_)
        joined = self.input(next(self._names), np.float32, "joined")
        self.output(next(self._names), self.op("Identity", goes_on), np.bool_)
        self.output(next(self._names), self.op("Concat", joined, piece(number), axis=0))
        body, self.graph = self.graph, outer
        return self.op("Loop", times, np.True_, np.empty(0, np.float32), body=body)

    def _name_of(self, operand: Operand) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        return self.constant(operand)


@contextmanager
def building(path: Path) -> Iterator[GraphBuilder]:
    """Write the graph to `path`, and its weights to a file beside it that ends in .bin."""
    with path.with_suffix(".bin").open("wb") as weights:
        yield (builder := GraphBuilder(weights))
    opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
    model = helper.make_model(builder.graph, ir_version=10, opset_imports=opsets)
    path.write_bytes(model.SerializeToString())


def _type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

"""CUDA graphs speed up steps that would otherwise wait on kernel launches."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from duplex.stage.eager import is_eager
from duplex_stages.sleep.parts import Sleeper

Size = TypeVar("Size", bound=Hashable)
Inputs = TypeVar("Inputs", bound=tuple[Tensor, ...])

_MIN_LENGTH = 128
_DEVICE_TYPES = ("cuda",)


def can_capture(device: torch.device) -> bool:
    """Whether steps on this device run as graphs, and so are padded to a few shapes."""
    return device.type in _DEVICE_TYPES


class Graphs(Sleeper, Generic[Size]):
    """`Graphs` captures one graph of `run` for each size, all up front.

    `run` finds its input in tensors that outlive it, and is really run once for each size.
    """

    sleep_order = -2

    def __init__(self, run: Callable[[Size], Tensor], sizes: Iterable[Size]) -> None:
        """Give the largest size first, so that the others fit in the memory it leaves."""
        self._graphs: dict[Size, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._eager = run if is_eager() else None
        if self._eager:
            return
        self._run, self._sizes = run, list(sizes)
        # The stream that torch would choose stays on the device of the process's first capture.
        self._stream = torch.cuda.Stream()
        self._capture(is_first=True)

    def sleep(self) -> None:
        """A graph holds the addresses of its tensors, which are about to move."""
        self._graphs.clear()

    @torch.inference_mode()
    def wake(self) -> None:
        """A capture runs nothing, so the model's state stays as it was."""
        if self._eager:
            return
        with torch.cuda.device(self._stream.device):
            self._capture(is_first=False)

    def _capture(self, *, is_first: bool) -> None:
        pool = torch.cuda.graph_pool_handle()
        for size in self._sizes:
            if is_first:
                self._run(size)  # libraries pick kernels and allocate on a first call
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, self._stream):
                self._graphs[size] = graph, self._run(size)

    def __call__(self, size: Size) -> Tensor:
        """The result lasts until the next call, of any size."""
        if self._eager:
            return self._eager(size)
        graph, result = self._graphs[size]
        graph.replay()
        return result


class RowGraphs(Generic[Inputs]):
    """`RowGraphs` captures a step for the first 1, 2, 4... rows of its inputs, and for all.

    `inputs` is a named tuple of tensors [rows, ...], which the caller fills before each call. The
    rows that only pad a batch keep what they had, so the step must not mix rows.
    """

    def __init__(self, step: Callable[[Inputs], Tensor], inputs: Inputs) -> None:
        self.inputs, self._most = inputs, len(inputs[0])
        sizes = {min(bucket(rows + 1), self._most) for rows in range(self._most)}
        self._graphs = Graphs(
            lambda rows: step(type(inputs)(*(each[:rows] for each in inputs))),
            sorted(sizes, reverse=True),
        )

    def __call__(self, rows: int) -> Tensor:
        """The result has `rows` rows, and lasts until the next call."""
        return self._graphs(min(bucket(rows), self._most))[:rows]


def upload(into: Tensor, rows: ArrayLike) -> None:
    """Fill a tensor's first rows from the host, without waiting for the device's earlier work."""
    values = torch.from_numpy(np.ascontiguousarray(rows)).to(into.dtype)
    into[: len(values)].copy_(values.pin_memory() if into.is_cuda else values, non_blocking=True)


def bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()


def length_bucket(length: int) -> int:
    return max(_MIN_LENGTH, bucket(length))

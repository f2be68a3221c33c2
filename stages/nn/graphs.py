"""CUDA graphs for steps of one token a row, which would otherwise wait on kernel launches."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.nn.attention import Block
from stages.nn.slots import SCRATCH_SLOT

_SHORTEST = 128


def _bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()


class StepGraphs:
    """One graph for each power of two of rows and of length, all captured up front."""

    def __init__(
        self, run: Callable[[Tensor, Block], Tensor], sample: Tensor, rows: int, length: int
    ) -> None:
        """`run` maps embeddings and a block to hidden states; `sample` is one embedding."""
        self._graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self._embeddings = sample.new_zeros(_bucket(rows), len(sample))
        pool = torch.cuda.graph_pool_handle()
        # Largest first, so that the others fit in the memory it leaves in the pool.
        for row_bits in reversed(range(_bucket(rows).bit_length())):
            for length_bits in reversed(
                range(_bucket(max(1, -(-length // _SHORTEST))).bit_length())
            ):
                size = 1 << row_bits, _SHORTEST << length_bits
                indices = torch.from_numpy(_padding(*size)).to(sample.device)
                inputs = self._embeddings[: size[0]], Block(indices[:, :1], indices[:, 1:])
                run(*inputs)  # libraries pick kernels and allocate on a first call
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool):
                    hidden = run(*inputs)
                self._graphs[size] = graph, indices, hidden

    def run(
        self, embeddings: Tensor, positions: NDArray[np.int64], table: NDArray[np.int64]
    ) -> Tensor:
        rows, length = table.shape
        size = _bucket(rows), max(_SHORTEST, _bucket(length))
        graph, indices, hidden = self._graphs[size]
        padded = _padding(*size)
        padded[:rows, :1] = positions
        padded[:rows, 1:] = table[:, :1]
        padded[:rows, 1 : 1 + length] = table
        indices.copy_(torch.from_numpy(padded))
        self._embeddings[:rows] = embeddings
        graph.replay()
        return hidden[:rows].clone()


def _padding(rows: int, length: int) -> NDArray[np.int64]:
    """Each row's position and then its table, for rows that stand alone in the scratch slot."""
    indices = np.full((rows, 1 + length), SCRATCH_SLOT)
    indices[:, 0] = 0
    return indices

"""Chunks of any length share a batch: each is padded, and masks keep the padding from counting.

The encoder, the solver and HiFT each copy their rows into a tuple of inputs, and run one step on it
that a CUDA graph can hold. A graph's inputs have room for the largest batch. Without a graph, they
are made to measure.
"""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

T = TypeVar("T")


class Extent(NamedTuple):
    """An `Extent` is the size of a padded batch."""

    rows: int
    frames: int  # of a chunk
    past: int  # the frames before the chunk that attention looks back over


def padded(rows: Sequence[NDArray[Any]], length: int) -> NDArray[Any]:
    """Each [time, ...] -> [rows, length, ...], with zeros at the end."""
    stacked = np.zeros((len(rows), length, *rows[0].shape[1:]), rows[0].dtype)
    for line, row in zip(stacked, rows, strict=True):
        line[: len(row)] = row
    return stacked


def within(counts: Tensor, length: int) -> Tensor:
    """[rows] -> [rows, length], which is true for each row's first `counts`."""
    return torch.arange(length, device=counts.device) < counts[:, None]


def tail_places(counts: Tensor, tail: Tensor) -> Tensor:
    """Where to gather the next `tail` [rows, time, width], once it has `counts` more after it."""
    places = counts[:, None] + torch.arange(tail.shape[1], device=counts.device)
    return places[:, :, None].expand_as(tail)


def continued(tail: Tensor, x: Tensor, places: Tensor) -> Tensor:
    """Put `tail` before x [rows, time, width], and then fill it anew from `places`."""
    x = torch.cat((tail, x), 1)
    tail.copy_(x.gather(1, places))
    return x


def finish(work: Generator[None, None, T]) -> T:
    """Do, without a pause, work that could be paused."""
    try:
        while True:
            next(work)
    except StopIteration as stop:
        result: T = stop.value
        return result

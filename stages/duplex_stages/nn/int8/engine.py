"""One run of the graph advances any rows, each by any number of tokens."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duplex_stages.derived import loading
from duplex_stages.nn.int8.store import Row, Store
from duplex_stages.nn.shape import DecoderShape
from duplex_stages.options import ModelConfig
from duplex_stages.ort.session import ElasticSession


class Int8Engine:
    """An `Int8Engine` runs a converted decoder, and owns its KV."""

    def __init__(
        self, graph: Path, shape: DecoderShape, config: ModelConfig, tokens: int, positions: int
    ) -> None:
        """It holds the KV of `tokens`. A row and the longest piece of a step fit in `positions`."""
        self.pool = Store(shape, tokens, positions, config.batch_size)
        # The flash kernel rounds a row's token differently if a neighbour is reading a prompt, and
        # eight bits magnify the difference. The plain one is as fast.
        os.environ["ORT_GQA_DISABLE_FLASH_ATTENTION"] = "1"
        with loading(graph.parent):
            self._elastic = ElasticSession(graph, config)
        self._session = self._elastic.session
        self._binding = self._session.io_binding()
        self._bound = range(0)
        self._vocabulary_size = shape.vocab_size
        layers = range(shape.num_hidden_layers)
        self._kv_names = [f"{kind}.{layer}" for layer in layers for kind in ("keys", "values")]

    def use_threads(self, *, alone: bool) -> None:
        self._elastic.use_threads(alone=alone)

    def step(
        self, rows: Sequence[Row], pieces: Sequence[Sequence[int]], wanted: Sequence[int]
    ) -> NDArray[np.float32]:
        for row, piece in zip(rows, pieces, strict=True):
            row.grow(len(piece))
        try:
            return self._run(rows, pieces, wanted)
        except BaseException:
            for row, piece in zip(rows, pieces, strict=True):
                row.truncate(len(row) - len(piece))  # or half-written KV would be reused
            raise

    def _run(
        self, rows: Sequence[Row], pieces: Sequence[Sequence[int]], wanted: Sequence[int]
    ) -> NDArray[np.float32]:
        strips = range(min(row.strip for row in rows), max(row.strip for row in rows) + 1)
        if strips != self._bound:
            self._bind_kv(strips)
        inputs = step_inputs(pieces, [*map(len, rows)], [row.strip - strips.start for row in rows])
        inputs["wanted"] = np.array(wanted, np.int64)
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)
        logits = np.empty((len(wanted), self._vocabulary_size), np.float32)
        self._binding.bind_output("logits", *address(logits))
        self._session.run_with_iobinding(self._binding)
        return logits

    def _bind_kv(self, strips: range) -> None:
        """Attention writes in place when its past and its present have the same address."""
        self._bound = strips
        for name, tensor in zip(self._kv_names, self.pool.kv, strict=True):
            place = address(tensor[strips.start : strips.stop])
            self._binding.bind_input(name, *place)
            self._binding.bind_output(f"new.{name}", *place)


def step_inputs(
    pieces: Sequence[Sequence[int]], lengths: Sequence[int], places: Sequence[int]
) -> dict[str, NDArray[Any]]:
    """Each piece takes its row to its length. Strips at the places between are idle."""
    placed = zip(places, pieces, strict=True)
    packed = np.array([(place, index) for place, piece in placed for index in range(len(piece))])
    padded = np.zeros(packed.max(axis=0) + 1, np.int64)
    padded[*packed.T] = np.arange(len(packed))
    counts, lasts = np.zeros((2, len(padded)), np.int32)
    counts[places], lasts[places] = [*map(len, pieces)], np.array(lengths) - 1
    return {
        "tokens": np.concatenate(pieces, dtype=np.int64),
        "padded": padded,
        "packed": packed @ (padded.shape[1], 1),
        "counts": counts,
        "lasts": lasts,
        "longest": np.array(max(lengths), np.int32),
    }


def address(array: NDArray[np.float32]) -> tuple[Any, ...]:
    return "cpu", 0, np.float32, array.shape, array.ctypes.data

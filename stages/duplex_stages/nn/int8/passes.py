"""A small backbone that makes many short passes, as a code predictor does, is one 8-bit graph."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec.structs import replace

from duplex_stages.nn.int8.engine import address, step_inputs
from duplex_stages.nn.int8.graph import ArrayWeights, write_backbone
from duplex_stages.nn.shape import DecoderShape
from duplex_stages.options import ModelConfig
from duplex_stages.ort.int8 import Floats
from duplex_stages.ort.session import ElasticSession


class Int8Passes:
    """`Int8Passes` takes all its rows from position 0 onwards together, and owns their KV."""

    def __init__(
        self, shape: DecoderShape, weights: ArrayWeights, config: ModelConfig, positions: int
    ) -> None:
        os.environ["ORT_GQA_DISABLE_FLASH_ATTENTION"] = "1"  # as `Int8Engine` explains
        with TemporaryDirectory() as scratch:  # a file that is mapped outlives its name
            graph = Path(scratch, "backbone.onnx")
            write_backbone(replace(shape, max_position_embeddings=positions), weights, graph)
            self._elastic = ElasticSession(graph, config)
        self.use_threads = self._elastic.use_threads
        self._binding = self._elastic.session.io_binding()
        size = config.batch_size, shape.kv_heads, positions, shape.head_size
        self._kv = {
            f"{kind}.{layer}": np.zeros(size, np.float32)
            for layer in range(shape.num_hidden_layers)
            for kind in ("keys", "values")
        }
        self._rows = 0

    def __call__(self, x: Floats, rows: int, length: int) -> Floats:
        """x [rows * new, width] takes each row to `length`. Returns the last norm's output."""
        if rows != self._rows:
            self._rows = rows
            for name, tensor in self._kv.items():
                self._binding.bind_input(name, *address(tensor[:rows]))
                self._binding.bind_output(f"new.{name}", *address(tensor[:rows]))
        inputs = step_inputs([range(len(x) // rows)] * rows, [length] * rows, [*range(rows)])
        del inputs["tokens"]
        for name, array in (inputs | {"embeddings": x}).items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output("states", *address(states := np.empty_like(x)))
        self._elastic.session.run_with_iobinding(self._binding)
        return states

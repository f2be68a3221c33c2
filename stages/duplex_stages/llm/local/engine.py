"""The `decoder` stage runs on one of two engines, and imports only the one that it uses."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import structlog
from numpy.typing import NDArray

from duplex.stage.contract import StageError
from duplex_stages.llm.local.config import DecoderConfig
from duplex_stages.nn.prefix_cache import KVPool
from duplex_stages.nn.shape import DecoderShape


class Engine(Protocol):
    """An `Engine` turns tokens into logits, and keeps their KV in rows from its `pool`."""

    @property
    def pool(self) -> KVPool[Any]: ...

    def use_threads(self, *, alone: bool) -> None: ...

    def step(
        self, rows: Sequence[Any], pieces: Sequence[Sequence[int]], wanted: Sequence[int]
    ) -> NDArray[np.float32]:
        """Append a piece to each row, and return logits [len(wanted), vocabulary].

        `wanted` are the tokens that they follow, counted through the pieces end to end.
        """


def load_engine(config: DecoderConfig, shape: DecoderShape, context_tokens: int) -> Engine:
    if config.is_int8:
        from duplex_stages.nn.int8.conversion import converted
        from duplex_stages.nn.int8.engine import Int8Engine

        positions = context_tokens + max(config.prefill_tokens, config.max_guesses) + 2
        try:
            graph = converted(config.model)
            return Int8Engine(graph, shape, config, config.cache_tokens, positions)
        except StageError as error:
            if config.quantization != "auto":
                raise
            structlog.get_logger().warning("using fp16, as int8 cannot run", cause=str(error))
    from duplex_stages.llm.local.torch_engine import load_torch_engine

    return load_torch_engine(config, context_tokens)

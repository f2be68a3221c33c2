"""On a GPU, over several ranks or at full precision, the `decoder` stage uses the paged engine."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplex_stages.hub import ModelFiles
from duplex_stages.llm.local.config import DecoderConfig
from duplex_stages.nn.layers.linear import place
from duplex_stages.nn.paged.batcher import Batcher
from duplex_stages.nn.paged.decoder import Decoder
from duplex_stages.nn.paged.ranks import Recipe
from duplex_stages.nn.paged.slots import Row
from duplex_stages.options import ModelConfig
from duplex_stages.threads import use_torch_threads


class TorchEngine:
    """A `TorchEngine` is a decoder and its batcher, as an `Engine`."""

    def __init__(
        self, config: ModelConfig, decoder: Decoder, batcher: Batcher, context_tokens: int
    ) -> None:
        self._config, self._decoder, self._batcher = config, decoder, batcher
        batcher.capture_graphs(config.batch_size, context_tokens)
        self.pool = batcher.pool

    def use_threads(self, *, alone: bool) -> None:
        use_torch_threads(self._config, alone=alone)

    @torch.inference_mode()
    def step(
        self, rows: Sequence[Row], pieces: Sequence[Sequence[int]], wanted: Sequence[int]
    ) -> NDArray[np.float32]:
        hidden = self._read(rows, pieces)
        if not wanted:
            return np.empty((0, self._decoder.shape.vocab_size), np.float32)
        return self._decoder.logits(hidden[[*wanted]]).float().cpu().numpy()

    def _read(self, rows: Sequence[Row], pieces: Sequence[Sequence[int]]) -> Tensor:
        """Append a piece to each row, and return the states of all the pieces end to end."""
        tokens = torch.from_numpy(np.concatenate(pieces)).to(self._decoder.placement.device)
        embeddings = self._decoder.embed(tokens).split([*map(len, pieces)])
        return torch.cat(self._batcher.step(rows, embeddings))


def load_torch_engine(config: DecoderConfig, context_tokens: int) -> TorchEngine:
    use_torch_threads(config)
    load = partial(Decoder.load, ModelFiles(config.model))
    weights = "fp16" if config.quantization == "fp16" or config.is_int8 else "none"
    decoder = load(place(config.device, config.dtype, weights))
    batcher = Batcher(decoder, config.cache_tokens, Recipe(load, config.context_parallel))
    return TorchEngine(config, decoder, batcher, context_tokens)

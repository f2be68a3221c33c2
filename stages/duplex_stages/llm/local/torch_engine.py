"""On a GPU, over several ranks or at full precision, the `decoder` stage uses the paged engine."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from duplex_stages.hub import ModelFiles
from duplex_stages.llm.local.config import DecoderConfig
from duplex_stages.nn.layers.linear import place
from duplex_stages.nn.paged.batcher import Batcher
from duplex_stages.nn.paged.decoder import Decoder
from duplex_stages.nn.paged.ranks import Recipe
from duplex_stages.nn.paged.slots import Row
from duplex_stages.threads import use_torch_threads


class TorchEngine:
    """A `TorchEngine` is a decoder and its batcher, as an `Engine`."""

    def __init__(self, config: DecoderConfig, context_tokens: int) -> None:
        use_torch_threads(config)
        self._config = config
        load = partial(Decoder.load, ModelFiles(config.model))
        weights = "fp16" if config.quantization == "fp16" or config.is_int8 else "none"
        self._decoder = load(place(config.device, config.dtype, weights))
        recipe = Recipe(load, config.context_parallel)
        self._batcher = Batcher(self._decoder, config.cache_tokens, recipe)
        self._batcher.capture_graphs(config.batch_size, context_tokens)
        self.pool = self._batcher.pool

    def use_threads(self, *, alone: bool) -> None:
        use_torch_threads(self._config, alone=alone)

    @torch.inference_mode()
    def step(
        self, rows: Sequence[Row], pieces: Sequence[Sequence[int]], wanted: Sequence[int]
    ) -> NDArray[np.float32]:
        decoder = self._decoder
        tokens = torch.from_numpy(np.concatenate(pieces)).to(decoder.placement.device)
        hidden = self._batcher.step(rows, decoder.embed(tokens).split([*map(len, pieces)]))
        if not wanted:
            return np.empty((0, decoder.shape.vocab_size), np.float32)
        return decoder.logits(torch.cat(hidden)[[*wanted]]).float().cpu().numpy()

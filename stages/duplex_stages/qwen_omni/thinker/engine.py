"""The engine turns tokens, clips and pictures into logits, and keeps what the Talker will need."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from duplex.stage.payloads import LISTEN_RATE_HZ, AudioPart
from duplex_stages.llm.local.torch_engine import TorchEngine
from duplex_stages.nn.layers.linear import fitting
from duplex_stages.nn.paged.batcher import Batcher
from duplex_stages.nn.paged.decoder import Decoder
from duplex_stages.nn.paged.slots import Row
from duplex_stages.qwen_omni.checkpoint import OmniPart
from duplex_stages.qwen_omni.config import ThinkerConfig
from duplex_stages.qwen_omni.thinker.audio_encoder import AudioEncoder, AudioShape
from duplex_stages.qwen_omni.thinker.media import MediaToken, Medium, runs
from duplex_stages.qwen_omni.thinker.vision_encoder import VisionEncoder, VisionShape
from duplex_stages.threads import use_torch_threads


class ThinkerEngine(TorchEngine):
    """A `ThinkerEngine` is the `Engine` of the Thinker's writer."""

    @torch.inference_mode()
    def __init__(self, config: ThinkerConfig, part: OmniPart, tap: int) -> None:
        """The Talker hears sound and pictures as the residual stream after `tap` layers."""
        use_torch_threads(config)
        layers = part.layers()
        with fitting(config, "the Thinker", "replies", "cache_tokens"):
            audio = part.read(AudioShape, "thinker_config", "audio_config")
            self._hear = AudioEncoder(audio, layers.under("audio_tower"))
            if config.sees:
                vision = part.read(VisionShape, "thinker_config", "vision_config")
                self._see = VisionEncoder(vision, layers.under("visual"))
            else:
                part.weights.leave_out("thinker.visual.")
            decoder = Decoder(part.decoder_shape(), part.weights, layers.placement, "thinker.")
            part.weights.finish()
            decoder.tap = tap
            batcher = Batcher(decoder, config.cache_tokens)
            super().__init__(config, decoder, batcher, config.context_tokens)
            # They are kept by slot, so they are shared, rolled back and dropped with the KV.
            self._tapped = batcher.shard.store.new_empty(self.pool.size, decoder.shape.hidden_size)
            self._hear(AudioPart.of(bytes(2 * LISTEN_RATE_HZ)))  # to warm up

    def _read(self, rows: Sequence[Row], pieces: Sequence[Sequence[int]]) -> Tensor:
        tokens, sizes = [*chain(*pieces)], [*map(len, pieces)]
        x, media = self.embed(tokens), [*runs(tokens)]
        for place, medium, own in media:
            features = self._encoded(medium, own)
            if (more := features.shape[1] - x.shape[1]) > 0:
                x = pad(x, (0, more))
            x[place, : features.shape[1]] = features
        hidden, tapped = torch.cat(self._batcher.step(rows, x.split(sizes))).chunk(2, dim=1)
        if media:
            slots = [row.slots[-size:] for row, size in zip(rows, sizes, strict=True)]
            self._tapped[torch.from_numpy(np.concatenate(slots))] = tapped
        return hidden

    @torch.inference_mode()
    def embed(self, tokens: Sequence[int], slots: NDArray[np.int64] | None = None) -> Tensor:
        """[tokens, width]. Media that have been read into `slots` give their tapped states."""
        numbers = [0 if isinstance(token, MediaToken) else token for token in tokens]
        x = self._decoder.embed(torch.tensor(numbers, device=self._tapped.device))
        if slots is not None:
            for place, _, _ in runs(tokens):
                x[place] = self._tapped[torch.from_numpy(slots[place])]
        return x

    def _encoded(self, medium: Medium, own: slice) -> Tensor:
        whole, part = medium.embeddings, medium.part
        if whole is None:
            whole = (
                self._hear(part) if isinstance(part, AudioPart) else self._see(part, medium.grid)
            )
        medium.embeddings = whole if own.stop < len(whole) else None
        return whole[own]

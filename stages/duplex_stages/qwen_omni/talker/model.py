"""The Talker's prompt is the user's messages and then nine positions, written as text/code:

    im_start/-  assistant/-  newline/-  PAD/nothink  PAD/think_bos  PAD/think_eos  PAD/voice
    BOS/pad  first token/bos

The user's messages only grow from reply to reply, so their KV is kept for each session.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from duplex.stage.contract import StageError
from duplex_stages.nn.layers.linear import fitting
from duplex_stages.nn.paged.decoder import Backbone
from duplex_stages.nn.prefix_cache import PrefixCache
from duplex_stages.options import with_overrides
from duplex_stages.qwen_omni.checkpoint import OmniPart
from duplex_stages.qwen_omni.config import TalkerConfig
from duplex_stages.qwen_omni.payloads import MARK_ROWS, Embeddings, TalkerPrompt
from duplex_stages.qwen_speech.frame_loop import MAX_NEW_POSITIONS, FrameLoop, TalkerRow
from duplex_stages.qwen_speech.talker import Talker, text_projection


class _TalkerKeys(msgspec.Struct):
    """`_TalkerKeys` holds what we read of `talker_config`, apart from its two decoders."""

    thinker_hidden_size: int
    num_code_groups: int
    speaker_id: dict[str, int]
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int
    codec_pad_id: int
    codec_bos_id: int
    codec_eos_token_id: int


class Speaking(NamedTuple):
    """A `Speaking` is one reply that has a row in the frame loop."""

    row: TalkerRow
    heard: list[int]  # stands for each position of the user's messages
    pad: Tensor
    eos: Tensor


class OmniTalker:
    """An `OmniTalker` brings the Thinker's rows to the frame loop."""

    @torch.inference_mode()
    def __init__(self, config: TalkerConfig) -> None:
        self._config, part = config, OmniPart(config, "talker")
        self._keys = keys = part.read(_TalkerKeys, "talker_config")
        shape, layers = part.decoder_shape(), part.layers()
        self._placement = layers.placement
        with fitting(config, "the Talker", "replies", "context_tokens"):
            self._from_text, self._from_hidden = (
                text_projection(
                    layers.under(name),
                    keys.thinker_hidden_size,
                    shape.intermediate_size,
                    shape.hidden_size,
                )
                for name in ("text_projection", "hidden_projection")
            )
            talker = Talker(
                Backbone(shape, part.weights, layers.placement, layers.prefix),
                part.decoder_shape("code_predictor_config"),
                layers,
                codebooks=keys.num_code_groups,
                end_code=keys.codec_eos_token_id,
                config=config,
            )
            part.weights.finish()
            self.loop = FrameLoop(talker, config.context_tokens)
        self.prefix_cache = PrefixCache(self.loop.batcher.pool)

    @torch.inference_mode()
    def join(self, session: int, prompt: TalkerPrompt, seed: int) -> Speaking:
        """Raises `StageError` if the prompt is not for this Talker, or leaves no room to speak."""
        keys, embed, asked = self._keys, self.loop.talker.embed, prompt.sampling
        if prompt.voice not in keys.speaker_id:
            raise StageError(f'the Talker\'s model has no voice "{prompt.voice}"')
        rows, data = self._tensor(prompt.rows), prompt.rows.data
        size = len(data) // len(rows)
        heard = [hash(data[at * size : (at + 1) * size]) for at in range(len(prompt.is_media))]
        kept = self.prefix_cache.fork(session, heard)
        kept.positions = np.array(prompt.positions, np.int64).reshape(-1, 3)
        rows, is_media = rows[len(kept) :], prompt.is_media[len(kept) :]
        x = self._from_text(rows)
        if media := np.flatnonzero(is_media).tolist():
            x[media] = self._from_hidden(rows[media])
        pad, bos, eos = x[MARK_ROWS - 3 + len(is_media) :].clone()
        codes = keys.codec_nothink_id, keys.codec_think_bos_id, keys.codec_think_eos_id
        opening = embed([*codes, keys.speaker_id[prompt.voice], keys.codec_pad_id])
        opening += torch.stack([pad] * 4 + [bos])
        own = {"temperature": asked.audio_temperature, "top_k": asked.audio_top_k}
        row = self.loop.join(
            torch.cat((x[:-3], opening)),
            embed([keys.codec_bos_id]),
            with_overrides(self._config.sampling, **own),
            with_overrides(self._config.predictor_sampling, **own),
            seed if asked.seed is None else asked.seed,
            kept,
        )
        return Speaking(row, heard, pad, eos)

    @torch.inference_mode()
    def text_rows(self, pieces: Sequence[Embeddings]) -> Tensor:
        return self._from_text(torch.cat([*map(self._tensor, pieces)]))

    def step(self, rows: Sequence[TalkerRow]) -> dict[TalkerRow, list[int]]:
        self.prefix_cache.make_room(len(rows) * MAX_NEW_POSITIONS)
        return self.loop.step(rows)

    def leave(self, session: int, speaking: Speaking, *, aside: bool) -> None:
        kept = speaking.row.kv.fork(len(speaking.heard))
        self.prefix_cache.keep(session, speaking.heard, kept, 0, aside=aside)
        self.loop.leave(speaking.row)

    def _tensor(self, rows: Embeddings) -> Tensor:
        if rows.width != self._keys.thinker_hidden_size:
            raise StageError("the Thinker and the Talker are not of the same model")
        return rows.tensor().to(self._placement.device, self._placement.dtype)

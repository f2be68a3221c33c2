"""Qwen3-TTS lays out its prompt here. Each position is a row of text plus a row of codes.

    text:   instruction  role  PAD ...      PAD    BOS  transcript, text, EOS, PAD ...
    codes:  -            -     language ... voice  pad  bos, the clip's frames, new frames

When the text is fed whole, all of it lies over `pad`, and only PAD over the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from duplex.stage.language_tags import code_of
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import fitting, place
from duplex_stages.nn.paged.decoder import Backbone
from duplex_stages.qwen_speech.frame_loop import FrameLoop, TalkerRow
from duplex_stages.qwen_speech.talker import Talker, text_projection
from duplex_stages.tts.qwen3.checkpoint import TalkerCheckpoint
from duplex_stages.tts.qwen3.cloning import Clone, Cloner
from duplex_stages.tts.qwen3.config import Qwen3TalkerConfig

_LANGUAGES = {"zh": "chinese", "en": "english", "de": "german", "es": "spanish", "fr": "french"}
_LANGUAGES |= {"it": "italian", "ja": "japanese", "ko": "korean", "pt": "portuguese"}
_LANGUAGES |= {"ru": "russian"}


class Opening(NamedTuple):
    """An `Opening` is how every passage of one reply begins."""

    prompt: Tensor
    codes: Tensor  # the given rows of the code track
    transcript: list[int]
    frames: list[list[int]]  # of the clip

    @property
    def positions(self) -> int:
        return len(self.prompt) + len(self.codes) + len(self.transcript)


class Qwen3Tts:
    """A `Qwen3Tts` holds the weights and the frame loop, and turns tokens into the loop's rows."""

    def __init__(self, config: Qwen3TalkerConfig) -> None:
        checkpoint = TalkerCheckpoint(config)
        self._config, self._tokenizer, self._shape = config, checkpoint.tokenizer, checkpoint.shape
        self.codec = checkpoint.codec.format
        self.cloner = Cloner(checkpoint, config.model) if config.task == "Base" else None
        shape, weights = checkpoint.shape.talker_config, checkpoint.weights
        with fitting(config, "the Talker", "replies", "context_tokens"):
            placement = place(config.device, config.dtype, config.weight_format, blocked=True)
            self._layers = layers = Layers(weights, placement, "talker.")
            inner, width = shape.text_hidden_size, checkpoint.talker.hidden_size
            table = weights.take("talker.model.text_embedding.weight", shape.text_vocab_size, inner)
            narrowest = min(table.dtype, placement.dtype, key=lambda dtype: dtype.itemsize)
            self._table = table.to(placement.device, narrowest, copy=True)
            self._project = text_projection(layers.under("text_projection"), inner, inner, width)
            self._talker = Talker(
                Backbone(checkpoint.talker, weights, placement, layers.prefix),
                checkpoint.predictor,
                layers,
                codebooks=shape.num_code_groups,
                end_code=shape.codec_eos_token_id,
                config=config,
            )
            weights.finish()
            self.loop = FrameLoop(self._talker, config.context_tokens)
        top = self._shape
        marks = self._text([top.tts_pad_token_id, top.tts_bos_token_id, top.tts_eos_token_id])
        self._pad, self._bos, self._eos = marks.split(1)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def opening(self, voice: Clone | str, instructions: str, tag: str | None) -> Opening:
        """`voice` is a clone or a speaker's name, and is empty if `instructions` describe it."""
        top, shape, embed = self._shape, self._shape.talker_config, self._talker.embed
        header = [top.im_start_token_id, *self.encode("assistant\n")]
        if instructions:
            request = [*self.encode(f"user\n{instructions}"), top.im_end_token_id]
            header = [top.im_start_token_id, *request, *self.encode("\n"), *header]
        language = self._language(tag, voice if isinstance(voice, str) else "")
        think = shape.codec_think_id if language else shape.codec_nothink_id
        marks = embed([think, shape.codec_think_bos_id, *language, shape.codec_think_eos_id])
        codes, transcript, frames = embed([shape.codec_bos_id]), [], []
        if isinstance(voice, Clone):
            marks = torch.cat([marks, self._layers.placement.tensor(voice.vector[None])])
            transcript, frames = self.encode(voice.transcript), voice.frames
        elif voice and shape.spk_id:
            marks = torch.cat([marks, embed([shape.spk_id[voice]])])
        if frames:
            heard = self._talker.embed_frames(torch.tensor(frames, device=codes.device))
            codes = torch.cat([codes, heard])
        prompt = [self._text(header), marks + self._pad, embed([shape.codec_pad_id]) + self._bos]
        return Opening(torch.cat(prompt), codes, transcript, frames)

    def begin(self, opening: Opening, seed: str, whole: Sequence[int] | None = None) -> TalkerRow:
        """Begin a passage whose tokens are given `whole`, or else are to be fed."""
        prompt, config = opening.prompt, self._config
        if whole is not None:
            text = torch.cat([self._text([*opening.transcript, *whole]), self._eos])
            pad = self._talker.embed([self._shape.talker_config.codec_pad_id])
            prompt = torch.cat([prompt, text + pad])
        row = self.loop.join(
            prompt, opening.codes, config.sampling, config.subtalker_sampling, seed
        )
        row.min_frames = 2  # as the makers have it, or some texts would make no sound
        if whole is None:
            self.feed(row, opening.transcript, is_last=False)
        else:
            row.end_text(self._pad[0])
        return row

    def feed(self, row: TalkerRow, tokens: Sequence[int], *, is_last: bool) -> None:
        if tokens:
            row.feed(self._text(tokens))
        if is_last:
            row.feed(self._eos)
            row.end_text(self._pad[0])

    def _text(self, tokens: Sequence[int]) -> Tensor:
        return self._project(self._table[list(tokens)].to(self._layers.placement.dtype))

    def _language(self, tag: str | None, speaker: str) -> list[int]:
        """The language's code, or none to let the model tell it from the text."""
        shape, name = self._shape.talker_config, _LANGUAGES.get(code_of(tag or ""))
        dialect = (shape.spk_is_dialect or {}).get(speaker)
        if isinstance(dialect, str) and name in ("chinese", None):
            name = dialect
        return [shape.codec_language_id[name]] if name in shape.codec_language_id else []

"""Whisper on CTranslate2, reading a window only a little longer than the speech."""

import json
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import ctranslate2
import numpy as np
from tokenizers import Tokenizer

from duplex.audio.formats import Samples
from duplex.pipeline.payloads import LISTEN_RATE_HZ
from duplex.pipeline.stage import StageError
from stages.cascade.mel import HOP, log_mel
from stages.cascade.options import device_index
from stages.cascade.whisper_conversion import converted
from stages.hub import ModelFiles

if TYPE_CHECKING:
    from stages.cascade.asr import WhisperConfig

_FULL_WINDOW_S = 30
_MOST_TOKENS = 224
_TOKENS_PER_S = 8  # brisk English takes 5
_REPEATED = re.compile(r"\b(\w.{5,}?)(?:\W+\1\b)+|\b(\w+)(?:\W+\2\b){3,}", re.IGNORECASE)
_SOUND_LABEL = re.compile(r"\[[^\]]*\]|\([^)]*\)|\*[^*]*\*|♪")  # as in "[BLANK_AUDIO]"


class _Reading(NamedTuple):
    text: str
    ran_on: bool


class Whisper:
    def __init__(self, config: "WhisperConfig") -> None:
        self._config = config
        device = config.device.partition(":")[0]
        if device == "cuda" and device_index(config.device) >= ctranslate2.get_cuda_device_count():
            raise StageError(f'device is "{config.device}", but CTranslate2 finds no such GPU')
        compute_type = config.dtype if config.quantization == "none" else f"int8_{config.dtype}"
        if compute_type not in (supported := ctranslate2.get_supported_compute_types(device)):
            raise StageError(
                f"dtype and quantization ask for {compute_type}; this {device} has "
                + ", ".join(sorted(supported))
            )
        files = ModelFiles(config.model)
        folder = converted(files, compute_type)
        try:
            self._model = ctranslate2.models.Whisper(
                str(folder),
                device,
                device_index=device_index(config.device),
                compute_type=compute_type,
                intra_threads=config.threads,
            )
        except (RuntimeError, ValueError) as error:
            raise StageError(
                f"cannot load {folder} ({error}): delete it to convert anew"
            ) from error
        with files.reading("tokenizer.json") as path:
            self._tokenizer = Tokenizer.from_file(str(path))
        with files.reading("generation_config.json") as path:
            self._languages = set(json.loads(path.read_bytes()).get("lang_to_id") or ["<|en|>"])

    def language_token(self, language: str) -> str | None:
        """The token for a code such as "de" or "pt-BR". None, for "auto", means to detect it."""
        if language == "auto":
            return None
        token = f"<|{re.split('[-_]', language)[0].lower()}|>"
        if token not in self._languages:
            known = " ".join(sorted(each.strip("<|>") for each in self._languages))
            raise StageError(f"language {language[:40]!r} is not auto or one of: {known}")
        return token

    def transcribe(self, clips: Sequence[Samples], languages: Sequence[str | None]) -> list[str]:
        """Clips are of at most 30 s. Those with windows of the same length are read together."""
        windows = [self._window_s(clip) for clip in clips]
        texts = [""] * len(clips)
        for window_s in set(windows):
            group = [index for index, window in enumerate(windows) if window == window_s]
            readings = self._read(
                [clips[i] for i in group], [languages[i] for i in group], window_s
            )
            for index, reading in zip(group, readings, strict=True):
                texts[index] = self._guard(reading, clips[index], languages[index], window_s)
        return texts

    def _window_s(self, clip: Samples) -> int:
        padded_s = len(clip) / LISTEN_RATE_HZ + self._config.padding_s
        return min(math.ceil(max(padded_s, self._config.min_window_s)), _FULL_WINDOW_S)

    def _guard(self, reading: _Reading, clip: Samples, language: str | None, window_s: int) -> str:
        """A short window can make Whisper repeat itself. The full one tells if the speaker did."""
        if window_s < _FULL_WINDOW_S and (reading.ran_on or _REPEATED.search(reading.text)):
            [reading] = self._read([clip], [language], _FULL_WINDOW_S)
        text = _REPEATED.sub(r"\1\2", reading.text) if reading.ran_on else reading.text
        text = " ".join(_SOUND_LABEL.sub("", text).split())
        return text if any(map(str.isalnum, text)) else ""

    def _read(
        self, clips: Sequence[Samples], languages: Sequence[str | None], window_s: int
    ) -> list[_Reading]:
        frames = window_s * LISTEN_RATE_HZ // HOP
        features = np.stack([log_mel(clip, self._model.n_mels, frames) for clip in clips])
        encoded = self._model.encode(ctranslate2.StorageView.from_array(features))
        prompts = [["<|startoftranscript|>", "<|notimestamps|>"] for _ in clips]
        if self._model.is_multilingual:
            detected = self._model.detect_language(encoded) if None in languages else None
            for index, (prompt, language) in enumerate(zip(prompts, languages, strict=True)):
                prompt[1:1] = language or detected[index][0][0], "<|transcribe|>"  # type: ignore[index]
        limit = _MOST_TOKENS  # the full window has the last word, so it gets room for any script
        if window_s < _FULL_WINDOW_S:
            limit = min(limit, 16 + _TOKENS_PER_S * max(map(len, clips)) // LISTEN_RATE_HZ)
        # CTranslate2 generates at most half of max_length.
        results = self._model.generate(encoded, prompts, beam_size=1, max_length=2 * limit)
        return [
            _Reading(self._tokenizer.decode(tokens).strip(), ran_on=len(tokens) >= limit - 4)
            for tokens in (result.sequences_ids[0] for result in results)
        ]

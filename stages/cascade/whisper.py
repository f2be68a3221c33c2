"""Whisper on CTranslate2, reading a window only a little longer than the speech."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import ctranslate2
import numpy as np

from duplex.pipeline.payloads import LISTEN_RATE_HZ, Transcript
from duplex.pipeline.stage import StageError
from stages.cascade.asr import FULL_WINDOW_S, Clip, WhisperConfig
from stages.cascade.sound_labels import without_labels
from stages.cascade.whisper_conversion import WhisperSources
from stages.mel import HOP, log_mel
from stages.options import device_index
from stages.threads import for_each_width

_MOST_TOKENS = 224
_GLANCE_TOKENS = 4
_MOST_HINT_TOKENS = 200
_TOKENS_PER_S = 8  # brisk English takes 5
_REPEATED = re.compile(r"\b(\w.{5,}?)(?:\W+\1\b)+|\b(\w+)(?:\W+\2\b){3,}", re.IGNORECASE)


class _Reading(NamedTuple):
    text: str
    confidence: float
    no_speech: float
    ran_on: bool

    @property
    def is_invented(self) -> bool:
        """Given a noise, Whisper still writes something, but says that it doubts it."""
        return self.confidence < 0.1 or (self.no_speech > 0.6 and self.confidence < 0.6)


class Whisper:
    def __init__(self, config: WhisperConfig) -> None:
        self._config = config
        device = config.device.partition(":")[0]
        if device == "cuda" and device_index(config.device) >= ctranslate2.get_cuda_device_count():
            raise StageError(f'device is "{config.device}", but CTranslate2 finds no such GPU')
        compute_type = config.compute_type
        if compute_type not in (supported := ctranslate2.get_supported_compute_types(device)):
            raise StageError(
                f"dtype and quantization ask for {compute_type}; this {device} has "
                + ", ".join(sorted(supported))
            )
        sources = WhisperSources(config.model, compute_type)
        self._tokenizer, self._languages = sources.tokenizer, sources.languages

        def load(threads: int) -> ctranslate2.models.Whisper:
            try:
                return ctranslate2.models.Whisper(
                    str(sources.converted),
                    device,
                    device_index=device_index(config.device),
                    compute_type=compute_type,
                    intra_threads=threads,
                )
            except (RuntimeError, ValueError) as error:
                raise StageError(
                    f"cannot load {sources.converted} ({error}): run `duplex pull` to repair it"
                ) from error

        # CTranslate2 fixes a model's threads as it loads it.
        self._models = for_each_width(load, config)
        self.use_threads(alone=True)

    def use_threads(self, *, alone: bool) -> None:
        self._model = self._models[alone]

    def language_token(self, language: str) -> str | None:
        """The token for a code such as "de" or "pt-BR". None, for "auto", means to detect it."""
        if language == "auto":
            return None
        token = f"<|{re.split('[-_]', language)[0].lower()}|>"
        if token not in self._languages:
            known = " ".join(sorted(each.strip("<|>") for each in self._languages))
            raise StageError(f"language {language[:40]!r} is not auto or one of: {known}")
        return token

    def transcribe(self, clips: Sequence[Clip]) -> list[Transcript]:
        """Clips with the same length of window and the same hint are read together."""
        windows = [self._window_s(clip) for clip in clips]
        readings: dict[int, _Reading] = {}
        groups = defaultdict(list)
        for index, clip in enumerate(clips):
            groups[windows[index], clip.hint].append(index)
        for (window_s, _), group in groups.items():
            readings |= zip(group, self._read([clips[i] for i in group], window_s), strict=True)
        return [self._guard(readings[i], clips[i], windows[i]) for i in range(len(clips))]

    def _window_s(self, clip: Clip) -> int:
        clip_s = len(clip.samples) / LISTEN_RATE_HZ
        window_s = max(clip_s + self._config.padding_s, self._config.shortest_window_s)
        if clip.glance:  # it ends before the repeating would start, so it needs less
            window_s = max(clip_s + 1, self._config.shortest_window_s / 2)
        return min(math.ceil(window_s), FULL_WINDOW_S)

    def _guard(self, reading: _Reading, clip: Clip, window_s: int) -> Transcript:
        """A short window can make Whisper repeat itself. The full one tells if the speaker did."""
        doubtful = reading.ran_on or _REPEATED.search(reading.text)
        if doubtful and window_s < FULL_WINDOW_S and not (clip.glance or reading.is_invented):
            [reading] = self._read([clip], FULL_WINDOW_S)
        text = _REPEATED.sub(r"\1\2", reading.text) if reading.ran_on else reading.text
        text = without_labels(text)
        has_words = any(map(str.isalnum, text)) and not reading.is_invented
        return Transcript(text if has_words else "", reading.confidence, reading.no_speech)

    def _encode(self, clips: Sequence[Clip], window_s: int) -> ctranslate2.StorageView:
        frames = window_s * LISTEN_RATE_HZ // HOP
        features = np.stack([log_mel(clip.samples, self._model.n_mels, frames) for clip in clips])
        return self._model.encode(ctranslate2.StorageView.from_array(features))

    def _read(self, clips: Sequence[Clip], window_s: int) -> list[_Reading]:
        encoded = self._encode(clips, window_s)
        prompts = [["<|startoftranscript|>", "<|notimestamps|>"] for _ in clips]
        if self._model.is_multilingual:
            known = all(clip.language for clip in clips)
            detected = [] if known else self._model.detect_language(encoded)
            for index, (prompt, clip) in enumerate(zip(prompts, clips, strict=True)):
                prompt[1:1] = clip.language or detected[index][0][0], "<|transcribe|>"
        if hint := clips[0].hint:
            told = self._tokenizer.encode(f" {hint}", add_special_tokens=False).tokens
            prompts = [
                ["<|startofprev|>", *told[-_MOST_HINT_TOKENS:], *prompt] for prompt in prompts
            ]
        limit = max(_most_tokens(clip, window_s) for clip in clips)
        results = self._model.generate(
            encoded,
            prompts,
            beam_size=1,
            # CTranslate2 generates at most half of this, and at most what the prompt leaves of it.
            max_length=limit + max(limit, len(prompts[0]) - 1),
            return_scores=True,
            return_no_speech_prob=True,
        )
        return [
            _Reading(
                self._tokenizer.decode(result.sequences_ids[0]).strip(),
                math.exp(result.scores[0]),
                result.no_speech_prob,
                ran_on=len(result.sequences_ids[0]) >= limit - 4,
            )
            for result in results
        ]


def _most_tokens(clip: Clip, window_s: int) -> int:
    if clip.glance:
        return _GLANCE_TOKENS
    if window_s == FULL_WINDOW_S:  # it has the last word, so it gets room for any script
        return _MOST_TOKENS
    return min(_MOST_TOKENS, 16 + _TOKENS_PER_S * len(clip.samples) // LISTEN_RATE_HZ)

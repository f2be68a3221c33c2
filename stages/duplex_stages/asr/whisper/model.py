"""Whisper decodes each clip in a window that is only a little longer than the speech."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from duplex.stage.payloads import LISTEN_RATE_HZ
from duplex_stages.asr.spoken_language import ENGLISH
from duplex_stages.asr.whisper.clips import Clip
from duplex_stages.asr.whisper.config import FULL_WINDOW_S
from duplex_stages.asr.whisper.engines.interface import Encoded, Engine, Floats
from duplex_stages.asr.whisper.engines.sources import WhisperSources
from duplex_stages.derived import loading
from duplex_stages.logits import softmax
from duplex_stages.mel import HOP, log_mel

_MAX_TOKENS = 224
_PROBE_TOKENS = 4
_MAX_HINT_TOKENS = 200
_SYMBOL_TOKENS = 5
_LONG_SENTENCE_WORDS = 10
_TOKENS_PER_S = 8  # brisk English takes 5, and other languages get twice as many
# Whisper opens the name of a sound with one of these. `Ġ` is the tokenizer's sign for a space.
_LABEL_TOKENS = ("Ġ(", "Ġ[", "Ġ*", "(", "[", "*")
# These are timestamps, and characters of which the model wrote only some bytes.
_NOT_TEXT = re.compile(r"<\|[\d.]+\|>|\ufffd")


class Decoding(NamedTuple):
    """A `Decoding` is what the model wrote for a clip."""

    text: str
    confidence: float
    no_speech: float
    language: str
    ran_on: bool
    """The model was still writing when it reached its limit of tokens."""
    window_s: float
    encoded: Encoded | None
    """The encoder's output is kept, unless the clip was part of a batch."""
    first_logits: Floats | None = None
    """The logits of the first token are kept, unless a hint had a say in them."""

    @property
    def is_invented(self) -> bool:
        """Given a noise, Whisper still writes something, but says that it doubts it.

        It doubts a few digits as much, or a long sentence, but seldom writes those for a noise.
        """
        if re.fullmatch(r"\d[\d\W]*", self.text) and not self.ran_on:
            return False
        is_long = len(set(self.text.split())) >= _LONG_SENTENCE_WORDS and not self.ran_on
        is_doubtful = self.confidence < (0.35 if is_long else 0.6)
        return self.confidence < 0.1 or (self.no_speech > 0.6 and is_doubtful)


class Whisper:
    """A `Whisper` is one loaded model. It returns what the model wrote, unchecked."""

    def __init__(self, sources: WhisperSources) -> None:
        self.config = sources.config
        self._tokenizer = sources.tokenizer
        self._token_id = sources.token_id
        self._mel_bins = sources.shape["num_mel_bins"]
        self._is_multilingual = len(sources.languages) > 1
        self._engine = _load_engine(sources)

    def use_threads(self, *, alone: bool) -> None:
        self._engine.use_threads(alone=alone)

    def decode(self, clips: Sequence[Clip]) -> list[Decoding]:
        """Clips with the same length of window and the same hint are decoded together."""
        groups = defaultdict(list)
        for index, clip in enumerate(clips):
            groups[
                self.config.window_s(clip.seconds, probe=clip.probe), clip.hint, clip.probe
            ].append(index)
        decodings: dict[int, Decoding] = {}
        for (window_s, *_), indices in groups.items():
            group = [clips[index] for index in indices]
            encoded = self._encode(group, window_s)
            decodings |= zip(indices, self._generate(group, encoded, window_s), strict=True)
        return [decodings[index] for index in range(len(clips))]

    def decode_again(
        self, clip: Clip, earlier: Decoding, window_s: float, beams: int = 1
    ) -> Decoding:
        """Decode in the same language. With the same window, the encoder's work is used again."""
        encoded = self._encode_again(clip, earlier, window_s)
        clip = clip._replace(language=earlier.language)
        return self._generate([clip], encoded, window_s, beams)[0]

    def decode_after(self, clip: Clip, prefix: str) -> Decoding:
        """Return the few tokens that come after `prefix`, with which the clip is known to begin."""
        window_s, language = self.config.window_s(clip.seconds), clip.expected_language
        written = self._tokenizer.encode(f" {prefix}", add_special_tokens=False).ids
        prompt = self._prompt(language, "") + written[-_MAX_HINT_TOKENS:]
        encoded = self._encode([clip], window_s)
        [result] = self._engine.generate(encoded, [prompt], _SYMBOL_TOKENS, 1)
        text, confidence = self._tokenizer.decode(result.tokens).strip(), math.exp(result.score)
        ran_on = len(result.tokens) >= _SYMBOL_TOKENS
        return Decoding(text, confidence, result.no_speech, language, ran_on, window_s, encoded)

    def label_and_word_probabilities(self, clip: Clip, earlier: Decoding) -> tuple[float, float]:
        """Return how likely the text is to open with a label such as "(coughs)", and with a word.

        The word is the likeliest one. Decoding forbids labels, and this step takes no hint.
        """
        if (logits := earlier.first_logits) is None:
            encoded = self._encode_again(clip, earlier, earlier.window_s)
            [logits] = self._engine.next_logits(encoded, [self._prompt(earlier.language, "")])
        probabilities = softmax(logits)
        labels = [each for each in map(self._tokenizer.token_to_id, _LABEL_TOKENS) if each]
        return float(probabilities[labels].sum()), float(np.delete(probabilities, labels).max())

    def language_probabilities(self, clip: Clip) -> dict[str, float]:
        window_s = self.config.window_s(clip.seconds, probe=True)
        return self._detect(self._encode([clip], window_s))[0]

    def _encode(self, clips: Sequence[Clip], window_s: float) -> Encoded:
        frames = round(window_s * LISTEN_RATE_HZ / HOP)
        features = np.stack([log_mel(clip.samples, self._mel_bins, frames) for clip in clips])
        return self._engine.encode(features, fill=self.config.caches_silence or not clips[0].probe)

    def _encode_again(self, clip: Clip, earlier: Decoding, window_s: float) -> Encoded:
        if earlier.encoded is None or window_s != earlier.window_s:
            return self._encode([clip], window_s)
        return earlier.encoded

    def _detect(self, encoded: Encoded) -> list[dict[str, float]]:
        return [
            {token.strip("<|>"): probability for token, probability in ranking.items()}
            for ranking in self._engine.detect_language(encoded)
        ]

    def _languages_of(self, clips: Sequence[Clip], encoded: Encoded) -> list[str]:
        if not self._is_multilingual:
            return [ENGLISH] * len(clips)
        languages = [clip.expected_language for clip in clips]
        if any(clip.needs_detection for clip in clips):
            for index, probabilities in enumerate(self._detect(encoded)):
                if (clip := clips[index]).needs_detection:
                    languages[index] = clip.prior.choose(probabilities, len(clip.samples))
        return languages

    def _prompt(self, language: str, hint: str) -> list[int]:
        task = [f"<|{language}|>", "<|transcribe|>"] if self._is_multilingual else []
        prompt = ["<|startoftranscript|>", *task, "<|notimestamps|>"]
        if hint:
            told = self._tokenizer.encode(f" {hint}", add_special_tokens=False).tokens
            prompt = ["<|startofprev|>", *told[-_MAX_HINT_TOKENS:], *prompt]
        return [self._token_id(token) for token in prompt]

    def _generate(
        self, clips: Sequence[Clip], encoded: Encoded, window_s: float, beams: int = 1
    ) -> list[Decoding]:
        languages = self._languages_of(clips, encoded)
        prompts = [self._prompt(language, clips[0].hint) for language in languages]
        limit = max(_max_tokens(*each, window_s) for each in zip(clips, languages, strict=True))
        results = self._engine.generate(encoded, prompts, limit, beams)
        return [
            Decoding(
                _NOT_TEXT.sub("", self._tokenizer.decode(result.tokens)).strip(),
                math.exp(result.score),
                result.no_speech,
                language,
                ran_on=len(result.tokens) >= limit - 4,
                window_s=window_s,
                encoded=encoded if len(clips) == 1 else None,
                first_logits=None if clips[0].hint else result.first_logits,
            )
            for result, language in zip(results, languages, strict=True)
        ]


def _load_engine(sources: WhisperSources) -> Engine:
    """Only the engine that is used is imported, since CTranslate2 brings torch with it."""
    load: Callable[[WhisperSources], Engine]
    if sources.config.runs_on_onnx:
        from duplex_stages.asr.whisper.engines.onnx_runtime import OnnxEngine

        load = OnnxEngine
    else:
        from duplex_stages.asr.whisper.engines.ctranslate import CTranslate2Engine

        load = CTranslate2Engine
    with loading(sources.converted):
        return load(sources)


def _max_tokens(clip: Clip, language: str, window_s: float) -> int:
    if clip.probe:
        return _PROBE_TOKENS
    # The full window is the last attempt, so it gets enough tokens for any script.
    per_s = _TOKENS_PER_S * (4 if window_s == FULL_WINDOW_S else 1 if language == ENGLISH else 2)
    return min(_MAX_TOKENS, 16 + int(per_s * clip.seconds))

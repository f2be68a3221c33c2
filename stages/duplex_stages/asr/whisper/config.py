"""The `whisper` stage is set up by its config keys and by a measured profile of each model."""

import math
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from msgspec import Meta
from msgspec.structs import replace

from duplex.stage.contract import Count
from duplex.stage.payloads import Thresholds
from duplex_stages.asr.spoken_language import ENGLISH, WHISPER_LANGUAGES
from duplex_stages.options import DType, ModelConfig, dtype_tolerance

FULL_WINDOW_S = 30
_PROBE_PADDING_S = 0.25


class ModelProfile(NamedTuple):
    """A `ModelProfile` says how a model is best used. The defaults suit an unmeasured one."""

    min_window_s: float = FULL_WINDOW_S
    """With a shorter window than this, the model often repeats itself."""
    takes_cached_silence: bool = False
    """The model does as well with the silence that a CPU caches, and so needs no long window."""
    probe_window_s: float | None = None
    """Without the cached silence, a barge-in probe gets this, or else half the window."""
    thresholds: Thresholds = Thresholds()
    first_probe_ms: int | None = None
    """With the cached silence, the model tells this little speech from a noise."""


_PROFILES = {
    "openai/whisper-base": ModelProfile(
        min_window_s=8, takes_cached_silence=True, thresholds=Thresholds(no_speech=0.3)
    ),
    "openai/whisper-small": ModelProfile(probe_window_s=4, takes_cached_silence=True),
    "openai/whisper-small.en": ModelProfile(
        takes_cached_silence=True,
        probe_window_s=4,
        thresholds=Thresholds(word=0.58, phrase=0.45, unhinted_word=0.7, no_speech=0.3),
        first_probe_ms=160,
    ),
    "openai/whisper-base.en": ModelProfile(
        min_window_s=8,
        takes_cached_silence=True,
        probe_window_s=2,
        thresholds=Thresholds(word=0.58, phrase=0.45, unhinted_word=0.65, no_speech=0.3),
        first_probe_ms=160,
    ),
}


class WhisperConfig(ModelConfig, frozen=True, kw_only=True):
    """A `WhisperConfig` holds the keys of a `whisper` stage."""

    model: str = "openai/whisper-base"
    # If `model` knows only English, this one detects and transcribes the other languages.
    multilingual_model: str = ""
    dtype: DType = "float32"
    quantization: Literal["none", "int8"] = "int8"
    # A CPU gains little from a batch, and its first caller would wait for its last.
    batch_size: Count = 1
    language: str = "auto"
    # A sentence of which the model is unsure is decoded again with this many beams.
    beam_size: Annotated[int, Meta(ge=1, le=16)] = 4
    # The window that is encoded is the speech and this much silence, and at least `min_window_s`.
    # A CPU fills the rest of Whisper's 30 s from a cache. Without that, short windows cause loops.
    padding_s: Annotated[float, Meta(ge=0, le=30)] | None = None
    # By default a model gets all 30 s, unless it was measured with less.
    min_window_s: Annotated[float, Meta(ge=1, le=30)] | None = None
    # Set by `duplex check --random`: `model` has random weights, and is used as this one would be.
    stands_in_for: str = ""

    @property
    def profile(self) -> ModelProfile:
        return _PROFILES.get(self.stands_in_for or self.model, ModelProfile())

    def window_s(self, speech_s: float, *, probe: bool = False) -> float:
        """Return how much to encode for this much speech."""
        if probe and self.caches_silence:
            window_s = speech_s + _PROBE_PADDING_S
        elif probe:
            usual_s = self.min_window_s or self.profile.min_window_s
            window_s = max(speech_s + 1, self.profile.probe_window_s or usual_s / 2)
        else:
            padding_s = 0.5 if self.runs_on_onnx else 4
            window_s = max(
                speech_s + (padding_s if self.padding_s is None else self.padding_s),
                self.min_window_s or (1 if self.caches_silence else self.profile.min_window_s),
            )
        # A GPU batches the clips whose windows are equal.
        steps_per_s = 10 if self.runs_on_onnx else 1
        return min(math.ceil(window_s * steps_per_s) / steps_per_s, FULL_WINDOW_S)

    @property
    def compute_type(self) -> str:
        """Return the precision, as CTranslate2 names it."""
        return self.dtype if self.quantization == "none" else f"int8_{self.dtype}"

    @property
    def runs_on_onnx(self) -> bool:
        return self.device == "cpu" and self.dtype == "float32"

    @property
    def caches_silence(self) -> bool:
        return self.runs_on_onnx and self.profile.takes_cached_silence

    def heard_languages(self) -> tuple[str, ...]:
        """Only a published model's are known before it is loaded."""
        model = self.multilingual_model or self.model
        if not model.startswith("openai/whisper-"):
            return ()
        if model.endswith(".en"):
            return (ENGLISH,)
        return tuple(code for code in WHISPER_LANGUAGES if code != "yue" or "large-v3" in model)

    def first_probe_ms(self) -> int | None:
        return self.profile.first_probe_ms if self.caches_silence else None

    def for_each_model(self) -> list["WhisperConfig"]:
        """Return the keys of each model that the stage loads, with `model` first."""
        if not self.multilingual_model:
            return [self]
        # The second model is seldom needed, so it gets only a lane's threads.
        threads = max(1, self.threads // self.lanes)
        return [self, replace(self, model=self.multilingual_model, threads=threads, lanes=1)]

    def with_random_weights(self, folder: Path) -> Self | None:
        from duplex_stages.asr.whisper.stand_in import published_size, write_random

        if not (size := published_size(self.model)):
            return None
        write_random(size, folder, multilingual=not self.model.endswith(".en"))
        return replace(self, model=str(folder), multilingual_model="", stands_in_for=self.model)

    def has_random_weights(self) -> bool:
        return bool(self.stands_in_for)

    def tolerance(self) -> float:
        return dtype_tolerance(self.dtype if self.quantization == "none" else "float16")

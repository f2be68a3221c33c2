"""The `qwen3-tts-talker` and `qwen3-tts-codec` stages have these config keys."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import asdict, replace

from duplex.stage.checking import Footprint
from duplex.stage.contract import Count
from duplex.stage.language_tags import check_tag
from duplex_stages.options import Seed
from duplex_stages.qwen_speech.config import CodeSampling, FrameBudget, QwenConfig, TalkerSampling
from duplex_stages.tts.spoken.lexicon import check_lexicon

TaskType = Literal["CustomVoice", "VoiceDesign", "Base"]
MODEL_TYPES = {"CustomVoice": "custom_voice", "VoiceDesign": "voice_design", "Base": "base"}

# Those of the published CustomVoice models. The first two are native speakers of English.
SPEAKERS = ("ryan", "aiden", "vivian", "serena", "uncle_fu", "dylan", "eric", "ono_anna", "sohee")
_VOICE_KEYS: dict[TaskType, tuple[str, ...]] = {
    "CustomVoice": ("speaker", "instructions"),
    "VoiceDesign": ("instructions",),
    "Base": ("clip", "transcript"),
}
_SMALL_PARAMETERS, _LARGE_PARAMETERS, _KV_VALUES_PER_TOKEN = 906_000_000, 1_917_000_000, 57_344
_TABLE_VALUES = 151_936 * 2048  # the text's embeddings, which are never quantized
_CODEC_PARAMETERS, _CODEC_VALUES_PER_STREAM = 114_000_000, 1_350_000


class NamedVoice(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A `NamedVoice` is one that clients may choose. Its keys depend on the task type."""

    speaker: str = ""  # by default the voice's own name
    instructions: str = ""  # a style to speak in, or for VoiceDesign a description of the voice
    clip: str = ""  # an audio file
    transcript: str = ""  # all that the clip says
    language: str = ""  # a session in this language gets this voice


class _Qwen3Config(QwenConfig, frozen=True, kw_only=True):
    """A `_Qwen3Config` holds the keys that both stages have."""

    # How many cloned voices are kept. Those in use count.
    max_voices: Count = 32


class Qwen3CodecConfig(_Qwen3Config, frozen=True, kw_only=True):
    """A `Qwen3CodecConfig` names the codec, or any Qwen3-TTS model, as each holds a copy of it."""

    model: str = "Qwen/Qwen3-TTS-Tokenizer-12Hz"
    # The model sometimes begins with silence. Up to this much of it is dropped.
    trim_ms: Annotated[int, Meta(ge=0, le=10_000)] = 2000

    def footprint(self) -> Footprint | None:
        return self._footprint(_CODEC_PARAMETERS, each=_CODEC_VALUES_PER_STREAM)


class Qwen3TalkerConfig(_Qwen3Config, frozen=True, kw_only=True):
    """A `Qwen3TalkerConfig` names the model and its voices, and says how codes are drawn."""

    is_talker = True
    model: str = "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice"
    # It must be the checkpoint's. By default it is the one in the model's name, or CustomVoice.
    task_type: TaskType | None = None
    # The first is the default. CustomVoice has the published speakers unless this is set.
    voices: dict[str, NamedVoice] = msgspec.field(default_factory=dict)
    sampling: TalkerSampling = TalkerSampling()
    subtalker_sampling: CodeSampling = CodeSampling()
    # With this, the same text in the same voice always sounds the same.
    seed: Seed | None = None
    # With "whole", a passage is not begun until all its text has been written.
    text_feed: Literal["streamed", "whole"] = "streamed"
    # The timbre drifts and the pace quickens in a long sequence, so one ends at the first end of a
    # sentence after this many tokens. VoiceDesign would change its voice, and goes on while it can.
    passage_tokens: Count = 150
    budget: FrameBudget = FrameBudget()
    context_tokens: Annotated[int, Meta(ge=256, le=32_768)] = 2048
    lexicon: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_lexicon(self.lexicon)
        task, keys = self.task, _VOICE_KEYS[self.task]
        if task != "CustomVoice" and not self.voices:
            raise ValueError(f"a {task} model has no voices of its own: set voices.NAME.{keys[0]}")
        for name, voice in self.voices.items():
            if voice.language:
                check_tag(voice.language, f"voices.{name}.language")
            for key, value in asdict(voice).items():
                if value and key not in (*keys, "language"):
                    raise ValueError(f"voices.{name}.{key}: {task} takes {' and '.join(keys)}")
            if task != "CustomVoice" and not getattr(voice, keys[0]):
                raise ValueError(f"voices.{name}.{keys[0]}: {task} needs it")

    @property
    def task(self) -> TaskType:
        name = self.model.rstrip("/").rpartition("/")[2]
        named: list[TaskType] = [each for each in get_args(TaskType) if f"-{each}" in name]
        return self.task_type or next(iter(named), "CustomVoice")

    @property
    def is_small(self) -> bool:
        """Whether its name is that of a 0.6B model. Only what has no checkpoint goes by this."""
        return "0.6B" in self.model

    @property
    def named_voices(self) -> dict[str, NamedVoice]:
        return self.voices or dict.fromkeys(SPEAKERS, NamedVoice())

    def voice_names(self) -> Sequence[str]:
        return tuple(self.named_voices)

    def languages_by_voice(self) -> dict[str, str]:
        return {name: voice.language for name, voice in self.named_voices.items()}

    def allows_clips(self) -> bool:
        return self.task == "Base"

    def with_random_weights(self, folder: Path) -> Self:
        """Among random logits, the least rounding would draw another code."""
        greedy = replace(self.sampling, temperature=0), CodeSampling(temperature=0)
        config = super().with_random_weights(folder)
        return replace(config, sampling=greedy[0], subtalker_sampling=greedy[1])

    def footprint(self) -> Footprint | None:
        packed = (_SMALL_PARAMETERS if self.is_small else _LARGE_PARAMETERS) - _TABLE_VALUES
        return self._footprint(packed, _TABLE_VALUES, self.context_tokens * _KV_VALUES_PER_TOKEN)

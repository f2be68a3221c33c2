"""Each stage reads its own part of the one checkpoint, as data. None of its code is run."""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import structlog

from duplex.audio.files import read_audio
from duplex.audio.formats import Samples
from duplex.stage.contract import StageError
from duplex.stage.payloads import CLIP_RATE_HZ
from duplex_stages.hub import ModelFiles
from duplex_stages.minicpmo import dummy
from duplex_stages.minicpmo.stage_config import MiniCPMConfig
from duplex_stages.minicpmo.vocabulary import MiniCPMVocabulary
from duplex_stages.nn.config_file import convert_config, read_config
from duplex_stages.nn.quantization import Dequantized, in_scope
from duplex_stages.nn.shape import DecoderShape

T = TypeVar("T")
_TASK_TYPE = "hidden_text_merge"
_CODEC_RATES_HZ = {"s3tokenizer": 25, "s3tokenizer_step_audio": 25}


class Role(NamedTuple):
    """A `Role` says which config table and which tensors belong to one of the three stages."""

    name: str
    sub_config: str  # its key in config.json, or "" for the top level
    prefixes: tuple[str, ...]  # of its tensors' names
    architectures: tuple[str, ...]
    """Those that it can run. The first is the published one."""


THINKER = Role("Thinker", "", ("llm.", "apm.", "audio_projection_layer."), ("qwen3",))
SEEING_THINKER = THINKER._replace(prefixes=(*THINKER.prefixes, "vpm.", "resampler."))
TALKER = Role("Talker", "tts_config", ("tts.",), ("llama", "qwen3"))
CODE2WAV = Role("Code2Wav", "tts_config", (), ("token2wav",))


class Asset(StrEnum):
    """An `Asset` is the path of a file beside the language models. Code2Wav reads them all."""

    DEFAULT_CLIP = "assets/HT_ref_audio.wav"
    FLOW_SHAPE = "assets/token2wav/flow.yaml"
    FLOW = "assets/token2wav/flow.pt"
    HIFT = "assets/token2wav/hift.pt"
    SPEECH_TOKENIZER = "assets/token2wav/speech_tokenizer_v2_25hz.onnx"
    SPEAKER_ENCODER = "assets/token2wav/campplus.onnx"


def default_clip(files: ModelFiles) -> Samples:
    """The voice of a session that brings none."""
    with files.reading(Asset.DEFAULT_CLIP) as path:
        return read_audio(path, CLIP_RATE_HZ)


class CheckpointPart:
    """A `CheckpointPart` opens one stage's part, and raises `StageError` if it cannot be run.

    A stage takes each of its tensors from `weights` by its full name, and then calls `finish` on
    them. Code2Wav has none there: its own are among `files`, which the dummy lacks.
    """

    def __init__(self, config: MiniCPMConfig, role: Role) -> None:
        self.files = ModelFiles(config.model) if config.random_weights_seed is None else None
        self._whose = f'the {role.name} of "{config.model if self.files else "the dummy"}"'
        self._top = _checked_config(self.files) if self.files else dummy.SIZES[config.random_size]
        key = role.sub_config if config.sub_config is None else config.sub_config
        self.table = self._sub_config(key)  # the stage's sub-config
        speech = self._top.get("tts_config", {}) if not role.sub_config else self.table
        self.architecture = config.architecture or self._stated_architecture(role)
        self._check("architecture", self.architecture, role.architectures)
        self._check("task_type", config.task_type or speech.get("condition_type"), (_TASK_TYPE,))
        self.codec_rate_hz = config.codec_rate_hz or self._stated_rate_hz(speech)

        self.weights: Dequantized | dummy.DummyWeights
        if self.files is None:
            structlog.get_logger().warning(f"{role.name} has random weights: its output is noise")
            # Billions would take a CPU minutes to draw. Tiny ones are the same on every device.
            device = config.device if config.random_size == "full" else "cpu"
            self.weights = dummy.DummyWeights(config.random_weights_seed or 0, device)
            return
        own = self.table.get("quantization_config") if key else None
        scheme = in_scope(own, self._top.get("quantization_config"), role.prefixes)
        scheme = scheme if role.prefixes else None
        self.weights = Dequantized(self.files, role.prefixes, scheme, self._whose)

    @property
    def paths(self) -> list[Path]:
        """The files that have been read so far."""
        return self.files.used if self.files else []

    def read(self, struct: type[T], key: str | None = None, **changes: Any) -> T:
        """The stage's sub-config, or another such as "audio_config", as a struct."""
        table = self.table if key is None else self._sub_config(key)
        return convert_config(table, struct, self._whose, **changes)

    def decoder_shape(self, **changes: Any) -> DecoderShape:
        self._check("hidden_act", self.table.get("hidden_act", "silu"), ("silu",))
        return self.read(DecoderShape, model_type=self.architecture, **changes)

    def vocabulary(self) -> MiniCPMVocabulary:
        return MiniCPMVocabulary.load(self.files) if self.files else dummy.vocabulary()

    def _sub_config(self, key: str) -> Mapping[str, Any]:
        tables = {name: each for name, each in self._top.items() if isinstance(each, dict)}
        if key and key not in tables:
            raise StageError(
                f'config.json has no sub_config "{key}" for {self._whose}: it has '
                f"{', '.join(sorted(tables)) or 'none'}"
            )
        return tables[key] if key else self._top

    def _stated_architecture(self, role: Role) -> str:
        key = {TALKER.name: "backbone_model", THINKER.name: "model_type"}.get(role.name)
        stated = self.table.get(key) if key else None
        return role.architectures[0] if stated in (None, "minicpmo") else str(stated)

    def _stated_rate_hz(self, speech: Mapping[str, Any]) -> int:
        codec = str(speech.get("audio_tokenizer_type"))
        if codec not in _CODEC_RATES_HZ:
            raise StageError(
                f'{self._whose} uses the codec "{codec}", whose frame rate is not known: set '
                "codec_rate_hz"
            )
        return _CODEC_RATES_HZ[codec]

    def _check(self, key: str, value: object, supported: tuple[str, ...]) -> None:
        if value not in supported:
            raise StageError(
                f'{self._whose} has {key} "{value}", but this stage runs {" or ".join(supported)}'
            )


def _checked_config(files: ModelFiles) -> dict[str, Any]:
    config = read_config(files)
    kind, version = config.get("model_type"), str(config.get("version"))
    if (kind, version) != ("minicpmo", "4.5"):
        raise StageError(f'"{files.name}" is {kind} version {version}, and not MiniCPM-o 4.5')
    return config

"""Each stage reads its own part of the one checkpoint, as data. None of its code is run."""

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import structlog

from duplex.stage.contract import StageError
from duplex_stages.hub import ModelFiles
from duplex_stages.nn.config_file import convert_config, read_config
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import place
from duplex_stages.nn.quantization import Dequantized, in_scope
from duplex_stages.nn.shape import DecoderShape
from duplex_stages.qwen_omni import dummy
from duplex_stages.qwen_omni.config import OmniConfig

T = TypeVar("T")
_TITLES = {"thinker": "Thinker", "talker": "Talker", "code2wav": "Code2Wav"}


class OmniPart:
    """An `OmniPart` opens one stage's part, and raises `StageError` if it cannot be run.

    A stage takes its tensors from `layers`, and then calls `finish` on `weights`.
    """

    def __init__(self, config: OmniConfig, name: Literal["thinker", "talker", "code2wav"]) -> None:
        self._config, self._name, seed = config, name, config.random_weights_seed
        self.files = ModelFiles(config.model) if seed is None else None
        self.whose = f'the {_TITLES[name]} of "{config.model if self.files else "the dummy"}"'
        self._top = _checked_config(self.files) if self.files else dummy.config(config.random_size)
        self.weights: Dequantized | dummy.DummyWeights
        if self.files:
            table, prefixes = self.read(dict[str, Any], f"{name}_config"), (f"{name}.",)
            tables = table, table.get("text_config") or {}
            own = next(filter(None, (each.get("quantization_config") for each in tables)), None)
            scheme = in_scope(own, self._top.get("quantization_config"), prefixes)
            self.weights = Dequantized(self.files, prefixes, scheme, self.whose)
        else:
            place(config.device, config.dtype)  # they are drawn there, so it must exist
            structlog.get_logger().warning(f"{_TITLES[name]} has random weights: it makes noise")
            self.weights = dummy.DummyWeights(seed or 0, config.device)

    @property
    def paths(self) -> list[Path]:
        """The files that have been read so far."""
        return self.files.used if self.files else []

    def layers(self) -> Layers:
        config = self._config
        placement = place(config.device, config.dtype, config.weight_format, blocked=True)
        return Layers(self.weights, placement).under(self._name)

    def read(self, kind: type[T], *keys: str, **changes: Any) -> T:
        """The table of config.json that `keys` lead to."""
        table: Any = self._top
        for key in keys:
            if not isinstance(table := table.get(key), dict):
                raise StageError(f"config.json has no {'.'.join(keys)} for {self.whose}")
        return convert_config(table, kind, self.whose, **changes)

    def decoder_shape(self, key: str = "text_config") -> DecoderShape:
        self.read(_Gated, f"{self._name}_config", key)
        return self.read(DecoderShape, f"{self._name}_config", key, model_type="qwen3")


class _Gated(msgspec.Struct):
    """Our decoder's MLPs have no other activation, and its attention has no window."""

    hidden_act: Literal["silu"] = "silu"
    sliding_window: None = None


def _checked_config(files: ModelFiles) -> dict[str, Any]:
    config = read_config(files)
    if (kind := config.get("model_type")) != "qwen3_omni_moe":
        raise StageError(f'"{files.name}" has model_type "{kind}", and is not Qwen3-Omni')
    if not config.get("enable_audio_output", True):
        raise StageError(
            f'"{files.name}" has no Talker: use an Instruct checkpoint, or serve this one with '
            "vLLM in front of a synthesiser"
        )
    return config

"""Mimi's two stages share one config, and one base class."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import structlog

from duplex.stage.checking import Footprint
from duplex.stage.contract import State
from duplex_stages.hub import ModelFiles
from duplex_stages.options import SeededConfig
from duplex_stages.sleep.stage import SleepingStage

if TYPE_CHECKING:
    from duplex_stages.codecs.mimi.weights import MimiWeights
    from duplex_stages.nn.layers.linear import Placement


class MimiConfig(SeededConfig, frozen=True, kw_only=True):
    """A `MimiConfig` finds and loads Mimi. Its `batch_size` is the number of calls."""

    model: str = "nvidia/personaplex-7b-v1"
    quantization: Literal["none", "fp16"] = "none"

    def __post_init__(self) -> None:
        if self.quantization == "fp16" and self.device != "cpu":
            raise ValueError('quantization "fp16" is for the cpu; set it to "none"')

    def footprint(self) -> Footprint | None:
        return Footprint(self.device, 400_000_000, 9_000_000) if self.has_published_size() else None

    def captures_graphs(self) -> bool:
        return self.device != "cpu"

    def load(self) -> tuple["MimiWeights", "Placement"]:
        from duplex_stages.codecs.mimi.weights import random_weights, read_weights
        from duplex_stages.nn.layers.linear import place

        placement = place(self.device, "float32", self.quantization, blocked=True)
        if self.random_weights_seed is None:
            return read_weights(ModelFiles(self.model)), placement
        structlog.get_logger().warning("random weights: the output is noise", kind=self.kind)
        return random_weights(self.random_weights_seed, full=self.random_size == "full"), placement


class MimiStage(SleepingStage[State]):
    """A `MimiStage` runs one half of Mimi. Both halves are in the same files."""

    Config = MimiConfig

    @classmethod
    def pull(cls, config: MimiConfig) -> Sequence[Path]:
        from duplex_stages.codecs.mimi.weights import find_weights

        if config.random_weights_seed is not None:
            return ()
        find_weights(files := ModelFiles(config.model))
        return files.used

"""The `smart-turn` stage judges whether a speaker who has paused sounds finished."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from msgspec import Meta

from duplex.audio.formats import from_pcm16
from duplex.stage.contract import Count, Job, StageError
from duplex.stage.payloads import LISTEN_RATE_HZ, Completeness, Pause
from duplex_stages.hub import ModelFiles
from duplex_stages.mel import HOP, log_mel
from duplex_stages.options import ModelConfig
from duplex_stages.sleep.stage import SleepingStage

_WINDOW = 8 * LISTEN_RATE_HZ
_MEL_BINS = 80


class SmartTurnConfig(ModelConfig, frozen=True, kw_only=True):
    """A `SmartTurnConfig` holds the keys of a `smart-turn` stage."""

    model: str = "pipecat-ai/smart-turn-v3"
    file: str = "smart-turn-v3.2-cpu.onnx"
    threads: Count = 1
    batch_size: Count = 1
    # At 0.5 it holds back many turns that are over.
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.02

    def with_random_weights(self, folder: Path) -> Self | None:
        """There is no random model, but the real one needs no download if it is on this machine."""
        try:
            SmartTurnStage.pull(self)
        except StageError:
            return None
        return self


class SmartTurnStage(SleepingStage[None]):
    """A `SmartTurnStage` answers each pause with the probability that the turn has ended."""

    Config = SmartTurnConfig
    takes = (Pause,)
    gives = (Completeness,)

    @classmethod
    def pull(cls, config: SmartTurnConfig) -> Sequence[Path]:
        return [ModelFiles(config.model).get(config.file)]

    def __init__(self, config: SmartTurnConfig) -> None:
        from duplex_stages.ort.session import open_session

        with ModelFiles(config.model).reading(config.file) as path:
            self._model = open_session(path, config.device, config.threads)
        self._threshold = config.threshold
        self._judge(b"")

    def open(self, job: Job[None]) -> None:
        return None

    def step(self, jobs: Sequence[Job[None]]) -> None:
        # One by one: the model scales its activations per batch, so neighbours would sway it.
        for job in jobs:
            job.emit(Completeness(self._judge(job.inbox.popleft().pcm), self._threshold))
            job.finish()

    def _judge(self, pcm: bytes) -> float:
        """The model reads the last 8 s, right-aligned and standardised."""
        samples = from_pcm16(pcm[-2 * _WINDOW :])
        samples = np.pad(samples, (_WINDOW - len(samples), 0))
        samples = (samples - samples.mean()) / np.sqrt(samples.var() + np.float32(1e-7))
        features = log_mel(samples, _MEL_BINS, _WINDOW // HOP)[None]
        return float(self._model.run(None, {"input_features": features})[0].item())

"""A voice's network turns phoneme ids into latent frames, and latent frames into samples."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from duplex.audio.formats import Samples
from duplex_stages.derived import derived, loading
from duplex_stages.hub import ModelFiles
from duplex_stages.options import ModelConfig
from duplex_stages.ort.session import ElasticSession

_FORM = "piper-2"  # change it whenever the graphs change
_NOISE_VALUES = 16381  # a prime, so that no two channels get the same stretch
_REACH_FRAMES = 14  # how far a vocoder looks to each side; with this context, slices join exactly


def converted(config: ModelConfig, file: str, speaker: int, *, repair: bool = False) -> Path:
    """Return the folder of one speaker's graphs, which are made when they are first needed."""
    files, for_cpu = ModelFiles(config.model), config.device == "cpu"
    files.get(file)

    def make(folder: Path) -> None:
        from duplex_stages.tts.piper.graphs.conversion import convert

        with files.reading(file) as source:
            convert(source, folder, speaker, for_cpu=for_cpu)

    form = f"{_FORM}-{'cpu' if for_cpu else 'gpu'}-speaker-{speaker}"
    return derived(files, form, make, repair=repair)


class Network(ABC):
    """A `Network` runs the graphs of a converted voice."""

    graph_names: ClassVar[tuple[str, ...]]

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self.alone = True
        """As `BatchStage.alone`."""
        with loading(folder):
            self._graphs = {
                name: ElasticSession(folder / f"{name}.onnx", config) for name in self.graph_names
            }

    @abstractmethod
    def plan(
        self, ids: list[int], scales: tuple[float, float, float], generator: np.random.Generator
    ) -> tuple[Samples, NDArray[np.int64]]:
        """Return the latent [frames, channels], and how many frames each id has.

        `scales` multiply the frames' noise, the durations, and the durations' noise.
        """

    @abstractmethod
    def voice(self, latent: Samples, start: int, end: int) -> Samples:
        """Return the samples of the frames from `start` up to `end`."""

    def _run(self, name: str, **inputs: NDArray[Any]) -> list[Samples]:
        self._graphs[name].use_threads(alone=self.alone)
        return list(self._graphs[name].session.run(None, inputs))


def open_network(folder: Path, config: ModelConfig) -> Network:
    is_split = (folder / "planner.onnx").exists()
    return _Split(folder, config) if is_split else _Rebuilt(folder, config)


class _Rebuilt(Network):
    """A `_Rebuilt` network has three graphs that we wrote from the voice's weights."""

    graph_names = "encoder", "flow", "vocoder"

    def plan(
        self, ids: list[int], scales: tuple[float, float, float], generator: np.random.Generator
    ) -> tuple[Samples, NDArray[np.int64]]:
        frame_noise, stretch, duration_noise = np.array(scales, np.float32)
        noise = generator.standard_normal(_NOISE_VALUES, np.float32)
        means, spreads, durations = self._run(
            "encoder", ids=np.array(ids), noise=np.resize(noise, (2, len(ids))).T * duration_noise
        )
        frames = np.ceil(durations.ravel() * stretch).astype(np.int64)
        means, spreads = means.repeat(frames, axis=0), spreads.repeat(frames, axis=0)
        drawn = means + spreads * np.resize(noise * frame_noise, means.shape[::-1]).T
        return self._run("flow", drawn=drawn)[0], frames

    def voice(self, latent: Samples, start: int, end: int) -> Samples:
        return self._run("vocoder", latent=latent, run=np.array([start, end]))[0]


class _Split(Network):
    """A `_Split` network has the two halves of the voice's own graph."""

    graph_names = "planner", "vocoder"

    def plan(
        self, ids: list[int], scales: tuple[float, float, float], generator: np.random.Generator
    ) -> tuple[Samples, NDArray[np.int64]]:
        latent, frames = self._run(
            "planner",
            input=np.array([ids]),
            input_lengths=np.array([len(ids)]),
            scales=np.array(scales, np.float32),
            noise=generator.standard_normal(_NOISE_VALUES, np.float32),
        )
        return latent[0].T, frames.ravel().astype(np.int64)

    def voice(self, latent: Samples, start: int, end: int) -> Samples:
        first = max(0, start - _REACH_FRAMES)
        part = latent[first : end + _REACH_FRAMES]
        [taken] = self._graphs["vocoder"].session.get_inputs()
        [samples] = self._run("vocoder", **{taken.name: part.T[None]})
        return samples.reshape(len(part), -1)[start - first : end - first].ravel()

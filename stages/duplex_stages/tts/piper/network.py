"""A voice's network turns phoneme ids into latent frames, and latent frames into samples."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duplex.audio.formats import Samples
from duplex.stage.contract import StageError
from duplex_stages.derived import derived
from duplex_stages.hub import ModelFiles
from duplex_stages.options import ModelConfig
from duplex_stages.ort.session import ElasticSession

_FORM = "piper-1"  # change it whenever the graphs change
_NOISE_VALUES = 16381  # a prime, so that no two channels get the same stretch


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


class Network:
    """A `Network` runs the three graphs of a converted voice."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self.alone = True
        """As `BatchStage.alone`."""
        try:
            self._encoder, self._flow, self._vocoder = (
                ElasticSession(folder / f"{name}.onnx", config)
                for name in ("encoder", "flow", "vocoder")
            )
        except StageError:
            raise
        except Exception as error:
            cause = f"cannot load {folder} ({error}): run `duplex pull` to repair it"
            raise StageError(cause) from error

    def plan(
        self, ids: list[int], scales: tuple[float, float, float], generator: np.random.Generator
    ) -> tuple[Samples, NDArray[np.int64]]:
        """Return the latent [frames, channels], and how many frames each id has.

        `scales` multiply the frames' noise, the durations, and the durations' noise.
        """
        frame_noise, stretch, duration_noise = np.array(scales, np.float32)
        noise = generator.standard_normal(_NOISE_VALUES, np.float32)
        means, spreads, durations = self._run(
            self._encoder,
            ids=np.array(ids),
            noise=np.resize(noise, (2, len(ids))).T * duration_noise,
        )
        frames = np.ceil(durations.ravel() * stretch).astype(np.int64)
        means, spreads = means.repeat(frames, axis=0), spreads.repeat(frames, axis=0)
        drawn = means + spreads * np.resize(noise * frame_noise, means.shape[::-1]).T
        return self._run(self._flow, drawn=drawn)[0], frames

    def voice(self, latent: Samples, start: int, end: int) -> Samples:
        """Return the samples of the frames from `start` up to `end`."""
        return self._run(self._vocoder, latent=latent, run=np.array([start, end]))[0].ravel()

    def _run(self, graph: ElasticSession, **inputs: NDArray[Any]) -> list[Samples]:
        graph.use_threads(alone=self.alone)
        return list(graph.session.run(None, inputs))

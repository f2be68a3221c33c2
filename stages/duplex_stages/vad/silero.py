"""The `silero` stage gives the probability of speech in each 32 ms of audio."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from duplex.audio.formats import Samples, from_pcm16
from duplex.stage.contract import BatchStage, BatchStageConfig, Count, Job
from duplex.stage.payloads import LISTEN_RATE_HZ, Activity, Audio
from duplex_stages.hub import ModelFiles

_FRAME = 512
_CONTEXT = 64  # each frame is read with the end of the one before
_WINDOW_BYTES = 2 * (_CONTEXT + _FRAME)
_FRAMES_PER_STEP = 16  # how long a caller who is catching up may keep the others waiting
_FILE = "silero_vad_16k_op15.onnx"


class SileroConfig(BatchStageConfig, frozen=True, kw_only=True):
    """A `SileroConfig` holds the keys of a `silero` stage."""

    model: str | None = None  # by default, the one inside the makers' package
    threads: Count = 1
    batch_size: Count = 256


@dataclass
class SileroState:
    """A `SileroState` holds one session's unread audio, and the model's memory of the rest."""

    pcm: bytearray = field(default_factory=lambda: bytearray(2 * _CONTEXT))
    memory: Samples = field(default_factory=lambda: np.zeros((2, 128), np.float32))


class SileroStage(BatchStage[SileroState]):
    """A `SileroStage` runs the next frame of all sessions in one batch."""

    Config = SileroConfig
    takes = (Audio,)
    gives = (Activity,)

    @classmethod
    def pull(cls, config: SileroConfig) -> Sequence[Path]:
        return [_files(config).get(_FILE)]

    def __init__(self, config: SileroConfig) -> None:
        from duplex_stages.ort.session import open_session

        with _files(config).reading(_FILE) as path:
            self._model = open_session(path, "cpu", config.threads)
        self._listen([SileroState(bytearray(_WINDOW_BYTES))])

    def open(self, job: Job[SileroState]) -> SileroState:
        return SileroState()

    def is_ready(self, job: Job[SileroState]) -> bool:
        while job.inbox:
            job.state.pcm += job.inbox.popleft().pcm
        return len(job.state.pcm) >= _WINDOW_BYTES

    def step(self, jobs: Sequence[Job[SileroState]]) -> None:
        heard: dict[Job[SileroState], list[float]] = {job: [] for job in jobs}
        for _ in range(_FRAMES_PER_STEP):
            if not (jobs := [job for job in jobs if self.is_ready(job)]):
                break
            for job, speech in zip(jobs, self._listen([job.state for job in jobs]), strict=True):
                heard[job].append(speech)
        for job, probabilities in heard.items():
            job.emit(Activity(_FRAME, probabilities))

    def _listen(self, states: Sequence[SileroState]) -> list[float]:
        windows = from_pcm16(b"".join(state.pcm[:_WINDOW_BYTES] for state in states))
        inputs = {
            "input": windows.reshape(len(states), -1),
            "state": np.stack([state.memory for state in states], axis=1),
            "sr": np.array(LISTEN_RATE_HZ),
        }
        speech, memory = self._model.run(None, inputs)
        for index, state in enumerate(states):
            del state.pcm[: 2 * _FRAME]
            state.memory = memory[:, index]
        return list(speech[:, 0].tolist())


def _files(config: SileroConfig) -> ModelFiles:
    # Found, not imported: importing the package would load torch.
    packaged = distribution("silero-vad").locate_file("silero_vad/data")
    return ModelFiles(config.model or str(packaged))

"""The `silero` stage gives the probability of speech in each 32 ms of audio."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from duplex.audio.formats import Samples
from duplex.stage.contract import BatchStageConfig, Count, Job
from duplex.stage.payloads import Activity, Audio
from duplex_stages.ort.silero import CONTEXT, FRAME, SileroSources
from duplex_stages.sleep.stage import SleepingStage

_WINDOW_BYTES = 2 * (CONTEXT + FRAME)
_FRAMES_PER_STEP = 16  # how long a caller who is catching up may keep the others waiting
# Silero learns to ignore whatever keeps coming, be it a hum or a digit of a card's number, so its
# memory is made to fade. If 0.8 is kept, it misses repeated words, and if 0.4, it hears a loud hum.
_FADE_FRAMES, _KEPT = 8, 0.6


class SileroConfig(BatchStageConfig, frozen=True, kw_only=True):
    """A `SileroConfig` holds the keys of a `silero` stage."""

    model: str | None = None  # by default, the one inside the makers' package
    threads: Count = 1
    batch_size: Count = 256

    def with_random_weights(self, folder: Path) -> Self:
        """The real model comes with its package."""
        return self


def _blank() -> Samples:
    return np.zeros((1, 1, 128), np.float32)


@dataclass
class SileroState:
    """A `SileroState` holds one session's unread audio, and the model's memory of the rest."""

    pcm: bytearray = field(default_factory=lambda: bytearray(2 * CONTEXT))
    h: Samples = field(default_factory=_blank)
    c: Samples = field(default_factory=_blank)
    frames_heard: int = 0

    @property
    def frames(self) -> int:
        return (len(self.pcm) - 2 * CONTEXT) // (2 * FRAME)


class SileroStage(SleepingStage[SileroState]):
    """A `SileroStage` runs all sessions that have as many new frames in one batch."""

    Config = SileroConfig
    takes = (Audio,)
    gives = (Activity,)

    @classmethod
    def pull(cls, config: SileroConfig) -> Sequence[Path]:
        sources = SileroSources(config.model)
        return [sources.source, *sources.paths]

    def __init__(self, config: SileroConfig) -> None:
        from duplex_stages.ort.session import open_session

        self._model = open_session(SileroSources(config.model).graph, "cpu", config.threads)
        self.listen([SileroState(bytearray(_WINDOW_BYTES))], 1)

    def open(self, job: Job[SileroState]) -> SileroState:
        return SileroState()

    def is_ready(self, job: Job[SileroState]) -> bool:
        while job.inbox:
            job.state.pcm += job.inbox.popleft().pcm
        return len(job.state.pcm) >= _WINDOW_BYTES

    def step(self, jobs: Sequence[Job[SileroState]]) -> None:
        batches: dict[int, list[Job[SileroState]]] = {}
        for job in filter(self.is_ready, jobs):
            batches.setdefault(min(job.state.frames, _FRAMES_PER_STEP), []).append(job)
        for frames, batch in batches.items():
            heard = self.listen([job.state for job in batch], frames)
            for job, probabilities in zip(batch, heard, strict=True):
                job.emit(Activity(FRAME, probabilities))

    def listen(self, states: Sequence[SileroState], frames: int) -> list[list[float]]:
        """Take so many frames from each stream, and return each stream's probabilities."""
        size = 2 * FRAME * frames
        starts = range(0, size, 2 * FRAME)
        pcm = b"".join([state.pcm[at : at + _WINDOW_BYTES] for at in starts for state in states])
        windows = np.ndarray((frames, len(states), CONTEXT + FRAME), "<i2", pcm)
        h = np.concatenate([state.h for state in states], axis=1)
        c = np.concatenate([state.c for state in states], axis=1)
        # A run ends wherever a stream is due to fade, so the result is the same in any batch.
        heard = np.array([state.frames_heard for state in states])
        runs, start = [], 0
        while start < frames:
            end = min(frames, start + _FADE_FRAMES - int(((heard + start) % _FADE_FRAMES).max()))
            inputs = {"windows": windows[start:end], "h": h, "c": c}
            speech, h, c = self._model.run(["speech", "next_h", "next_c"], inputs)
            c[:, (heard + end) % _FADE_FRAMES == 0] *= _KEPT
            runs.append(speech)
            start = end
        for index, state in enumerate(states):
            del state.pcm[:size]
            state.h, state.c = h[:, index : index + 1], c[:, index : index + 1]
            state.frames_heard += frames
        return list(np.concatenate(runs).reshape(frames, -1).T.tolist())

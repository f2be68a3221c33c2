"""The `piper` stage: speech for text, clause by clause as the text arrives."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from duplex.pipeline.payloads import Say, Speech, Voice
from duplex.pipeline.stage import BatchStage, BatchStageConfig, Count, Job
from stages.cascade.clauses import Clauses
from stages.hub import ModelFiles
from stages.options import Device
from stages.threads import for_each_width

if TYPE_CHECKING:
    from stages.cascade.piper import Clause

# Slices start short, for a waiting listener, and double: each also pays for context at its edges.
_FIRST_SLICE_S = 0.4
_LONGEST_SLICE_S = 1.0  # another caller may have to wait for it


class PiperConfig(BatchStageConfig, frozen=True, kw_only=True):
    model: str = "rhasspy/piper-voices"
    voices: Annotated[tuple[str, ...], Meta(min_length=1)] = ("en_US-ljspeech-medium",)
    device: Device = "cpu"
    threads: Count = 2
    # Clauses differ in length, so those of a step are voiced in turn.
    batch_size: Count = 1
    # The first clause ends at the first space after this many characters, if not before.
    first_clause_chars: Count = 12

    def voice_names(self) -> Sequence[str]:
        return self.voices


@dataclass
class Recital:
    voice: str
    speed: float
    generator: np.random.Generator
    clauses: Clauses
    clause: "Clause | None" = None
    slice_s: float = _FIRST_SLICE_S


class PiperStage(BatchStage[Recital]):
    Config = PiperConfig
    takes = (Say,)
    gives = (Speech,)

    @classmethod
    def pull(cls, config: PiperConfig) -> Sequence[Path]:
        from stages.cascade.piper import find_voice

        files = ModelFiles(config.model)
        for name in config.voices:
            find_voice(files, name)
        return files.used

    def __init__(self, config: PiperConfig) -> None:
        from stages.cascade.piper import Piper

        self._config = config
        files = ModelFiles(config.model)

        def load(threads: int) -> dict[str, Piper]:
            voices = {name: Piper(files, name, config.device, threads) for name in config.voices}
            for piper in voices.values():
                piper.voice(piper.plan(["Hello."], 1.0, np.random.default_rng(0)), _FIRST_SLICE_S)
            return voices

        # ONNX Runtime fixes a session's threads as it opens it.
        self._pipers = for_each_width(load, config)

    def open(self, job: Job[Recital]) -> Recital:
        voice: Voice = job.inbox[0].voice
        name = voice.name if voice.name in self._config.voices else None
        clauses = Clauses(self._config.first_clause_chars)
        return Recital(
            name or self._config.voices[0], voice.speed, np.random.default_rng(job.seed), clauses
        )

    def is_ready(self, job: Job[Recital]) -> bool:
        clauses = job.state.clauses
        while job.inbox:
            clauses.push(job.inbox.popleft().text)
        if job.input_ended:
            clauses.flush()
        return bool(job.state.clause or clauses.ready or job.input_ended)

    def step(self, jobs: Sequence[Job[Recital]]) -> None:
        for job in jobs:
            recital, began = job.state, time.monotonic()
            piper = self._pipers[self.alone][recital.voice]
            if not recital.clause and recital.clauses.ready:
                words = recital.clauses.ready.popleft()
                recital.clause = piper.plan(words, recital.speed, recital.generator)
                if recital.slice_s > _FIRST_SLICE_S:
                    continue  # that was a step's worth, and this listener has something to play
            if clause := recital.clause:
                speech = piper.voice(clause, recital.slice_s)
                job.emit(replace(speech, synthesis_ms=round((time.monotonic() - began) * 1000)))
                recital.slice_s = min(2 * recital.slice_s, _LONGEST_SLICE_S)
                if clause.voiced == clause.end:
                    recital.clause = None
            if job.input_ended and not (recital.clause or recital.clauses.ready):
                job.finish()

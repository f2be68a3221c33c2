"""The `moshi` stage runs PersonaPlex's or Moshi's language model. One job is a whole call."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from duplex.stage.checking import Sample
from duplex.stage.contract import Job, StageError
from duplex.stage.payloads import Briefed, Hush
from duplex_stages.codecs.mimi.format import FRAME_MS
from duplex_stages.options import with_overrides
from duplex_stages.personaplex import samples
from duplex_stages.personaplex.lm.config import MoshiConfig
from duplex_stages.personaplex.payloads import FRAME_S, Heard, Persona, Voiced, are_codes
from duplex_stages.sleep.stage import SleepingStage
from duplex_stages.threads import use_torch_threads

if TYPE_CHECKING:
    from duplex_stages.personaplex.lm.agents import Agent


_HEAD_START_S = 0.003  # lets the decoder, if it shares our process, take the tick's output first
_RESERVE_S = 0.02  # for the encoder, and for a slice that runs slower than it was measured


class Slack:
    """`Slack` says how many frames of a prompt can be read without delaying the next tick."""

    def __init__(self, costs_s: Mapping[int, float]) -> None:
        """`costs_s` has the time that a slice takes, for some numbers of frames."""
        self._costs_s = costs_s
        self._opens_at = self._closes_at = self._idle_at = -math.inf

    def note_tick(self, began_at: float, ended_at: float) -> None:
        self._opens_at = ended_at + _HEAD_START_S
        self._closes_at = began_at + FRAME_S - _RESERVE_S
        self._idle_at = ended_at + 2 * FRAME_S

    def is_idle(self, now: float) -> bool:
        """Whether the ticks have stopped coming."""
        return now >= self._idle_at

    def frames(self, now: float) -> int:
        """The largest slice that may start now, or 0."""
        if now < self._opens_at:
            return 0
        room_s = FRAME_S - _RESERVE_S if self.is_idle(now) else self._closes_at - now
        return max((size for size, cost_s in self._costs_s.items() if cost_s <= room_s), default=0)

    def changes_at(self, now: float) -> float:
        return self._opens_at if now < self._opens_at else self._idle_at


@dataclass
class MoshiState:
    """A `MoshiState` holds one call's agent, and the text that it is spelling out."""

    agent: "Agent"
    spell: Callable[[int], str]
    is_briefed: bool = False


class MoshiStage(SleepingStage[MoshiState]):
    """A `MoshiStage` ticks as soon as any caller has a frame, as the encoder has gathered them.

    A newcomer's prompt is read in slices between ticks. It also rides along in each tick, a frame
    at a time, so it gets in even when there is no time between them.
    """

    Config = MoshiConfig
    takes = (Persona, Heard, Hush)
    gives = (Briefed, Voiced)
    clones = True

    @classmethod
    def pull(cls, config: MoshiConfig) -> Sequence[Path]:
        from duplex_stages.personaplex.lm.loading import MoshiSources

        return MoshiSources(config).files.used if config.random_weights_seed is None else ()

    @classmethod
    def sample(cls, config: MoshiConfig, row: int) -> Sample:
        return samples.heard(row)

    def __init__(self, config: MoshiConfig) -> None:
        from duplex_stages.nn.layers.linear import fitting
        from duplex_stages.personaplex.lm.loading import load

        self._config = config
        with fitting(config, "the model", "calls", "context_frames, or set kv_quantization"):
            self._agents, self._vocabulary, self._build_prompt, slice_costs_s = load(config)
        self._slack = Slack(slice_costs_s)
        self._jobs: list[Job[MoshiState]] = []

    def open(self, job: Job[MoshiState]) -> MoshiState:
        if not isinstance(persona := job.inbox.popleft(), Persona):
            raise StageError("the language model was not briefed at the start of the call")
        asked = msgspec.structs.asdict(persona.briefing.sampling)
        seed = job.seed if (own_seed := asked.pop("seed")) is None else own_seed
        sampling = with_overrides(self._config.sampling, **asked)
        prompt = self._build_prompt(persona) if self._build_prompt else None
        agent = self._agents.join(prompt, sampling, seed)
        self._jobs.append(job)
        return MoshiState(agent, self._vocabulary.detokenizer())

    def is_ready(self, job: Job[MoshiState]) -> bool:
        if job.state.is_briefed:
            return bool(job.inbox) or job.input_ended
        unread, now = self._unread(job), time.monotonic()
        return (
            unread == 0
            or self._is_idle(now)
            or (unread > 1 and self._slack.frames(now) > 0)
            or any(other.state.is_briefed and other.inbox for other in self._jobs)
        )

    def wake_at(self) -> float:
        if all(job.state.is_briefed for job in self._jobs):
            return math.inf
        return self._slack.changes_at(time.monotonic())

    def step(self, jobs: Sequence[Job[MoshiState]]) -> None:
        use_torch_threads(self._config, alone=self.alone)
        began_at = time.monotonic()
        reading = [job for job in jobs if self._unread(job)]
        running = (job for job in jobs if job.state.is_briefed)
        heard = [(job, codes) for job in running if (codes := self._hear(job))]
        if heard:
            self._tick(heard, reading)
            self._slack.note_tick(began_at, time.monotonic())
        elif reading:
            self._read(reading, began_at)
        for job in jobs:
            if not job.state.is_briefed and not self._unread(job):
                job.state.is_briefed = True
                job.emit(Briefed())
            if job.state.is_briefed and job.input_ended and not job.inbox:
                job.finish()

    def close(self, job: Job[MoshiState]) -> None:
        self._jobs.remove(job)
        self._agents.leave(job.state.agent)

    def _unread(self, job: Job[MoshiState]) -> int:
        return self._agents.unread(job.state.agent)

    def _is_idle(self, now: float) -> bool:
        return self._slack.is_idle(now) or not any(job.state.is_briefed for job in self._jobs)

    def _hear(self, job: Job[MoshiState]) -> list[int] | None:
        while job.inbox:
            match job.inbox.popleft():
                case Hush():
                    job.state.agent.hushed_frames = self._config.hush_ms // FRAME_MS
                case Heard(codes) if are_codes(codes):
                    return codes
                case other:
                    job.fail(f"the language model expected a frame of eight codes, not {other}")
                    break
        return None

    def _tick(
        self, heard: Sequence[tuple[Job[MoshiState], list[int]]], reading: Sequence[Job[MoshiState]]
    ) -> None:
        rows = [*heard, *((job, None) for job in reading)]
        agents = [job.state.agent for job, _ in rows]
        frames = self._agents.tick(agents, [codes for _, codes in rows])
        for (job, _), (text, *codes) in zip(heard, frames, strict=False):
            job.emit(Voiced(codes, job.state.spell(text)))

    def _read(self, reading: Sequence[Job[MoshiState]], now: float) -> None:
        frames, is_idle = self._slack.frames(now), self._is_idle(now)
        if not any(job.state.is_briefed for job in self._jobs):
            frames = self._config.max_prompt_frames  # nobody can be kept waiting
        unfinished = [job for job in reading if self._unread(job) > 1]
        if is_idle and (not frames or len(unfinished) < len(reading)):
            self._tick([], reading)
        elif frames and unfinished:
            self._agents.read(unfinished[0].state.agent, frames)

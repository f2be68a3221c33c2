"""The `minicpmo-talker` stage turns the Thinker's thoughts into speech codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from duplex.stage.checking import Sample
from duplex.stage.contract import Job, StageError, failing_alone
from duplex.stage.payloads import Hush
from duplex_stages.minicpmo import samples
from duplex_stages.minicpmo.payloads import Cast, Codes, Place, Thought
from duplex_stages.minicpmo.talker.config import TalkerConfig
from duplex_stages.sleep.stage import SleepingStage
from duplex_stages.threads import use_torch_threads

if TYPE_CHECKING:
    from duplex_stages.minicpmo.talker.turn import TalkerTurn


@dataclass
class TalkerState:
    """A `TalkerState` is one job's progress through its thoughts."""

    cast: Cast
    epoch: int = 0
    turn: "TalkerTurn | None" = None
    turn_number: int = 0
    thought: Thought | None = None  # the one that is being voiced
    sent_codes: int = 0


class TalkerStage(SleepingStage[TalkerState]):
    """A `TalkerStage` draws one code in each step for every job that is speaking."""

    Config = TalkerConfig
    takes = (Cast, Thought, Hush)
    gives = (Cast, Codes, Hush)

    @classmethod
    def pull(cls, config: TalkerConfig) -> Sequence[Path]:
        from duplex_stages.minicpmo.checkpoint import TALKER, CheckpointPart

        return CheckpointPart(config, TALKER).paths

    @classmethod
    def sample(cls, config: TalkerConfig, row: int) -> Sample:
        from duplex_stages.minicpmo.checkpoint import TALKER, CheckpointPart

        return samples.thoughts(row, CheckpointPart(config, TALKER).table["llm_dim"])

    def __init__(self, config: TalkerConfig) -> None:
        from duplex_stages.minicpmo.talker.turn import TalkerBatch

        self._config = config
        self.batch = TalkerBatch(config)

    def open(self, job: Job[TalkerState]) -> TalkerState:
        if not isinstance(cast := job.inbox.popleft(), Cast):
            raise StageError(f"the Talker's job opened with {type(cast).__name__}, not with Cast")
        job.emit(cast)
        return TalkerState(cast)

    def is_ready(self, job: Job[TalkerState]) -> bool:
        if job.state.thought or _has_hush(job):
            return True
        return not self._must_wait(job) if job.inbox else job.input_ended

    def step(self, jobs: Sequence[Job[TalkerState]]) -> None:
        for job in jobs:
            with failing_alone(job):
                self._take_input(job)
                _finish_if_over(job)
        speaking = [(job, turn) for job in jobs if job.state.thought and (turn := job.state.turn)]
        if speaking:
            use_torch_threads(self._config, alone=self.alone)
            codes = self.batch.step([turn for _, turn in speaking])
            for job, turn in speaking:
                if turn in codes:
                    with failing_alone(job):
                        self._hand_on(job, turn, is_over=turn.advance(codes[turn]))
                        _finish_if_over(job)

    def close(self, job: Job[TalkerState]) -> None:
        self._drop_turn(job.state)

    def _must_wait(self, job: Job[TalkerState]) -> bool:
        """Whether its next thought opens a turn, for which there is no KV until another ends."""
        return bool(job.inbox[0].tokens and not job.state.turn and not self.batch.has_room)

    def _take_input(self, job: Job[TalkerState]) -> None:
        state = job.state
        while _has_hush(job):
            if state.thought:
                _pass_over(job, state.thought.place)
            self._drop_turn(state)
            while not isinstance(payload := job.inbox.popleft(), Hush):
                _pass_over(job, payload.place)
            state.epoch += 1
            job.emit(payload)
        while job.inbox and not state.thought and not self._must_wait(job):
            self._take_thought(job, job.inbox.popleft())

    def _take_thought(self, job: Job[TalkerState], thought: Thought) -> None:
        state, place = job.state, thought.place
        if place.epoch < state.epoch:
            _pass_over(job, place)
        elif place.epoch > state.epoch or (state.turn and place.turn != state.turn_number):
            raise StageError(
                f"the Talker is in epoch {state.epoch} and turn {state.turn_number}, but got "
                f"a thought of epoch {place.epoch} and turn {place.turn}"
            )
        elif state.turn or thought.tokens:
            state.turn = state.turn or self.batch.join(state.cast, job.seed, place.turn)
            state.turn.begin_block(thought)
            state.turn_number, state.thought, state.sent_codes = place.turn, thought, 0
        else:
            job.emit(Codes(place, thought.text, []))

    def _hand_on(self, job: Job[TalkerState], turn: "TalkerTurn", *, is_over: bool) -> None:
        state = job.state
        assert state.thought
        place, codes = state.thought.place, turn.codes[state.sent_codes :]
        if is_over or len(codes) >= self._config.piece_codes:
            text = "" if state.sent_codes else state.thought.text
            job.emit(Codes(place if is_over else Place(place.epoch, place.turn), text, codes))
            state.sent_codes += len(codes)
        if is_over:
            state.thought = None
            if place.ends_turn:
                self._drop_turn(state)

    def _drop_turn(self, state: TalkerState) -> None:
        if state.turn:
            self.batch.leave(state.turn)
        state.turn = state.thought = None


def _finish_if_over(job: Job[TalkerState]) -> None:
    if job.input_ended and not (job.inbox or job.state.thought):
        job.finish()


def _has_hush(job: Job[TalkerState]) -> bool:
    return any(isinstance(payload, Hush) for payload in job.inbox)


def _pass_over(job: Job[TalkerState], place: Place) -> None:
    if place.ends_unit:
        job.emit(Codes(replace(place, ends_turn=False), "", []))

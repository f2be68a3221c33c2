"""A stage is a model behind this contract. It never sees a ring or the board."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Literal, Protocol, Self, TypeVar

import msgspec

from duplex.stage.checking import Footprint, Sample
from duplex.stage.payloads import Payload, Prompt

Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
EndReason = Literal["complete", "length"]
State = TypeVar("State")

EXPECT_EVERY_S = 2.5
"""How often a speaking caller is announced. Many servers close a connection that idles for 5 s."""


class StageError(Exception):
    """A `StageError` has a message for the user, which is shown without a traceback.

    When it fails a job, the caller's client reads it, so it must name no address and no key.
    """


class InputError(StageError):
    """The job cannot be done with the input that it has, so the session does not try it again."""


class ContextError(InputError):
    """A `Prompt` is too long. A stage cuts nothing itself: the session does, and asks again.

    `size` is the prompt's and `room` is the most that fits, both in any one unit.
    """

    def __init__(self, message: str, size: int, room: int) -> None:
        super().__init__(message)
        self.share_that_fits = max(0, room) / size


class StageConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A `StageConfig` is a stage's table in the config. A kind subclasses it to add keys."""

    kind: str
    # Stages that name the same process share it. By default each has its own.
    process: str | None = None
    # How many of its stages may step at once, each on its share of the threads.
    lanes: Count = 1
    # When stages compete for a core, the one with the lower number gets more of it.
    nice: Annotated[int, msgspec.Meta(ge=0, le=19)] = 0
    # Sessions wake the stage at most this often, so that their work reaches it in batches.
    gather_ms: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 0
    # Copies that share the sessions: a table for each, with the keys in which it differs.
    replicas: tuple[dict[str, Any], ...] = ()

    def voice_names(self) -> Sequence[str]:
        """The voices that the stage offers to clients."""
        return ()

    def languages_by_voice(self) -> dict[str, str]:
        """The language tag of each of `voice_names`, or "" for a voice that speaks any."""
        return dict.fromkeys(self.voice_names(), "")

    def allows_clips(self) -> bool:
        """False if, with these keys, a stage that `clones` would ignore a voice's clip."""
        return True

    def allows_audio(self) -> bool:
        """False if, with these keys, a stage that `hears` wants transcripts instead."""
        return True

    def allows_pictures(self) -> bool:
        """False if, with these keys, a stage that `sees` cannot."""
        return True

    def is_free(self) -> bool:
        """True if, with these keys, the work of a `remote` stage costs nothing."""
        return False

    def heard_languages(self) -> tuple[str, ...]:
        """The codes of the languages that this recogniser knows, or none if it cannot say."""
        return ()

    def first_probe_ms(self) -> int | None:
        """How little speech this recogniser can tell from a noise, if that has been measured."""
        return None

    def max_reply_tokens(self) -> int | None:
        """Where the stage ends a reply if its `Prompt` sets no limit. Clients are told of it."""
        return None

    def with_random_weights(self, folder: Path) -> Self | None:
        """The config of this model at its full size with no download, or None if there is none.

        It may write files in `folder`, which is empty and is deleted after the check.
        """
        return None

    def has_random_weights(self) -> bool:
        """Whether, with these keys, the stage's output is noise, which nobody need listen to."""
        return False

    def footprint(self) -> Footprint | None:
        """The memory that the stage will take, if that can be told with no download."""
        return None

    def captures_graphs(self) -> bool:
        """Whether, with these keys, the stage replays captured graphs unless `is_eager`."""
        return False

    def tolerance(self) -> float:
        """How far rounding may move an answer: as a relative error, or a share of its tokens."""
        return 0.02

    def has_fixed_shapes(self) -> bool:
        """Whether steps of as many sample jobs have the same shapes, and so round alike."""
        return False


class BatchStageConfig(StageConfig, frozen=True, kw_only=True):
    """A `BatchStageConfig` adds the keys that every `BatchStage` has."""

    batch_size: Count = 8
    # The most jobs that are under way at once. Others wait to begin, and cannot slow those down.
    max_streams: Count | None = None

    def batches_freely(self) -> bool:
        """Whether a full batch takes about as long as one job, so that its empty rows are room."""
        return True


class Lead(msgspec.Struct, frozen=True):
    """A `Lead` says how a model that decides for itself when to speak hears the caller."""

    rate_hz: int
    tick_ms: int


class Job(Protocol[State]):
    """A `Job` is one piece of work for one session, as a batch stage sees it."""

    session: int
    seed: int
    state: State
    """Whatever `BatchStage.open` returned."""
    inbox: deque[Any]
    """The payloads that have arrived. The stage takes them out."""
    input_ended: bool

    def emit(self, payload: Payload) -> None:
        """Send `payload` along the edge that carries its type."""

    def finish(self, reason: EndReason | None = None) -> None:
        """End the job, by default for the reason that its input ended."""

    def fail(self, message: str) -> None:
        """End this job alone, and tell its session why."""


@contextmanager
def failing_alone(job: Job[State]) -> Iterator[None]:
    """Within a step, have a `StageError` fail this job and not the whole batch."""
    try:
        yield
    except StageError as error:
        job.fail(str(error))


class Stage:
    """A `Stage` wraps a model. It is built, and so loaded, in the stage's own process."""

    Config: ClassVar[type[StageConfig]] = StageConfig
    takes: ClassVar[tuple[type[Payload], ...]]
    gives: ClassVar[tuple[type[Payload], ...]]
    remote: ClassVar[bool] = False
    """Its work may cost money, so by default it gets none that might be thrown away."""
    lead: ClassVar[Lead | None] = None
    """Declared by the stage that takes the session's `Briefing`, `Sound` and `Hush`."""
    hears: ClassVar[bool] = False
    """It takes a `Prompt` with the caller's turns as audio, and so needs no recogniser."""
    sees: ClassVar[bool] = False
    """It takes a `Prompt` with pictures or, if it leads, has `Picture` in `takes`."""
    streams: ClassVar[bool] = False
    """It recognises speech as it comes, so it is sent `partial` utterances all through a turn."""
    clones: ClassVar[bool] = False
    """It can imitate the clip of a `Voice`."""

    @classmethod
    def pull(cls, config: Any) -> Sequence[Path]:
        """Fetch and prepare the files that `__init__` needs to work offline, and return them.

        It may run on a machine that could not hold the model. Files that are there are left alone.
        """
        return ()

    @classmethod
    def sample(cls, config: Any, row: int) -> Sample | None:
        """A job for `duplex check`, which differs from row to row and is the same each time.

        By default the stage gets what a session would send, or what the stage before it gave.
        """
        return None

    @classmethod
    def comparable(cls, payload: Payload) -> object:
        """What `duplex check` compares of an output: text, numbers, arrays, or structs of them."""
        return payload

    def __init__(self, config: Any) -> None:
        """Load the model and warm it up. Raise `StageError` to say what the user should do."""

    async def warm(self, opening: Prompt) -> None:
        """Get ready for the first call, after `__init__`. A `StageError` stops the server's start.

        `opening` has the instructions and tools that calls begin with, and `max_tokens` 0.
        """

    def expect(self) -> None:
        """Get ready, without blocking. A `remote` stage is told this while each caller speaks."""

    def leave(self, session: int) -> None:
        """Forget a session. Its jobs have been closed, and it may never have had any here."""

    async def sleep(self) -> None:
        """Keep the weights in host memory, and free the rest. No job is open until after `wake`.

        If this raises, as it does by default, the process is ended instead and later loaded anew.
        """
        if not self.remote:
            raise StageError("it defines no `sleep`")

    async def wake(self) -> None:
        """Undo `sleep`. If this raises, the process is ended and loaded anew."""


class BatchStage(Stage, ABC, Generic[State]):
    """A `BatchStage` advances many jobs by one short step at a time."""

    Config: ClassVar[type[StageConfig]] = BatchStageConfig
    alone = True
    """Whether this step has its process's cores to itself. If not, it has one of `lanes`."""

    @abstractmethod
    def open(self, job: Job[State]) -> State:
        """Return the state of a job whose first payload is in its inbox.

        An exception here fails only that job.
        """

    def is_ready(self, job: Job[State]) -> bool:
        """Whether a step would advance the job."""
        return bool(job.inbox) or job.input_ended

    def is_bulk(self, job: Job[State]) -> bool:
        """Whether the job is far more work than a spoken turn, and so gives way to others."""
        return False

    def wake_at(self) -> float:
        """When a job may become ready with nothing arriving, by `time.monotonic`."""
        return math.inf

    @abstractmethod
    def step(self, jobs: Sequence[Job[State]]) -> None:
        """Advance ready jobs, given most urgent first. An exception fails all of them."""

    def close(self, job: Job[State]) -> None:
        """Release an opened job, whether it finished, failed or was cancelled."""


class StreamStage(Stage, ABC):
    """A `StreamStage` serves each job by itself, for an engine that does its own batching."""

    @abstractmethod
    def serve(self, inputs: AsyncIterator[Any], seed: int) -> AsyncGenerator[Payload | EndReason]:
        """Yield the answer to a job's payloads, and if it was cut short, also "length".

        A `Prompt` or an `Utterance` is its job's only payload. A cancelled job cancels the task
        that is iterating.
        """

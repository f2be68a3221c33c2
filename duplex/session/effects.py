"""Effects are what the core wants done. The session's actor carries them out."""

import msgspec

from duplex.pipeline.chunks import End
from duplex.pipeline.priority import Urgency
from duplex.session.events import Event
from duplex.stage.payloads import Payload


class StartJob(msgspec.Struct, frozen=True):
    """Send a new job's first payload to the stage that takes it."""

    job: int
    payload: Payload
    turn: int
    epoch: int
    urgency: Urgency
    samples: tuple[int, int] | None = None
    """Where the payload's audio starts and ends in the input buffer, if it is from there."""


class FeedJob(msgspec.Struct, frozen=True):
    """Send a running job more input, or the end of its input."""

    job: int
    payload: Payload | End


class SteerJob(msgspec.Struct, frozen=True):
    """Change how urgent a job is."""

    job: int
    urgency: Urgency


class CancelJob(msgspec.Struct, frozen=True):
    """Stop a job, and drop whatever it has queued."""

    job: int


class Wake(msgspec.Struct, frozen=True):
    """Send a `Tick` at this time, or soon after. It replaces the last `Wake`."""

    at: float


class SetAside(msgspec.Struct, frozen=True):
    """Something was dropped or shortened. Only the log and the recording are told."""

    what: str
    reason: str
    item_ids: tuple[str, ...] = ()
    text: str = ""
    """The words, if they are in no item. The log leaves them out."""
    span_ms: tuple[int, ...] = ()
    """Where a sound starts in the caller's audio, and where it ended or was set aside."""


class ToolRan(msgspec.Struct, frozen=True):
    """One of the agent's tools has been run. Only the observers are told this much."""

    call_id: str
    name: str
    arguments: str
    result: str
    failed: bool
    started_at: float


class Extracted(msgspec.Struct, frozen=True):
    """The model has given the fields of the call's report as JSON, or the message says why not."""

    values: str | None
    message: str | None


class HangUp(msgspec.Struct, frozen=True):
    """The session cannot open as it was asked to. A `Rejected` event has said why."""

    code: str


_Job = StartJob | FeedJob | SteerJob | CancelJob
Effect = Event | _Job | Wake | SetAside | ToolRan | Extracted | HangUp

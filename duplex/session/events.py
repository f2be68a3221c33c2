"""What a client asks of a session, and what it is told. Protocols are codecs for these."""

import re
from typing import Annotated, Any, Literal

import msgspec

from duplex.pipeline.config import Settings, UserText
from duplex.pipeline.stage import Count

Role = Literal["system", "user", "assistant"]
Status = Literal["completed", "cancelled", "incomplete", "failed"]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Message(msgspec.Struct, kw_only=True, tag=_snake_case):
    seq: int = 0
    """Counts a side's messages from 1, on the native protocol. 0 is outside the count."""
    ack: int = 0
    """The last `seq` that the sender has received."""
    turn: int = 0
    """How many turns the user has taken. A response's events carry the turn that it answers."""
    epoch: int = 0
    """Rises when output that the client has received is cancelled."""


class Command(Message, kw_only=True, forbid_unknown_fields=True):
    id: str | None = None
    """Comes back in the `Rejected` event, if there is one."""


class Configure(Command):
    """Change some of the `Settings`."""

    changes: dict[str, Any]


class AppendAudio(Command):
    audio: bytes


class Commit(Command):
    """Make a turn of the audio so far. No response starts."""


class ClearInput(Command):
    """Forget the audio that is not part of a turn yet."""


class AddItem(Command):
    role: Role
    text: UserText
    item_id: str | None = None
    after: str | None = None
    """The id of the item to follow, or "root" to go first. By default it goes last."""


class Respond(Command):
    """Start a response. What is not given comes from the settings."""

    instructions: UserText | None = None
    speak: bool | None = None
    max_tokens: Count | None = None
    metadata: dict[str, str] | None = None


class CancelResponse(Command):
    response_id: str | None = None


class Truncate(Command):
    """The user heard only this much of a reply."""

    item_id: str
    played_ms: Annotated[int, msgspec.Meta(ge=0)]


class Played(Command):
    """The client's player has come this far into a response."""

    response_id: str
    played_ms: Annotated[int, msgspec.Meta(ge=0)]


class ItemView(msgspec.Struct, frozen=True):
    id: str
    role: Role
    spoken: bool
    text: str | None
    """None while the words of a spoken turn are not known."""


class Event(Message, kw_only=True):
    pass


class Opened(Event):
    session_id: str
    settings: Settings


class Configured(Event):
    settings: Settings


class Rejected(Event):
    """A command had no effect. The session goes on."""

    code: str
    message: str
    command_id: str | None = None


class SpeechStarted(Event):
    item_id: str
    start_ms: int


class SpeechStopped(Event):
    item_id: str
    end_ms: int


class TimedOut(Event):
    """The user has been silent for `idle_timeout_ms`. That becomes a turn, and is answered."""

    item_id: str
    start_ms: int
    end_ms: int


class InputCleared(Event):
    pass


class ItemAdded(Event):
    """A whole item has joined the conversation: a committed turn, or one that the client sent."""

    item: ItemView
    previous_id: str | None


class Transcribed(Event):
    item_id: str
    text: str
    audio_ms: int


class TranscriptionFailed(Event):
    item_id: str
    message: str


class Truncated(Event):
    item_id: str
    played_ms: int
    text: str


class ResponseStarted(Event):
    response_id: str
    item_id: str
    previous_id: str | None
    spoken: bool
    metadata: dict[str, str] | None


class AudioDelta(Event):
    response_id: str
    audio: bytes


class TextDelta(Event):
    """More of a written reply, or a word of a spoken one and when it starts."""

    response_id: str
    text: str
    start_ms: int | None = None


class Paused(Event):
    """Stop playing at once, and keep what is queued."""


class Resumed(Event):
    """Play on from where the pause began."""


class Cleared(Event):
    """The first event of a new epoch: drop all queued audio. This also ends a pause."""


class Span(msgspec.Struct, frozen=True):
    stage: Literal["turn", "asr", "llm", "tts"]
    start_ms: int
    end_ms: int


class Latency(Event):
    """How a response's first audio came about, from the end of the speech or from the request."""

    response_id: str
    total_ms: int
    spans: list[Span]


class ResponseEnded(Event):
    """Follows each `ResponseStarted` exactly once."""

    response_id: str
    status: Status
    reason: str | None
    text: str
    """What the conversation keeps: of a spoken reply, the words that were heard."""


class RefusedError(Exception):
    """Raised by whatever cannot carry out a command. It becomes a `Rejected` event."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    def event(self, command_id: str | None = None) -> Rejected:
        return Rejected(self.code, str(self), command_id)

"""Commands go from a client to a session, and events come back. Protocols encode these."""

import re
from functools import cache
from typing import Annotated, Any, Literal, Self

import msgspec

from duplex.audio.formats import AudioFormat
from duplex.config.schema import Settings, ToolChoice, Tools, UserText
from duplex.stage.contract import Count
from duplex.stage.payloads import Detail, ImagePart

# What `duplex.events` promises. The other names here are the server's own.
__all__ = [
    "AddItem",
    "AppendAudio",
    "AudioDelta",
    "CancelResponse",
    "ClearInput",
    "ClearOutput",
    "Cleared",
    "CloneVoice",
    "Command",
    "Commit",
    "Configure",
    "Configured",
    "DeleteItem",
    "Ended",
    "Event",
    "ImageFile",
    "InputCleared",
    "ItemAdded",
    "ItemDeleted",
    "ItemRetrieved",
    "ItemView",
    "Lagging",
    "Latency",
    "Opened",
    "OutputAdded",
    "OutputCleared",
    "PartialTranscript",
    "Paused",
    "Played",
    "Rejected",
    "Respond",
    "ResponseEnded",
    "ResponseStarted",
    "Restored",
    "Resumed",
    "RetrieveItem",
    "Span",
    "SpeechStarted",
    "SpeechStopped",
    "TextDelta",
    "TimedOut",
    "ToolUsed",
    "Transcribed",
    "TranscriptionFailed",
    "Truncate",
    "Truncated",
]

Role = Literal["system", "user", "assistant", "tool_call", "tool_result"]
ItemStatus = Literal["in_progress", "completed", "incomplete"]
Status = Literal["completed", "cancelled", "incomplete", "failed"]
ToolStatus = Literal["running", "completed", "failed"]
CommandId = Annotated[str, msgspec.Meta(max_length=512)]
CANNOT_SEE = "pictures_unsupported"
"""The code of the one `Rejected` event after which the command has still had some effect."""


@cache
def snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class CallMessage(msgspec.Struct, kw_only=True, tag=snake_case):
    """A `CallMessage` is a command or an event, with its place in the call."""

    seq: int = 0
    """Counts a side's messages from 1, on the native protocol. 0 is outside the count."""
    ack: int = 0
    """The last `seq` that the sender has received."""
    turn: int = 0
    """How many turns the user has taken. A response's events carry the turn that it answers."""
    epoch: int = 0
    """Rises when output that the client has received is cancelled."""


class Command(CallMessage, kw_only=True, forbid_unknown_fields=True):
    """A `Command` is what a client asks of a session."""

    id: CommandId | None = None
    """Comes back in the `Rejected` event, if there is one."""


class Configure(Command):
    """Change some of the `Settings`."""

    changes: dict[str, Any]


class AppendAudio(Command):
    """Add the caller's audio, in the session's input format."""

    audio: bytes


class Commit(Command):
    """Make a turn of the audio so far. No response starts."""


class ClearInput(Command):
    """Forget the audio that is not part of a turn yet."""


class CloneVoice(Command):
    """Speak in the voice of a clip, until a voice is next chosen by name."""

    audio: bytes
    """Mono 16-bit PCM at 24 kHz, whatever the session's formats."""
    transcript: UserText = ""
    """All that is said in it. Some synthesisers imitate the voice more closely with this."""


class ImageFile(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An `ImageFile` is a JPEG, PNG, WebP or GIF. The server fills in what follows `at`."""

    data: bytes
    detail: Detail = "auto"
    at: Annotated[int, msgspec.Meta(ge=0)] = 0
    """How many characters of its item's text come before it. Any but 0 puts it after audio."""
    digest: str = ""
    width: int = 0
    height: int = 0
    media_type: str = ""

    @classmethod
    def of(cls, part: ImagePart, at: int = 0) -> Self:
        return cls(**msgspec.structs.asdict(part), at=at)

    def as_part(self) -> ImagePart:
        return ImagePart(
            self.data, self.digest, self.width, self.height, self.media_type, self.detail
        )


class AddItem(Command):
    """Add a message, a tool call or a tool's result to the conversation."""

    role: Role
    text: UserText = ""
    """Of a tool call, its arguments as JSON."""
    item_id: str | None = None
    after: str | None = None
    """The id of the item to follow, or "root" to go first. By default it goes last."""
    call_id: str | None = None
    """Joins a tool call and its result."""
    name: str | None = None
    """Of a tool call."""
    audio: bytes | None = None
    """The user's speech in the input format, in place of `text`."""
    images: tuple[ImageFile, ...] = ()
    """What the user shows. With no text or audio they are a frame, which is not a turn."""

    @property
    def is_frame(self) -> bool:
        return bool(self.images) and not self.text and self.audio is None


class RetrieveItem(Command):
    """Ask for an item as it now stands."""

    item_id: str


class DeleteItem(Command):
    """Remove an item from the conversation."""

    item_id: str


class Respond(Command):
    """Start a response. A field that is named like a setting replaces it, for this response."""

    instructions: UserText | None = None
    speak: bool | None = None
    max_tokens: Count | Literal["inf"] | None = None
    """With "inf", the session's limit is lifted."""
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    voice: str | None = None
    output_format: AudioFormat | None = None
    metadata: dict[str, str] | None = None
    say: Annotated[str, msgspec.Meta(min_length=1, max_length=100_000)] | None = None
    """The exact text of the response. No language model is asked."""
    uninterruptible: bool = False
    """The caller's speech waits until this has been played."""
    out_of_band: bool = False
    """It does not join the conversation. If it is written, it runs beside any other."""
    context: list[AddItem | str] | None = None
    """What the model sees in place of the conversation: new items, and the ids of others."""


class CancelResponse(Command):
    """Stop a response, by default the latest one."""

    response_id: str | None = None


class ClearOutput(Command):
    """Stop whatever is being spoken, if anything is."""


class Truncate(Command):
    """The user heard only this much of a reply."""

    item_id: str
    played_ms: Annotated[int, msgspec.Meta(ge=0)]


class Played(Command):
    """The client's player has come this far into a response."""

    response_id: str
    played_ms: Annotated[int, msgspec.Meta(ge=0)]


class ItemView(msgspec.Struct, frozen=True):
    """An `ItemView` is an item of the conversation, as a client sees it."""

    id: str
    role: Role
    spoken: bool
    text: str | None
    """None while the words of a spoken turn are not known."""
    status: ItemStatus = "completed"
    call_id: str | None = None
    name: str | None = None
    images: tuple[int, ...] = ()
    """The `at` of each of its pictures."""

    @property
    def is_frame(self) -> bool:
        return bool(self.images) and not (self.spoken or self.text)


class Event(CallMessage, kw_only=True):
    """An `Event` is what a session tells its client."""


class Opened(Event):
    """The session has begun, with these settings."""

    session_id: str
    settings: Settings
    model_leads: bool = False
    """The model hears only audio, and decides for itself when to speak."""
    clones_voices: bool = False
    transcribes: bool = True
    """Otherwise no transcript follows a spoken turn."""
    agent: str | None = None
    """The session is with this one of the server's agents."""
    locked: bool = False
    """The agent's instructions and tools are hidden, and the client's own have no effect."""
    sees: bool = False
    """The model is shown the caller's pictures."""


class Restored(Event):
    """The session carries on from a snapshot. This event follows `Opened`."""

    items: tuple[ItemView, ...]
    """The history that it has."""
    lost_item_ids: tuple[str, ...]
    """Replies that had not ended, spoken turns whose words were not known, and frames."""


class Configured(Event):
    """The settings have changed."""

    settings: Settings


class Rejected(Event):
    """A command had no effect. The session goes on."""

    code: str
    message: str
    command_id: str | None = None


class SpeechStarted(Event):
    """The caller has taken the floor."""

    item_id: str
    start_ms: int


class SpeechStopped(Event):
    """The caller's turn has ended."""

    item_id: str
    end_ms: int


class TimedOut(Event):
    """The user has been silent for `idle_timeout_ms`. That becomes a turn, and is answered."""

    item_id: str
    start_ms: int
    end_ms: int


class InputCleared(Event):
    """The audio that was not part of a turn has been dropped."""


class ItemAdded(Event):
    """A whole item has joined the conversation: a committed turn, or one that the client sent."""

    item: ItemView
    previous_id: str | None
    committed: bool = False
    """It was made of the input audio."""


class ItemRetrieved(Event):
    """This event answers `RetrieveItem`."""

    item: ItemView


class ItemDeleted(Event):
    """An item has left the conversation."""

    item_id: str


class PartialTranscript(Event):
    """These are the words so far of a turn in progress. A later transcript may correct them."""

    item_id: str
    text: str


class Transcribed(Event):
    """These are the final words of a spoken turn."""

    item_id: str
    text: str
    audio_ms: int
    language: str | None = None
    """The code of the caller's language, such as "de", if the turn has words and that is known."""


class TranscriptionFailed(Event):
    """A spoken turn could not be transcribed."""

    item_id: str
    message: str


class Truncated(Event):
    """A spoken reply has been cut to the words that were heard."""

    item_id: str
    played_ms: int
    text: str


class ResponseStarted(Event):
    """A response has begun."""

    response_id: str
    item_id: str
    """The id that its message will have."""
    spoken: bool
    metadata: dict[str, str] | None
    out_of_band: bool = False


class OutputAdded(Event):
    """A response's message begins, or it calls a tool. A call comes as soon as it is whole."""

    response_id: str
    item: ItemView
    previous_id: str | None


class AudioDelta(Event):
    """This is more of a response's audio, in its output format."""

    response_id: str
    audio: bytes
    filler: bool = False
    """It is of the holding phrase or the apology, and so does not count as the answer."""


class Ambience(Event):
    """This is a leading model's near-silence between responses, for a client that plays all."""

    audio: bytes


class Lagging(Event):
    """A leading model is slower than real time, and has missed this much more of the caller."""

    dropped_ms: int


class TextDelta(Event):
    """This is more of a written reply, or a word of a spoken one with its start."""

    response_id: str
    text: str
    start_ms: int | None = None


class Paused(Event):
    """Stop playing at once, and keep what is queued."""


class Resumed(Event):
    """Play on from where the pause began."""


class Cleared(Event):
    """Drop all queued audio. This event begins a new epoch, and also ends a pause."""


class OutputCleared(Event):
    """This event answers `ClearOutput`, and names the last spoken response."""

    response_id: str | None


class Span(msgspec.Struct, frozen=True):
    """A `Span` is one stage's part of the wait for a response."""

    stage: Literal["turn", "asr", "llm", "tts"]
    start_ms: int
    end_ms: int


class Latency(Event):
    """This is the wait for a response's first audio, from the end of speech or the request."""

    response_id: str
    total_ms: int
    spans: list[Span]
    speculated: bool = False
    """The answer was begun before the turn had ended."""


class ResponseEnded(Event):
    """A response is over. This event follows each `ResponseStarted` exactly once."""

    response_id: str
    status: Status
    reason: str | None
    text: str
    """What the conversation keeps: of a spoken reply, the words that were heard."""
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    stalled_ms: int = 0
    """How long the listener was left without audio in the middle of it."""
    audio_tokens: int = 0
    image_tokens: int = 0
    """These two are part of `input_tokens`, and are 0 unless the stage counts them apart."""


class ToolUsed(Event):
    """The server runs one of its agent's tools. A locked agent shows no arguments and no result."""

    call_id: str
    name: str
    status: ToolStatus
    arguments: str | None = None
    result: str | None = None


class Ended(Event):
    """The agent has ended the call, and its last words have been played."""

    reason: Literal["hung_up", "transferred"]
    to: str | None = None
    """A phone call is passed on to this number."""


class RefusedError(Exception):
    """A command cannot be carried out. The error becomes a `Rejected` event."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        """A refusal travels from the supervisor to a gateway."""
        return RefusedError, (self.code, str(self))

    def event(self, command_id: str | None = None) -> Rejected:
        return Rejected(self.code, str(self), command_id)

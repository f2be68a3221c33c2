"""Realtime's client events are declared under its own names. Unknown fields are ignored."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from duplex.config.schema import Keyword, Name, UserText
from duplex.gateway.protocols.json_events import Format, Request
from duplex.stage.payloads import Detail

MaxTokens = Annotated[int, Meta(ge=1, lt=2**31)] | Literal["inf"]
Id = Annotated[str, Meta(min_length=1, max_length=64)]
Modalities = Annotated[list[Literal["audio", "text"]], Meta(min_length=1)]


class TurnDetection(msgspec.Struct):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: Annotated[float, Meta(ge=0, le=1)] | None = None
    prefix_padding_ms: Annotated[int, Meta(ge=0, le=10_000)] | None = None
    silence_duration_ms: Annotated[int, Meta(ge=0, le=60_000)] | None = None
    idle_timeout_ms: Annotated[int, Meta(ge=100, le=3_600_000)] | UnsetType | None = UNSET
    eagerness: Literal["low", "medium", "high", "auto"] | None = None
    create_response: bool | None = None
    interrupt_response: bool | None = None


class InputTranscription(msgspec.Struct, omit_defaults=True):
    model: Name | None = None
    language: Name | None = None
    languages: Annotated[list[Name], Meta(max_length=1000)] | None = None
    prompt: UserText | None = None
    keywords: list[Keyword] | None = None
    delay: Literal["minimal", "low", "medium", "high", "xhigh"] | None = None


class AudioInput(msgspec.Struct):
    format: Format | None = None
    transcription: InputTranscription | UnsetType | None = UNSET
    turn_detection: TurnDetection | UnsetType | None = UNSET


class CustomVoice(msgspec.Struct):
    id: str | None = None
    audio: bytes | None = None
    """An audio file whose voice is to be cloned."""
    transcript: UserText = ""

    def __post_init__(self) -> None:
        if (self.id is None) == (self.audio is None):
            raise ValueError("a voice has either an `id` or `audio`")


class AudioOutput(msgspec.Struct):
    format: Format | None = None
    voice: str | CustomVoice | None = None
    speed: Annotated[float, Meta(ge=0.25, le=1.5)] | None = None


class AudioSides(msgspec.Struct):
    input: AudioInput | None = None
    output: AudioOutput | None = None


class FunctionTool(msgspec.Struct):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ToolName(msgspec.Struct):
    name: str
    type: Literal["function"] = "function"


ToolChoice = Literal["auto", "none", "required"] | ToolName


class Options(msgspec.Struct, kw_only=True):
    """Options are the fields that a session has and a response may override."""

    instructions: UserText | UnsetType | None = UNSET
    output_modalities: Modalities | None = None
    max_output_tokens: MaxTokens | None = None
    audio: AudioSides | None = None
    tools: list[FunctionTool] | UnsetType | None = UNSET
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    # These are refused: they would change what the agent does, so they cannot be passed over.
    prompt: Any = None
    # So are these, which the retired beta protocol had here.
    modalities: Any = UNSET
    input_audio_format: Any = UNSET
    input_audio_noise_reduction: Any = UNSET
    input_audio_transcription: Any = UNSET
    max_response_output_tokens: Any = UNSET
    output_audio_format: Any = UNSET
    speed: Any = UNSET
    temperature: Any = UNSET
    turn_detection: Any = UNSET
    voice: Any = UNSET


class Session(Options, kw_only=True):
    type: Literal["realtime", "transcription"] | None = None
    greeting: str | UnsetType | None = UNSET
    include: list[str] | UnsetType | None = UNSET


class Content(msgspec.Struct):
    type: Literal["input_text", "output_text", "text", "input_audio", "output_audio", "input_image"]
    text: UserText | None = None
    transcript: UserText | None = None
    audio: bytes | None = None
    image_url: str | None = None
    detail: Detail | None = None


class MessageItem(msgspec.Struct, tag="message"):
    role: Literal["system", "user", "assistant"]
    content: list[Content]
    id: Id | None = None


class FunctionCall(msgspec.Struct, tag="function_call"):
    name: Annotated[str, Meta(max_length=128)]
    arguments: UserText
    call_id: Id | None = None
    id: Id | None = None


class FunctionCallOutput(msgspec.Struct, tag="function_call_output"):
    call_id: Id
    output: str
    id: Id | None = None


class ItemReference(msgspec.Struct, tag="item_reference"):
    id: str


Item = MessageItem | FunctionCall | FunctionCallOutput


class ResponseOptions(Options, kw_only=True):
    metadata: dict[str, str] | None = None
    conversation: Literal["auto", "none"] | None = None
    input: list[Item | ItemReference] | None = None
    say: str | None = None
    uninterruptible: bool = False


class SessionUpdate(Request, tag="session.update"):
    session: Session


class InputAppend(Request, tag="input_audio_buffer.append"):
    audio: bytes


class InputCommit(Request, tag="input_audio_buffer.commit"):
    """The audio so far becomes a turn."""


class InputClear(Request, tag="input_audio_buffer.clear"):
    """The audio that is not yet a turn is dropped."""


class ItemCreate(Request, tag="conversation.item.create"):
    item: Item
    previous_item_id: str | None = None


class ItemRetrieve(Request, tag="conversation.item.retrieve"):
    item_id: str


class ItemDelete(Request, tag="conversation.item.delete"):
    item_id: str


class ItemTruncate(Request, tag="conversation.item.truncate"):
    item_id: str
    audio_end_ms: Annotated[int, Meta(ge=0, le=1 << 53)]


class ResponseCreate(Request, tag="response.create"):
    response: ResponseOptions | None = None


class ResponseCancel(Request, tag="response.cancel"):
    response_id: str | None = None


class OutputClear(Request, tag="output_audio_buffer.clear"):
    """Whatever is being spoken is stopped."""


_AboutInput = InputAppend | InputCommit | InputClear
_AboutItems = ItemCreate | ItemRetrieve | ItemDelete | ItemTruncate
_AboutOutput = ResponseCreate | ResponseCancel | OutputClear
AnyRequest = SessionUpdate | _AboutInput | _AboutItems | _AboutOutput

"""Live's client events are declared under the protocol's own names. Unknown fields are ignored."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from duplex.config.schema import Name, UserText
from duplex.gateway.protocols.json_events import Format, Request
from duplex.stage.payloads import Sampling


class LiveVoice(msgspec.Struct):
    id: str | None = None
    audio: bytes | None = None
    """Our extension: a WAV, FLAC or Ogg file to clone the voice from."""
    transcript: UserText = ""


class LiveOutput(msgspec.Struct):
    voice: str | LiveVoice | None = None


class LiveAudio(msgspec.Struct):
    format: Format | None = None
    output: LiveOutput | None = None


class TextPart(msgspec.Struct):
    text: UserText


class InputItem(msgspec.Struct):
    role: Literal["developer", "user", "assistant"]
    content: list[TextPart]

    @property
    def text(self) -> str:
        return " ".join(part.text for part in self.content)


class Backend(msgspec.Struct):
    tools: list[Any] | None = None


class Delegation(msgspec.Struct):
    type: Literal["client", "responses", "decisions"] = "client"
    responses: Backend | None = None


class Changeable(msgspec.Struct, kw_only=True):
    delegation: Delegation | None = None
    triggers: list[Any] | None = None


class LiveSession(Changeable, kw_only=True):
    model: Name
    instructions: UserText | None = None
    audio: LiveAudio | None = None
    input: Annotated[list[InputItem], Meta(max_length=128)] | None = None
    store: bool | None = None
    sampling: Sampling | None = None
    """Our extension."""


class Start(Request, tag="session.start"):
    session: LiveSession


class Update(Request, tag="session.update"):
    session: dict[str, Any]


class AudioAppend(Request, tag="session.input_audio.append"):
    audio: bytes


class Mute(Request, tag="session.input_audio.mute"):
    """The model is given silence in place of the caller."""


class Unmute(Request, tag="session.input_audio.unmute"):
    """The model hears the caller again."""


class TextAppend(Request):
    content: UserText
    delegation_id: str | None = None


class Instructions(TextAppend, tag="session.instructions.append"):
    """This adds to the instructions."""


class Thinking(TextAppend, tag="session.thinking.append"):
    """This is context that the model keeps to itself."""


class Commentary(TextAppend, tag="session.commentary.append"):
    """This is a note that the model acts on at once."""


class Close(Request, tag="session.close"):
    """The client ends the session."""


_TextAppends = Instructions | Thinking | Commentary
AnyRequest = Start | Update | AudioAppend | Mute | Unmute | _TextAppends | Close

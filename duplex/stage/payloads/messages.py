"""A message is one turn of a prompt, made of text, audio and pictures."""

import hashlib
from collections.abc import Iterable
from typing import Literal, Self

import msgspec

from duplex.stage.payloads.tools import ToolCall


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class AudioPart(msgspec.Struct, tag=True, array_like=True, frozen=True):
    """An `AudioPart` is one spoken turn, for a stage that `hears`."""

    data: bytes
    """Mono 16-bit PCM at `LISTEN_RATE_HZ`."""
    digest: str
    """It names the data, so it can be the key to whatever a stage has made of them."""

    @classmethod
    def of(cls, pcm: bytes) -> Self:
        return cls(pcm, digest_of(pcm))


Detail = Literal["auto", "low", "high"]


class ImagePart(msgspec.Struct, tag=True, array_like=True, frozen=True):
    """An `ImagePart` is one picture, for a stage that `sees`. It is known to decode.

    `read_picture` makes one, and `decode_picture` gives its pixels.
    """

    data: bytes
    """The file, as the client sent it."""
    digest: str
    width: int
    height: int
    """The size is that of the decoded picture, which is upright."""
    media_type: str = "image/jpeg"
    detail: Detail = "auto"
    """How closely the client wants the model to look."""


Media = AudioPart | ImagePart
Part = str | AudioPart | ImagePart
MessageRole = Literal["system", "user", "assistant", "tool"]


class Message(msgspec.Struct, array_like=True, frozen=True):
    """A `Message` is one turn of a `Prompt`. Its `calls` are followed by a "tool" message each.

    Its `parts` are all that it says, in order. Only a user's message has audio or pictures.
    """

    role: MessageRole
    text: str
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    """Of a "tool" message: the call that it is the result of."""
    pcm: bytes = b""
    """Of a user's latest messages, for a stage that `hears`: their speech. `text` is then only
    what they typed."""
    content: tuple[Part, ...] = ()
    """The parts, if any is not text. `Message.of` sets this, and `text` and `pcm` to match."""

    @classmethod
    def of(
        cls,
        role: MessageRole,
        parts: Iterable[Part],
        calls: tuple[ToolCall, ...] = (),
        call_id: str = "",
    ) -> Self:
        """Make a message of parts. Texts that are neighbours are joined by a space."""
        content: list[Part] = []
        for part in filter(None, parts):
            if content and isinstance(part, str) and isinstance(last := content[-1], str):
                content[-1] = f"{last} {part}"
            else:
                content.append(part)
        texts = [part for part in content if isinstance(part, str)]
        pcm = b"".join(part.data for part in content if isinstance(part, AudioPart))
        has_media = len(texts) < len(content)
        return cls(role, " ".join(texts), calls, call_id, pcm, tuple(content) * has_media)

    @property
    def parts(self) -> tuple[Part, ...]:
        if self.content:
            return self.content
        audio = (AudioPart.of(self.pcm),) if self.pcm else ()
        return (*audio, self.text) if self.text else audio

"""These payloads carry a conversation to a language model, and its written answer back."""

from typing import Annotated

import msgspec

from duplex.stage.payloads.base import Payload
from duplex.stage.payloads.messages import Media, Message
from duplex.stage.payloads.speech import Say, Voice
from duplex.stage.payloads.tools import Tool

Temperature = Annotated[float, msgspec.Meta(ge=0, le=10)]
TopK = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]


class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`Sampling` holds a session's own choices. None leaves a choice to the stage's config."""

    text_temperature: Temperature | None = None
    text_top_k: TopK | None = None
    audio_temperature: Temperature | None = None
    audio_top_k: TopK | None = None
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] | None = None


class Prompt(Payload, frozen=True):
    """A `Prompt` is the whole conversation. Its answer is `Say` if it has a voice, else `Text`.

    The answer may also have a `ToolCall` for any of `tools`, and if `must_call` it is only that.
    With `max_tokens` 0 nothing is generated: the model may prefill its cache for the next prompt.
    """

    messages: list[Message]
    voice: Voice | None = None
    max_tokens: int | None = None
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    sampling: Sampling = Sampling()
    session: str = ""
    """The id of its session, with which an engine can keep each caller's prefix cache apart."""
    aside: bool = False
    """The conversation does not go on from it, so it should not displace that in a cache."""

    @property
    def media(self) -> list[Media]:
        """The audio and the pictures of all its messages, in order."""
        return [part for each in self.messages for part in each.parts if not isinstance(part, str)]

    def answer(self, text: str) -> "Say | Text":
        return Text(text) if self.voice is None else Say(text, self.voice)


class Text(Payload, frozen=True):
    """`Text` is the next piece of a written reply."""

    text: str


class Usage(Payload, frozen=True):
    """`Usage` counts the tokens that a reply has taken so far. Each replaces the last."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """Those of the input that did not have to be read again."""
    audio_tokens: int = 0
    image_tokens: int = 0
    """These two are part of the input too. A stage that cannot tell them apart leaves them 0."""

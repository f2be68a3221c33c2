"""These payloads carry text to a synthesiser, and its speech back."""

import re
from collections.abc import Mapping
from typing import Self

import msgspec

from duplex.stage.language_tags import code_of, is_same_tag
from duplex.stage.payloads.base import Payload

CLIP_RATE_HZ = 24000
"""The rate of a voice's clip."""


class Voice(msgspec.Struct, array_like=True, frozen=True):
    """A `Voice` says how to speak. A name that the synthesiser does not know means its default."""

    name: str | None = None
    speed: float = 1.0
    clip: bytes = b""
    """Speech to imitate, in place of the named voice. Only a stage that `clones` is given one."""
    language: str | None = None
    """The BCP 47 tag of the language that the text is likely to be in, if that is known."""
    transcript: str = ""
    """All that is said in the `clip`, if the client gave that."""

    def choose(self, voices: Mapping[str, str]) -> str:
        """Return the name of the voice to speak in.

        `voices` has each one's language, or "" if it speaks any, and the first is the default.
        A voice of the right language goes before the named one, and so does one that speaks any.
        """
        if not (wanted := self.language):
            return self.name if self.name and self.name in voices else next(iter(voices))

        def fit(name: str) -> tuple[bool, ...]:
            tag = voices[name]
            is_right = code_of(tag) == code_of(wanted)
            return is_right, not tag, name == self.name, is_same_tag(tag, wanted)

        return max(voices, key=fit)


class Say(Payload, frozen=True):
    """`Say` is the next piece of text to speak, cut anywhere."""

    text: str
    voice: Voice


class Word(msgspec.Struct, array_like=True, frozen=True):
    """A `Word` includes the space before it. Its samples count from the start of its chunk."""

    text: str
    start: int
    end: int

    @classmethod
    def spread(cls, text: str, samples: int) -> list[Self]:
        """For a model that gives no timing: each character has an equal share of the samples."""
        return [
            cls(word[0], samples * word.start() // len(text), samples * word.end() // len(text))
            for word in re.finditer(r"\s*\S+|\s+", text)
        ]


class Speech(Payload, frozen=True):
    """`Speech` is the next piece of a spoken reply, with the words that start in it."""

    pcm: bytes
    rate_hz: int
    words: list[Word]
    synthesis_ms: int = 0

    @property
    def length_s(self) -> float:
        return len(self.pcm) / 2 / self.rate_hz

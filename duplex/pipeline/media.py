"""A session's audio, pictures and voice clip cross a ring once.

Both ends of the ring remember the last clip, and by digest the media of the latest prompt, so a
stage holds no more than the session's history does. It is only a cache: a stage that lacks
something, as after a restart, says so, and the prompt is sent again whole.
"""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from duplex.stage.payloads import Media, Message, Part, Prompt, Say
from duplex.stage.payloads.messages import digest_of

Voiced = TypeVar("Voiced", Prompt, Say)

_NO_BYTES = {digest_of(b""): b""}  # or an empty part would be asked for again without end
_LAST_CLIP = b"="  # no clip has an odd length


def has_media(prompt: Prompt) -> bool:
    return bool(_clip_of(prompt)) or any(each.content for each in prompt.messages)


class ClipCache:
    """A `ClipCache` is one end's memory of the last voice clip, which can be over a megabyte."""

    def __init__(self) -> None:
        self._clip = _LAST_CLIP

    def strip(self, payload: Voiced) -> Voiced:
        """Return the payload with a mark in place of a clip that the other end has."""
        return self._swap(payload, self._clip, _LAST_CLIP)

    def fill(self, payload: Voiced) -> Voiced:
        """Return the payload with the clip in place of its mark, if there has been a clip."""
        return self._swap(payload, _LAST_CLIP, self._clip)

    def _swap(self, payload: Voiced, old: bytes, new: bytes) -> Voiced:
        if payload.voice and payload.voice.clip == old:
            return replace(payload, voice=replace(payload.voice, clip=new))
        self._clip = _clip_of(payload) or self._clip
        return payload


class MediaCache:
    """A `MediaCache` is one end's memory of what one session has sent to one stage."""

    def __init__(self) -> None:
        self._data: dict[str, bytes] = _NO_BYTES
        self._clips = ClipCache()

    def strip(self, prompt: Prompt) -> Prompt:
        """Return the prompt without the bytes that the other end has."""
        prompt = self._clips.strip(prompt)
        known = self._data
        self._remember(prompt)
        return _with_data(prompt, lambda part: b"" if part.digest in known else part.data, False)

    def fill(self, prompt: Prompt) -> Prompt | None:
        """Return the prompt with all its bytes, or None if some are not here."""
        if _clip_of(prompt := self._clips.fill(prompt)) == _LAST_CLIP:
            return None
        if any(not part.data and part.digest not in self._data for part in prompt.media):
            return None
        prompt = _with_data(prompt, lambda part: part.data or self._data[part.digest], True)
        self._remember(prompt)
        return prompt

    def _remember(self, prompt: Prompt) -> None:
        # The conversation goes on from neither an aside nor a prompt of only the instructions.
        if not prompt.aside and (media := prompt.media):
            self._data = _NO_BYTES | {part.digest: part.data for part in media}


def _clip_of(payload: Prompt | Say) -> bytes:
    return payload.voice.clip if payload.voice else b""


def _with_data(prompt: Prompt, data_of: Callable[[Media], bytes], has_pcm: bool) -> Prompt:
    def changed(message: Message) -> Message:
        parts: list[Part] = [
            part if isinstance(part, str) else replace(part, data=data_of(part))
            for part in message.content
        ]
        if has_pcm:
            return Message.of(message.role, parts, message.calls, message.call_id)
        return replace(message, pcm=b"", content=tuple(parts))

    messages = [changed(each) if each.content else each for each in prompt.messages]
    return replace(prompt, messages=messages)

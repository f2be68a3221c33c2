"""A session's audio, pictures and voice clip cross a ring once. Later prompts name them by digest.

Both ends of the ring remember the media of the session's latest prompt, so a stage holds no more
than the session's history does. It is only a cache: a stage that lacks something, as after a
restart, says so, and the prompt is sent again whole.
"""

from collections.abc import Callable

from msgspec.structs import replace

from duplex.stage.payloads import Media, Message, Part, Prompt
from duplex.stage.payloads.messages import digest_of

_NO_BYTES = {digest_of(b""): b""}  # or an empty part would be asked for again without end
_CLIP_MARK = b"="  # with a digest after it, it has an odd length, which no clip has


def has_media(prompt: Prompt) -> bool:
    return bool(_clip_of(prompt)) or any(each.content for each in prompt.messages)


class MediaCache:
    """A `MediaCache` is one end's memory of what one session has sent to one stage."""

    def __init__(self) -> None:
        self._data: dict[str, bytes] = _NO_BYTES
        self._clip = self._clip_name = b""

    def strip(self, prompt: Prompt) -> Prompt:
        """Return the prompt without the bytes that the other end has."""
        if (clip := _clip_of(prompt)) and clip == self._clip:
            prompt = _with_clip(prompt, self._clip_name)
        elif clip:
            self._remember_clip(clip)
        known = self._data
        self._remember(prompt)
        return _with_data(prompt, lambda part: b"" if part.digest in known else part.data, False)

    def fill(self, prompt: Prompt) -> Prompt | None:
        """Return the prompt with all its bytes, or None if some are not here."""
        if len(clip := _clip_of(prompt)) % 2:
            if clip != self._clip_name:
                return None
            prompt = _with_clip(prompt, self._clip)
        elif clip:
            self._remember_clip(clip)
        if any(not part.data and part.digest not in self._data for part in prompt.media):
            return None
        prompt = _with_data(prompt, lambda part: part.data or self._data[part.digest], True)
        self._remember(prompt)
        return prompt

    def _remember(self, prompt: Prompt) -> None:
        # The conversation goes on from neither an aside nor a prompt of only the instructions.
        if not prompt.aside and (media := prompt.media):
            self._data = _NO_BYTES | {part.digest: part.data for part in media}

    def _remember_clip(self, clip: bytes) -> None:
        self._clip, self._clip_name = clip, _CLIP_MARK + digest_of(clip).encode()


def _clip_of(prompt: Prompt) -> bytes:
    return prompt.voice.clip if prompt.voice else b""


def _with_clip(prompt: Prompt, clip: bytes) -> Prompt:
    assert prompt.voice
    return replace(prompt, voice=replace(prompt.voice, clip=clip))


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

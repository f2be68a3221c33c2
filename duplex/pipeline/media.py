"""A session's audio and pictures cross a ring once. Later prompts name them by their digests.

Both ends of the ring remember the media of the session's latest prompt, so a stage holds no more
than the session's history does. It is only a cache: a stage that lacks something, as after a
restart, says so, and the prompt is sent again whole.
"""

from collections.abc import Callable

from msgspec.structs import replace

from duplex.stage.payloads import Media, Message, Part, Prompt, digest_of

_NO_BYTES = {digest_of(b""): b""}  # or an empty part would be asked for again without end


class MediaCache:
    """A `MediaCache` is one end's memory of what one session has sent to one stage."""

    def __init__(self) -> None:
        self._data: dict[str, bytes] = _NO_BYTES

    def strip(self, prompt: Prompt) -> Prompt:
        """Return the prompt without the bytes that the other end has."""
        known = self._data
        self._remember(prompt)
        return _with_data(prompt, lambda part: b"" if part.digest in known else part.data, False)

    def fill(self, prompt: Prompt) -> Prompt | None:
        """Return the prompt with all its bytes, or None if some are not here."""
        if any(not part.data and part.digest not in self._data for part in prompt.media):
            return None
        prompt = _with_data(prompt, lambda part: part.data or self._data[part.digest], True)
        self._remember(prompt)
        return prompt

    def _remember(self, prompt: Prompt) -> None:
        # The conversation goes on from neither an aside nor a prompt of only the instructions.
        if not prompt.aside and (media := prompt.media):
            self._data = _NO_BYTES | {part.digest: part.data for part in media}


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

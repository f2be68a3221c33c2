"""`chat_events` decodes the server-sent events of a chat completion."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import httpx
import msgspec

from duplex.stage.payloads import Usage
from duplex_stages.endpoint.errors import EndpointError, TransientError
from duplex_stages.endpoint.http import Endpoint
from duplex_stages.llm.openai.calls import CallDelta

_DRAIN_S = 0.05
_USAGE_WAIT_S = 1.0
_MAX_EVENT_BYTES = 4 * 2**20


class _ContentPart(msgspec.Struct):
    """A `_ContentPart` is one item of content that comes as a list."""

    type: str = "text"
    text: Any = None
    thought: Any = None


class Delta(msgspec.Struct):
    """A `Delta` is the next piece of a reply."""

    content: str | list[_ContentPart | str] | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: str | None = None
    tool_calls: list[CallDelta] | None = None

    @property
    def text(self) -> str:
        """The content, without the parts that are marked as reasoning."""
        if not isinstance(self.content, list):
            return self.content or ""
        parts = (_ContentPart(text=p) if isinstance(p, str) else p for p in self.content)
        said = (each for each in parts if each.type in ("text", "output_text") and not each.thought)
        return "".join(each.text for each in said if isinstance(each.text, str))


class _Choice(msgspec.Struct):
    """A `_Choice` is one of a chunk's alternative replies, of which we read the first."""

    delta: Delta | None = None
    message: Delta | None = None  # from a server that does not stream
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    """`_PromptDetails` says how much of the prompt was cached, and how much was not text."""

    cached_tokens: int | None = None
    audio_tokens: int | None = None
    image_tokens: int | None = None


class _Usage(msgspec.Struct):
    """`_Usage` holds the token counts as the server reports them."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None

    def counted(self) -> Usage:
        details = msgspec.structs.astuple(self.prompt_tokens_details or _PromptDetails())
        return Usage(
            *(each or 0 for each in (self.prompt_tokens, self.completion_tokens, *details))
        )


class ChatChunk(msgspec.Struct):
    """A `ChatChunk` is the data of one event of a completion."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    system_fingerprint: Any = None
    object: Any = None
    error: Any = None

    @property
    def delta(self) -> Delta:
        choice = self.choices[0] if self.choices else _Choice()
        return choice.delta or choice.message or Delta()

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason if self.choices else None


async def chat_events(response: httpx.Response, endpoint: Endpoint) -> AsyncGenerator[ChatChunk]:
    """Yield the events of a whole completion. Raises `EndpointError` if it is not one."""
    who, stream, is_finished = endpoint.name, _server_sent_data(response, endpoint.name), False
    while data := await (_soon(stream, _USAGE_WAIT_S) if is_finished else anext(stream, None)):
        if data == b"[DONE]":
            await _soon(stream, _DRAIN_S)  # reading on to the end keeps the connection
            return
        try:
            event = msgspec.json.decode(data, type=ChatChunk)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            said = endpoint.quote(data.decode(errors="replace"))
            raise EndpointError(f"{who} sent what is not a chat chunk", said) from None
        if event.error or event.object == "error" or event.finish_reason == "error":
            raise endpoint.error_in_stream(data.decode(errors="replace"))
        is_finished = is_finished or bool(event.finish_reason)
        yield event
    if not is_finished:
        raise TransientError(f"{who} ended its stream before the reply was complete")


async def _soon(stream: AsyncIterator[bytes], timeout_s: float) -> bytes | None:
    """What follows a finished reply is not worth a long wait, or a failure."""
    with contextlib.suppress(TimeoutError, httpx.TransportError):
        async with asyncio.timeout(timeout_s):
            return await anext(stream, None)
    return None


async def _server_sent_data(response: httpx.Response, who: str) -> AsyncIterator[bytes]:
    """Yield each line of data, or the whole body if the server does not stream.

    A strict parser would not do. Servers mislabel their bodies and leave out blank lines, and
    llama.cpp sends its errors in a field of their own.
    """
    held, is_stream = bytearray(), False
    async for piece in response.aiter_bytes():
        held += piece
        if len(held) > _MAX_EVENT_BYTES:
            raise EndpointError(f"{who} sent what is not a chat chunk", "it has no end")
        is_stream = is_stream or not held[:64].lstrip().startswith((b"{", b"<"))
        if is_stream and b"\n" in piece:
            *lines, held = held.split(b"\n")  # `aiter_lines` would also split inside JSON strings
            for line in lines:
                if line.startswith(b"data:") and (data := line[5:].strip()):
                    yield bytes(data)
                elif line.startswith(b"error:"):
                    yield b'{"error": %b}' % bytes(line[6:])
    if not is_stream and held:
        yield bytes(held)
    elif (last := held.removeprefix(b"data:").strip()) == b"[DONE]":
        yield bytes(last)

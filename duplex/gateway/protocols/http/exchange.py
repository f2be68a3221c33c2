"""An exchange carries one request's body in and its answer out, each within its limits."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Send

from duplex.config.schema import Config, Settings
from duplex.gateway.protocols.rest import error_response, stream_body
from duplex.session.events import RefusedError

EVENT_STREAM = "text/event-stream"
_MAX_UNREAD_S = 60
_LAST_WORDS_S = 1


def settings_for(config: Config, model: str) -> Settings:
    """As in a call, an agent's name gives its settings, and any other name those of `[session]`."""
    return config.agents[model].settings if model in config.agents else config.session


def event(kind: str, **fields: object) -> bytes:
    """Return a server-sent event."""
    return b"data: %b\n\n" % msgspec.json.encode({"type": kind, **fields})


class Exchange:
    """An `Exchange` sends no status before its first bytes, so an early failure has its own."""

    def __init__(self, request: Request, send: Send) -> None:
        self.request = request
        self.audio_s = 0.0
        """How much audio has been made or transcribed."""
        self._send = send
        self._media_type: str | None = None
        self._is_read = asyncio.Event()

    async def body(self, max_bytes: int, timeout_s: float) -> AsyncGenerator[bytes]:
        """Raises `RefusedError`, or `ClientDisconnect`."""
        async for piece in stream_body(self.request, max_bytes, timeout_s):
            yield piece
        self._is_read.set()

    async def until_client_leaves(self) -> None:
        await self._is_read.wait()
        while (await self.request.receive())["type"] != "http.disconnect":
            pass

    async def write(self, media_type: str, data: bytes) -> None:
        """Send a part of the answer, once the client has room. Raises `ClientDisconnect`."""
        if not data:
            return
        if self._media_type is None:
            self._media_type = media_type
            headers = [(b"content-type", media_type.encode()), (b"cache-control", b"no-store")]
            headers.append((b"x-accel-buffering", b"no"))  # or nginx would hold the stream back
            await self._pass({"type": "http.response.start", "status": 200, "headers": headers})
        await self._pass({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, whole: Response | None) -> None:
        """Send the whole answer, or else mark what has been written as complete."""
        if whole is None:
            await self._pass({"type": "http.response.body"})
        else:
            await whole(self.request.scope, self.request.receive, self._pass)

    async def fail(self, refusal: RefusedError) -> None:
        """An answer that has begun is left without its end, so the HTTP server cuts it."""
        response = error_response(refusal)
        with suppress(ClientDisconnect, TimeoutError):
            async with asyncio.timeout(_LAST_WORDS_S):
                if self._media_type is None:
                    await self.end(response)
                elif self._media_type == EVENT_STREAM:
                    error = msgspec.json.decode(response.body)
                    await self.write(EVENT_STREAM, event("error", **error))

    async def _pass(self, message: Message) -> None:
        try:
            async with asyncio.timeout(_MAX_UNREAD_S):
                await self._send(message)
        except OSError:  # which a timeout is, too
            raise ClientDisconnect from None

"""The REST routes share their CORS headers, their limits on bodies and their JSON errors."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import TypeVar

import msgspec
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from duplex.gateway.auth.access import Access
from duplex.gateway.protocols.shape import check_json
from duplex.session.events import RefusedError

T = TypeVar("T")

Handler = Callable[[Request], Awaitable[ASGIApp]]
"""It checks the client's key and returns the response, or raises `RefusedError`."""

MAX_BODY_BYTES = 1 << 20  # room for the longest instructions, escaped, and many tools
BODY_TIMEOUT_S = 10
_MAX_SILENT_UPLOAD_S = 30
_MAX_CAUSE_CHARS = 500
_STATUS = {
    "invalid_api_key": 401,
    "network_not_allowed": 403,
    "origin_not_allowed": 403,
    "call_not_found": 404,
    "unknown_url": 404,
    "unknown_model": 404,
    "stage_not_found": 404,
    "request_timeout": 408,
    "superseded": 409,
    "request_too_large": 413,
    "audio_too_long": 413,
    "unsupported_media_type": 415,
    "secret_in_use": 429,
    "rate_limit_exceeded": 429,
    "webrtc_not_installed": 501,
    "sleep_not_supported": 501,
    "server_full": 503,
    "server_starting": 503,
    "server_error": 503,
    "server_draining": 503,
    "server_asleep": 503,
    "wake_failed": 503,
}


def rest_route(
    method: str, path: str, access: Access, handler: Handler, middleware: Sequence[Middleware] = ()
) -> Route:
    """Return a route that logs its refusals, and that a page may use if it may open a call."""
    endpoint = _Endpoint(method, access, handler)
    return Route(path, endpoint, methods=[method, "OPTIONS"], middleware=middleware)


class _Endpoint:
    """An `_Endpoint` answers preflights and refusals for its handler, and adds CORS headers."""

    def __init__(self, method: str, access: Access, handler: Handler) -> None:
        self._method = method
        self._access = access
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, cors = Request(scope, receive), {"vary": "Origin"}

        async def send_with_cors(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(cors)
            await send(message)

        try:
            self._access.check_source(request)
            if origin := request.headers.get("origin"):
                cors["access-control-allow-origin"] = origin
                cors["access-control-expose-headers"] = "Location"
            is_preflight = request.method == "OPTIONS"
            response = self._preflight(request) if is_preflight else await self._handler(request)
        except RefusedError as refusal:
            self._access.refusals.note(request, refusal)
            response = error_response(refusal)
        await response(scope, receive, send_with_cors)

    def _preflight(self, request: Request) -> Response:
        asked = request.headers.get("access-control-request-headers", "")
        headers = {
            "access-control-allow-methods": self._method,
            "access-control-allow-headers": asked,
            "access-control-max-age": "600",
        }
        return Response(None, 204, headers)


def error_response(refusal: RefusedError) -> Response:
    """A refusal in the shape that OpenAI's clients read."""
    status = _STATUS.get(refusal.code, 400)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    error = {"type": kind, "code": refusal.code, "message": str(refusal)}
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse({"error": error | {"param": None}}, status, headers)


async def stream_body(request: Request, max_bytes: int, timeout_s: float) -> AsyncGenerator[bytes]:
    """Yield the body as it comes. Raises `RefusedError`, or `ClientDisconnect`."""
    too_large = RefusedError("request_too_large", f"a body may have {max_bytes} bytes")
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and float(stated) > max_bytes:
        raise too_large
    loop, pieces, size = asyncio.get_running_loop(), request.stream(), 0
    deadline = loop.time() + timeout_s
    while True:
        try:
            async with asyncio.timeout_at(min(deadline, loop.time() + _MAX_SILENT_UPLOAD_S)):
                piece = await anext(pieces, None)
        except TimeoutError:
            cause = f"the body stopped coming, or took over {timeout_s:g} s"
            raise RefusedError("request_timeout", cause) from None
        if piece is None:
            return
        if (size := size + len(piece)) > max_bytes:
            raise too_large
        yield piece


async def read_body(request: Request) -> bytes:
    """Return the whole of a small body. Raises `RefusedError`."""
    pieces = stream_body(request, MAX_BODY_BYTES, BODY_TIMEOUT_S)
    try:
        return b"".join([piece async for piece in pieces])
    except ClientDisconnect:
        raise RefusedError("invalid_value", "the body was cut short") from None


def decode_body(body: bytes, kind: type[T]) -> T:
    """Read a body of JSON. Raises `RefusedError`."""
    try:
        check_json(body)
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        # A message may quote a long value, between what is wrong and the name of the field.
        cause, half = str(error), _MAX_CAUSE_CHARS // 2
        cause = cause if len(cause) <= _MAX_CAUSE_CHARS else f"{cause[:half]}...{cause[-half:]}"
        raise RefusedError("invalid_value", cause) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RefusedError("invalid_json", f"the body must be one JSON object: {error}") from None

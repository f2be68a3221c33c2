"""These routes make a WebRTC call, end it, and join it with a sideband socket."""

import asyncio
import importlib
import ipaddress
import re
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING

import msgspec
import structlog
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Match, WebSocketRoute
from starlette.types import Scope
from starlette.websockets import WebSocket

from duplex.config.schema import Config
from duplex.gateway.auth.access import Access
from duplex.gateway.lifecycle import Lifecycle
from duplex.gateway.peers import AtHolder, Peers
from duplex.gateway.protocols.json_events import UNREADABLE, read_event
from duplex.gateway.protocols.realtime.call_codec import CALL_ID, CallCodec
from duplex.gateway.protocols.realtime.minting import Preset
from duplex.gateway.protocols.rest import error_response, read_body, rest_route
from duplex.gateway.transport.websocket import WebSocketTransport
from duplex.session.events import RefusedError
from duplex.stage.extras import install_advice

if TYPE_CHECKING:
    from duplex.gateway.transport.webrtc.peer import Peer

_PATH = "/v1/realtime/calls"
_PEER_MODULE = "duplex.gateway.transport.webrtc.peer"
_SESSION = msgspec.json.Decoder(Preset)
_CLOSE_TIMEOUT_S = 3


class _SidebandRoute(WebSocketRoute):
    """A `_SidebandRoute` takes only the sockets that name a call."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if scope["type"] == "websocket" and "call_id" in HTTPConnection(scope).query_params:
            return super().matches(scope)
        return Match.NONE, {}


class CallRoutes:
    """`CallRoutes` holds this gateway's WebRTC calls by their ids."""

    def __init__(
        self,
        config: Config,
        access: Access,
        peers: Peers,
        lifecycle: Callable[[], Lifecycle | None],
    ) -> None:
        """`lifecycle` gives None while the stages are not running."""
        self._config = config
        self._access = access
        self._peers = peers
        self._lifecycle = lifecycle
        self._calls: dict[str, CallCodec] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._peer_class: type[Peer] | None = None

    def routes(self) -> list[BaseRoute]:
        """They must come before the route of `/v1/realtime` itself."""
        at_holder = [Middleware(AtHolder, self._peers, _named_call)]
        return [
            rest_route("POST", _PATH, self._access, self._create),
            rest_route("POST", _PATH + "/{call_id}/hangup", self._access, self._hang_up, at_holder),
            _SidebandRoute("/v1/realtime", self._join, middleware=at_holder),
        ]

    async def _join(self, socket: WebSocket) -> None:
        """Serve `/v1/realtime?call_id=`, which needs the API key itself."""
        try:
            self._access.check_key(socket)
            call = self._find(socket.query_params["call_id"])
        except RefusedError as refusal:
            self._access.refusals.note(socket, refusal)
            await socket.send_denial_response(error_response(refusal))
        else:
            await call.join(await WebSocketTransport.accept(socket))

    async def close(self) -> None:
        """Wait while the calls that have been ended tell their callers so."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSE_TIMEOUT_S)

    async def _create(self, request: Request) -> Response:
        self._access.admit(request)  # before any work is done for it
        make_peer = await self._load()
        offer, asked = await _read_offer(request)
        if not (lifecycle := self._lifecycle()):
            raise RefusedError("server_starting", "the stages are not running yet; try again later")
        peer = make_peer(self._config.webrtc, self._local_address(request), offer)
        call = CallCodec(lifecycle, request, peer, asked)
        task = asyncio.create_task(self._serve(lifecycle, call, request))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if refusal := await call.opened:
            return error_response(refusal)  # the lifecycle has logged it
        location = f"{request.scope.get('root_path', '')}{_PATH}/{call.id}"
        return Response(peer.answer, 201, {"Location": location}, "application/sdp")

    async def _serve(self, lifecycle: Lifecycle, call: CallCodec, request: Request) -> None:
        self._calls[call.id], peer = call, call.transport
        try:
            await lifecycle.serve(lambda *_: call, request, peer)
        except Exception:
            structlog.get_logger().exception("webrtc call crashed")
            call.on_detach()
            await peer.close()
        finally:
            del self._calls[call.id]

    async def _hang_up(self, request: Request) -> Response:
        _, secret_id = self._access.admit(request)
        self._find(request.path_params["call_id"], secret_id).hang_up()
        return Response()

    def _find(self, call_id: str, secret_id: str | None = None) -> CallCodec:
        """A client secret finds only the calls that it made. Raises `RefusedError`."""
        call = self._calls.get(call_id)
        if call and not call.transport.has_ended:
            maker = call.guest.secret_id if call.guest else None
            if secret_id in (None, maker):
                return call
        raise RefusedError("call_not_found", "no call in progress has this id")

    async def _load(self) -> "type[Peer]":
        """The libraries take a while to load, so a thread does it. Raises `RefusedError`."""
        if self._peer_class is None:
            try:
                module = await asyncio.to_thread(importlib.import_module, _PEER_MODULE)
            except ImportError as error:
                cause = f"WebRTC needs an extra: {install_advice('webrtc')} ({error})"
                raise RefusedError("webrtc_not_installed", cause) from None
            self._peer_class = module.Peer
        return self._peer_class

    def _local_address(self, request: Request) -> str:
        """Return the address on which the request came in, or else loopback."""
        try:
            address = ipaddress.ip_address((request.scope.get("server") or ("",))[0])
        except ValueError:  # a Unix socket, for one
            return "127.0.0.1"
        return str(getattr(address, "ipv4_mapped", None) or address)


def _named_call(client: HTTPConnection) -> str | None:
    call_id = client.path_params.get("call_id") or client.query_params.get("call_id", "")
    return call_id if re.fullmatch(CALL_ID, call_id) else None


async def _read_offer(request: Request) -> tuple[str, Preset | None]:
    """Return the SDP, and the session if the body has one. Raises `RefusedError`."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind not in ("application/sdp", "multipart/form-data"):
        cause = "send the offer as application/sdp, or as the part `sdp` of multipart/form-data"
        raise RefusedError("unsupported_media_type", cause)
    body = await read_body(request)
    parts = {"sdp": body} if kind == "application/sdp" else await _read_form(request, body)
    if "sdp" not in parts:
        raise RefusedError("invalid_offer", "the form has no part `sdp`")
    try:
        asked = read_event(parts["session"], _SESSION) if "session" in parts else None
    except UNREADABLE as error:
        raise RefusedError("invalid_value", f"session: {error}"[:500]) from None
    return parts["sdp"].decode(errors="replace"), asked


async def _read_form(request: Request, body: bytes) -> dict[str, bytes]:
    async def stream() -> AsyncGenerator[bytes, None]:
        yield body

    try:
        form = await MultiPartParser(request.headers, stream(), max_files=4, max_fields=4).parse()
    except (MultiPartException, ValueError) as error:
        raise RefusedError("invalid_value", f"the form cannot be read: {error}"[:500]) from None
    try:
        return {
            name: part.encode(errors="replace") if isinstance(part, str) else await part.read()
            for name, part in form.items()
        }
    finally:
        await form.close()

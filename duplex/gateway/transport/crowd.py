"""Connections that hold no session are bounded here, since `Sessions` does not count them."""

import asyncio
import math
from operator import attrgetter
from typing import cast

import h11
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from duplex.gateway.auth.refusal_log import RefusalLog
from duplex.gateway.peers import RELAYED, Peers
from duplex.session.events import RefusedError

# Together they stay under the 1024 descriptors that a process often has.
_MAX_WAITING = 256
_MAX_HTTP = 512
_MAX_SHARES = 8  # with a smaller share, a burst of honest callers could push each other out
_REQUEST_TIMEOUT_S = 30
_LIFT = "duplex.lift_time_limit"


def lift_time_limit(scope: Scope) -> None:
    """Exempt a request from `BoundedHttp`, once it has been admitted under limits of its own."""
    if lift := scope.get(_LIFT):
        lift()


class CrowdLimit:
    """`CrowdLimit` is middleware that bounds WebSockets and POSTs. A GET always gets through."""

    def __init__(self, app: ASGIApp, max_sessions: int, refusals: RefusalLog, peers: Peers) -> None:
        self._app = app
        self._refusals = refusals
        self._peers = peers
        self._room = max_sessions + _MAX_WAITING

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if RELAYED in scope or (scope["type"] != "websocket" and scope.get("method") != "POST"):
            await self._app(scope, receive, send)
        elif not self._peers.take("connections", self._room):
            refusal = RefusedError("server_full", "too many connections; try again later")
            self._refusals.note(HTTPConnection(scope), refusal)
            error = {"code": refusal.code, "message": str(refusal)}
            await JSONResponse({"error": error}, 503)(scope, receive, send)
        else:
            try:
                await self._app(scope, receive, send)
            finally:
                self._peers.give_back("connections")


class BoundedHttp(H11Protocol):
    """`BoundedHttp` limits the time and the number of requests, which uvicorn does not."""

    gateways = 1
    """So many share the limit."""
    _deadline: asyncio.TimerHandle
    _waiting_since: float

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        if len(self.connections) >= self._limit:
            self._make_room()
        super().connection_made(transport)
        self._start_waiting()

    def handle_events(self) -> None:
        super().handle_events()
        if self.scope:  # the task of a new request has not yet begun
            cast("Scope", self.scope)[_LIFT] = self._stop_waiting

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._start_waiting()
        super().on_response_complete()

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        self._deadline.cancel()
        super().handle_websocket_upgrade(event)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    @property
    def _limit(self) -> int:
        return _MAX_HTTP // min(self.gateways, _MAX_SHARES)

    def _start_waiting(self) -> None:
        self._waiting_since = self.loop.time()
        self._deadline = self.loop.call_later(_REQUEST_TIMEOUT_S, self.transport.abort)

    def _stop_waiting(self) -> None:
        self._waiting_since = math.inf
        self._deadline.cancel()

    def _make_room(self) -> None:
        """The oldest goes, not the newest, or a few idle sockets would shut everyone out."""
        others = [each for each in self.connections if isinstance(each, BoundedHttp)]
        if len(others) >= self._limit:
            oldest = min(others, key=attrgetter("_waiting_since"))
            self.connections.discard(oldest)
            oldest.transport.abort()

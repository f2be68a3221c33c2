"""A gateway shares its counts with its peers, and hands them the requests that are theirs.

A connection cannot move to another process once TLS has begun. So the gateway that accepted it
keeps it, and relays its ASGI messages to the app of the gateway that holds the call.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.frames import CloseCode

from duplex.ipc.streams import Door, Stream
from duplex.server.holds import Holds

RELAYED = "duplex.relayed"
"""The scope of a request that a peer has handed over has this key."""

_ANSWER_S = 1.0  # a native call is restored from its snapshot if its gateway is slower than this
# Only its holder can serve any other request. By this time a hung one has been replaced.
_PATIENCE_S = 10.0
_POLL_S = 0.01
_SCOPE_KEYS = {"type", "asgi", "http_version", "method", "scheme", "server", "client", "headers"}
_SCOPE_KEYS |= {"root_path", "path", "raw_path", "query_string", "subprotocols"}


class Peers:
    """`Peers` is one gateway's view of the others, if there are any.

    What a gateway holds is given back for it when it dies.
    """

    def __init__(
        self, holds: Holds | None = None, gateway: int = 0, doors: Mapping[int, Door] | None = None
    ) -> None:
        self.holds = holds or Holds()
        self._gateway = gateway
        self._doors = doors or {}
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    def take(self, name: str, limit: int) -> bool:
        """Hold a name once more, unless the gateways together already hold it `limit` times."""
        return self.holds.take(self._gateway, name, limit)

    def hold(self, name: str) -> None:
        """Hold a name with no limit, such as a call's id, so that its requests come here."""
        self.holds.hold(self._gateway, name)

    def give_back(self, name: str) -> None:
        self.holds.give_back(self._gateway, name)

    @contextlib.asynccontextmanager
    async def lock(self, name: str) -> AsyncIterator[None]:
        """Wait until no other task in the whole server has this lock. Gateways take turns at it."""
        async with self._locks[name]:
            self.hold(name)
            try:
                while self.holds.first_holder(name) != self._gateway:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)
                yield
            finally:
                self.give_back(name)

    async def hand_over(self, name: str, scope: Scope, receive: Receive, send: Send) -> bool:
        """Have the peer that holds `name` serve a request. Return False if it is left to us."""

        async def carry(stream: Stream) -> None:
            if await _relay(stream, receive, send):
                return
            if scope["type"] == "http":
                await PlainTextResponse("the call's gateway has died", 502)(scope, receive, send)
            else:
                await _cut(send)

        if await self._at_holder(name, scope, carry, _PATIENCE_S):
            return True
        if is_stuck := self._other_holder(name, scope) is not None:
            await PlainTextResponse("the call's gateway does not answer", 504)(scope, receive, send)
        return is_stuck

    async def hand_over_socket(self, name: str, socket: WebSocket, first: str | bytes) -> bool:
        """Do the same for a WebSocket that has been accepted, and has given one message."""

        async def send(message: Message) -> None:
            if message["type"] != "websocket.accept":
                await socket.send(message)

        async def carry(stream: Stream) -> None:
            kind = "text" if isinstance(first, str) else "bytes"
            with contextlib.suppress(OSError):
                await stream.send({"type": "websocket.connect"})
                await stream.send({"type": "websocket.receive", kind: first})
            if not await _relay(stream, socket.receive, send):
                await _cut(send)

        return await self._at_holder(name, socket.scope, carry, _ANSWER_S)

    def _other_holder(self, name: str, scope: Scope) -> int | None:
        holder = self.holds.holder(name) if self._doors and RELAYED not in scope else None
        return None if holder == self._gateway else holder

    async def _at_holder(
        self, name: str, scope: Scope, carry: Callable[[Stream], Awaitable[None]], timeout_s: float
    ) -> bool:
        if (holder := self._other_holder(name, scope)) is None:
            return False
        async with contextlib.AsyncExitStack() as stack:
            try:
                stream = await stack.enter_async_context(self._doors[holder].knock(timeout_s))
                await stream.send({key: scope[key] for key in _SCOPE_KEYS if key in scope})
            except OSError:
                return False
            await carry(stream)
        return True


class AtHolder:
    """`AtHolder` is a route's middleware, which hands a request to the gateway that it is for.

    `name_of` gives the name that this gateway holds, or None if any may serve the request.
    """

    def __init__(
        self, app: ASGIApp, peers: Peers, name_of: Callable[[HTTPConnection], str | None]
    ) -> None:
        self._app = app
        self._peers = peers
        self._name_of = name_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = self._name_of(HTTPConnection(scope))
        if name is None or not await self._peers.hand_over(name, scope, receive, send):
            await self._app(scope, receive, send)


async def serve_relayed(app: ASGIApp, stream: Stream) -> None:
    """Serve a request that a peer has handed over."""
    scope: Scope = await stream.receive()
    scope.update({RELAYED: True, "extensions": {"websocket.http.response": {}}})

    async def receive() -> Message:
        try:
            message: Message = await stream.receive()
        except OSError:
            return {"type": f"{scope['type']}.disconnect", "code": CloseCode.ABNORMAL_CLOSURE}
        return message

    await app(scope, receive, stream.send)


async def _relay(stream: Stream, receive: Receive, send: Send) -> bool:
    """Carry messages until the peer is done. Return whether the client needs to be told no more."""
    is_told = False

    async def carry_in() -> None:
        nonlocal is_told
        with contextlib.suppress(OSError):
            while not (message := await receive())["type"].endswith(".disconnect"):
                await stream.send(message)
            is_told = True
            await stream.send(message)

    carrying = asyncio.create_task(carry_in())
    try:
        while True:
            message = await stream.receive()
            is_told |= message["type"].endswith((".close", ".response.start"))
            with contextlib.suppress(OSError, WebSocketDisconnect, RuntimeError):
                await send(message)  # if the client has gone, the peer is about to hear how
    except OSError:
        return is_told
    finally:
        carrying.cancel()


async def _cut(send: Send) -> None:
    """With this code a native client calls again, and restores its session."""
    with contextlib.suppress(OSError, WebSocketDisconnect, RuntimeError):
        await send({"type": "websocket.close", "code": CloseCode.SERVICE_RESTART})

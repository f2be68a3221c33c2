"""The gateways accept from one listening socket, and the least loaded of them goes first.

Nothing is queued for any one gateway, so a connection is never stuck behind one that has hung.
Each posts its load and a heartbeat in shared memory, and defers only to those whose heart beats.
"""

import asyncio
import contextlib
import mmap
import socket
import ssl
import time
from collections.abc import Callable

import structlog

from duplex.ipc.memory import allocate

_BEAT_S = 0.04
_STALE_S = 0.1
_DEFER_S = 0.002
_RETRY_S = 1.0


def create_loads(seats: int) -> int:
    """Return the descriptor of a table with a load and the time of a heartbeat for each seat."""
    return allocate(seats * 2 * 8)


class Acceptor:
    """An `Acceptor` takes one gateway's share of the new connections, until it is closed."""

    def __init__(
        self,
        listener: socket.socket,
        loads: int,
        gateway: int,
        load: Callable[[], int],
        make_protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        cells = memoryview(mmap.mmap(loads, 0)).cast("d")
        self._loads, self._beats = cells[0::2], cells[1::2]
        self._gateway = gateway
        self._load = load
        self._make_protocol = make_protocol
        self._tls = tls
        self._opening: set[asyncio.Task[None]] = set()
        self._is_closed = False
        listener.setblocking(False)
        self._beat()
        self._listen()

    def close(self) -> None:
        self._is_closed = True
        self._loop.remove_reader(self._listener.fileno())
        self._beats[self._gateway] = 0

    def _beat(self) -> None:
        if not self._is_closed:
            self._post()
            self._loop.call_later(_BEAT_S, self._beat)

    def _post(self) -> None:
        self._loads[self._gateway] = self._load() + len(self._opening)
        self._beats[self._gateway] = time.monotonic()

    def _listen(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(seconds, self._listen)

    def _accept(self) -> None:
        self._post()
        own, since = self._loads[self._gateway], time.monotonic() - _STALE_S
        if any(
            at > since and load < own for load, at in zip(self._loads, self._beats, strict=True)
        ):
            self._pause(_DEFER_S)
            return
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # such as too many open files
            structlog.get_logger().error("cannot accept a connection", cause=str(error))
            self._pause(_RETRY_S)
            return
        self._opening.add(task := self._loop.create_task(self._open(connection)))
        task.add_done_callback(self._opening.discard)
        self._post()

    async def _open(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the client has left, or does not speak TLS
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._make_protocol, connection, ssl=self._tls)

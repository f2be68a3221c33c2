"""A server's own processes exchange rare messages over socket pairs, which no other can reach."""

import asyncio
import contextlib
import os
import pickle
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, Self

import structlog

LENGTH_BYTES = 4
_LINGER_S = 5


def pack(value: object) -> bytes:
    data = pickle.dumps(value)
    return len(data).to_bytes(LENGTH_BYTES) + data


class Stream(NamedTuple):
    """A `Stream` carries values both ways. It raises `OSError` once the other end has gone."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def send(self, value: object) -> None:
        if self.writer.is_closing():
            raise ConnectionResetError
        self.send_now(value)
        await self.writer.drain()

    def send_now(self, value: object) -> None:
        """Send without waiting for room, and without a word if the other end has gone."""
        if not self.writer.is_closing():
            self.writer.write(pack(value))

    async def receive(self) -> Any:
        try:
            size = int.from_bytes(await self.reader.readexactly(LENGTH_BYTES))
            return pickle.loads(await self.reader.readexactly(size))
        except asyncio.IncompleteReadError:
            raise ConnectionResetError from None


@contextlib.asynccontextmanager
async def open_stream(end: socket.socket) -> AsyncIterator[Stream]:
    """The stream owns the socket from now on."""
    reader, writer = await asyncio.open_unix_connection(sock=end)
    try:
        yield Stream(reader, writer)
    finally:
        writer.transport.abort()


class Door(NamedTuple):
    """Any process that holds a `Door` can open a stream to the one process that answers it."""

    inside: int
    outside: int

    @classmethod
    def create(cls) -> Self:
        ends = socket.socketpair(type=socket.SOCK_DGRAM)
        for end in ends:
            end.setblocking(False)
        return cls(*(end.detach() for end in ends))

    def close(self) -> None:
        for fd in self:
            os.close(fd)

    @contextlib.asynccontextmanager
    async def knock(self, timeout_s: float) -> AsyncIterator[Stream]:
        """Raises `OSError` if nobody answers in time."""
        ours, theirs = socket.socketpair()
        async with open_stream(ours) as stream:
            with theirs, socket.socket(fileno=os.dup(self.outside)) as outside:
                socket.send_fds(outside, [b"."], [theirs.fileno()])
            async with asyncio.timeout(timeout_s):
                await stream.receive()
            yield stream

    @contextlib.asynccontextmanager
    async def answer(self, serve: Callable[[Stream], Awaitable[None]]) -> AsyncIterator[None]:
        """Serve each stream in a task of its own. `serve` may let the stream's `OSError` pass."""
        loop, tasks = asyncio.get_running_loop(), set[asyncio.Task[None]]()

        def let_in() -> None:
            with contextlib.suppress(BlockingIOError):
                for fd in socket.recv_fds(inside, 1, 1)[1]:
                    os.set_inheritable(fd, False)
                    tasks.add(task := loop.create_task(_serve(socket.socket(fileno=fd), serve)))
                    task.add_done_callback(tasks.discard)

        with socket.socket(fileno=os.dup(self.inside)) as inside:
            loop.add_reader(inside.fileno(), let_in)
            try:
                yield
            finally:
                loop.remove_reader(inside.fileno())
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)


async def _serve(end: socket.socket, serve: Callable[[Stream], Awaitable[None]]) -> None:
    try:
        async with open_stream(end) as stream:
            await stream.send(None)
            await serve(stream)
            # The other end closes first, or a write of its own could fail before it has read all.
            if not stream.writer.is_closing():
                stream.writer.write_eof()
            async with asyncio.timeout(_LINGER_S):
                while await stream.reader.read(1 << 16):
                    pass
    except OSError:
        pass
    except Exception:
        structlog.get_logger().exception("a request from another process failed")

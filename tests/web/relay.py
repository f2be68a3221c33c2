"""A TCP proxy on loopback that stands for a network which can fail."""

import asyncio
import contextlib


class Relay:
    def __init__(self, target):
        self.address = None
        self.connections = 0
        self._target = target.split(":")
        self._writers = []
        self._is_up = True
        self._deaf = set()

    def cut(self):
        """Drop every connection with no close frame, and refuse new ones until `mend`."""
        self._is_up = False
        while self._writers:
            self._writers.pop().transport.abort()

    def mend(self):
        self._is_up = True

    def lead_to(self, target):
        """Drop every connection, and take new ones to another server, as a load balancer would."""
        self.cut()
        self._target = target.split(":")
        self.mend()

    def stall(self):
        """Lose all that the present connections carry, and tell neither end."""
        self._deaf.update(self._writers)

    async def serve(self, from_client, to_client):
        self.connections += 1
        if not self._is_up:
            to_client.transport.abort()
            return
        try:
            from_server, to_server = await asyncio.open_connection(*self._target)
        except ConnectionRefusedError:
            to_client.transport.abort()
            return
        self._writers += [to_client, to_server]
        await asyncio.gather(self._pump(from_client, to_server), self._pump(from_server, to_client))

    async def _pump(self, reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                if writer not in self._deaf:
                    writer.write(data)


@contextlib.asynccontextmanager
async def relaying(target):
    relay = Relay(target)
    async with await asyncio.start_server(relay.serve, "127.0.0.1", 0) as listener:
        relay.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        try:
            yield relay
        finally:
            relay.cut()

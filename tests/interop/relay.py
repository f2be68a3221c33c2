"""Stands between a client and the server, passes every frame on as it is, and keeps the events.

The clients forgive much, and some hide an `error`, so what the server sent is judged here.
"""

import asyncio
import base64
import contextlib
import json

from openai.types.live import ServerEvent as LiveServerEvent
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter, ValidationError
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

_REALTIME_EVENT, _LIVE_EVENT = TypeAdapter(RealtimeServerEvent), TypeAdapter(LiveServerEvent)


async def until(condition, timeout_s=60):
    async with asyncio.timeout(timeout_s):
        while not (result := condition()):
            await asyncio.sleep(0.02)
    return result


class Relay:
    def __init__(self, target, path=None):
        self.address = None
        self._target, self._path = target, path
        self._schema = _REALTIME_EVENT
        self._events = []
        self._faults = []
        self._connections = 0
        self._flowing = asyncio.Event()
        self._flowing.set()

    def all(self, kind):
        """The events of one type so far. No type is used in both directions."""
        return [event for event in self._events if event["type"] == kind]

    @property
    def responses(self):
        """Those that have ended."""
        return [event["response"] for event in self.all("response.done")]

    def audio(self, response_id):
        deltas = self.all("response.output_audio.delta")
        return b"".join(
            base64.b64decode(delta["delta"])
            for delta in deltas
            if delta["response_id"] == response_id
        )

    async def until(self, condition, timeout_s=60):
        """Wait for `condition`, but not once the server is at fault."""
        return await until(lambda: condition() or self.check(), timeout_s)

    @contextlib.contextmanager
    def stalled(self):
        """What the client sends is held up, and then arrives all at once."""
        self._flowing.clear()
        yield
        self._flowing.set()

    def check(self):
        assert not self._faults, self._faults
        assert self._connections <= 1, "the client had to connect again"

    def show(self):
        for event in self._events:
            if not event["type"].endswith(("_buffer.append", "_audio.append", "_audio.delta")):
                print(json.dumps(event)[:1000])

    async def carry(self, client):
        self._connections += 1
        request = client.request
        if request.path.startswith("/v1/live/"):
            self._schema = _LIVE_EVENT
        async with (
            connect(
                f"ws://{self._target}{self._path or request.path}",
                additional_headers={"Authorization": request.headers["Authorization"]},
                compression=None,
                max_size=None,
                max_queue=None,
            ) as server,
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(_forward(client, server, self._keep, self._flowing))
            tasks.create_task(_forward(server, client, self._judge))
            await server.wait_closed()
            if server.protocol.close_rcvd_then_sent is not False and not self.all("session.closed"):
                self._faults.append(f"the server hung up: {server.protocol.close_exc}")

    def _keep(self, frame):
        self._events.append(event := json.loads(frame))
        return event

    def _judge(self, frame):
        event = self._keep(frame)
        if event["type"] == "error" and not self._is_expected(event["error"]):
            self._faults.append(frame)
        if event["type"].endswith(".failed"):
            self._faults.append(frame)
        if event["type"] == "response.done" and event["response"]["status"] == "failed":
            self._faults.append(frame)
        try:
            self._schema.validate_json(frame, strict=True)
        except ValidationError as error:
            self._faults.append(f"{frame[:1000]}: {error}")

    def _is_expected(self, error):
        return error["code"] == "pictures_unsupported" or self._is_crossed_cancel(error)

    def _is_crossed_cancel(self, error):
        """LiveKit cancels replies that have just ended, even twice, and expects this refusal."""
        refusals, cancels = len(self.all("error")), len(self.all("response.cancel"))
        return error["code"] == "response_cancel_not_active" and refusals <= cancels


async def _forward(source, sink, note, gate=None):
    with contextlib.suppress(ConnectionClosed):
        async for frame in source:
            if gate:
                await gate.wait()
            note(frame)
            await sink.send(frame)
    await sink.close()


@contextlib.asynccontextmanager
async def relaying(target, path=None):
    """`path` replaces the one that the client asks for."""
    relay = Relay(target, path)
    options = {"compression": None, "max_size": None, "max_queue": None}
    async with serve(relay.carry, "127.0.0.1", 0, **options) as listener:
        relay.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield relay
    relay.show()  # pytest prints it for a test that failed
    relay.check()

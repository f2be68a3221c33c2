"""A route's own code between a scripted socket and a session core in virtual time."""

import asyncio
from collections import deque
from contextlib import closing
from functools import cache
from unittest import mock

import msgspec
from starlette.websockets import WebSocket

from duplex import load_config
from duplex.gateway.app import CODECS
from duplex.gateway.auth.access import Access
from duplex.gateway.auth.client_secrets import ClientSecrets
from duplex.gateway.lifecycle import Lifecycle
from duplex.gateway.protocols.realtime.session import apply_preset
from duplex.gateway.transport.websocket import WebSocketTransport
from duplex.recording.encoding import encode, named, revive_input
from duplex.session import events
from duplex.session.core import Open
from tests.session import rig
from tests.support.serving import SCRIPTED

_config = cache(load_config)
_CODECS = {kind.__name__.removesuffix("Codec").lower(): kind for kind in CODECS.values()}


class Session(rig.Rig):
    """Stands in for the server's sessions and its actor, but lets every exception through."""

    id = "test"

    def __init__(self, config):
        self._on_event, self._mailbox = None, deque()
        with mock.patch.object(rig, "load_config", return_value=config):
            super().__init__()

    def reserve(self, guest):
        return 0

    def admit(self, place, on_event, on_crash, guest):
        self._on_event = on_event
        return self

    async def make_room(self, session, size_bytes):
        pass

    async def settled(self):
        while self.core.is_checking:
            self.wait(0.05)
        return self.hung_up

    def release(self, session, reason):
        pass

    def send(self, given):
        if isinstance(given, Open) and not self._on_event:
            return  # the rig's own: the route opens the session
        self._mailbox.append(given)
        if len(self._mailbox) > 1:
            return
        while self._mailbox:
            revive_input(msgspec.msgpack.decode(encode(named(self._mailbox[0]))))
            told = len(self.events)
            super().send(self._mailbox[0])
            for event in self.events[told:]:
                self._on_event(event)
            self._mailbox.popleft()

    post = send

    def _serve(self, job, payload):
        """A stage that could not decode a chunk would lose those of other sessions with it."""
        carried = msgspec.msgpack.decode(msgspec.msgpack.encode(payload), type=type(payload))
        super()._serve(job, carried)

    def check_that_it_answers(self):
        self.configure(transcribe_only=False)
        probe = [events.AddItem("user", "red")]
        plain = {"instructions": "", "tools": (), "tool_choice": "auto", "max_tokens": 99}
        self.send(events.Respond(speak=False, out_of_band=True, context=probe, **plain))
        asked = self.all(events.ResponseStarted)[-1].response_id
        self.wait(0.5)
        [end] = [each for each in self.all(events.ResponseEnded) if each.response_id == asked]
        assert "hears only audio" in end.reason if self.leads else end.text == "you said red"

    @property
    def leads(self):
        return self.config.abilities.lead is not None


class WiredCall:
    """Sends `script`, and keeps what comes. A number in it is seconds of waiting, None for ever."""

    def __init__(self, route, script, *, config=SCRIPTED[1], query=b""):
        self.frames, self.close = [], None
        self.session = Session(_config(config))
        self._script = deque(script)
        self._connected = False
        scope = {"type": "websocket", "headers": [], "query_string": query}
        asyncio.run(self._serve(route, WebSocket(scope, self._receive, self._send)))

    async def _serve(self, route, socket):
        config = self.session.config
        access = Access(config.server, ClientSecrets(None))
        with closing(Lifecycle(config, access, self.session, apply_preset)) as lifecycle:
            await lifecycle.serve(_CODECS[route], socket, await WebSocketTransport.accept(socket))

    async def _receive(self):
        if not self._connected:
            self._connected = True
            return {"type": "websocket.connect"}
        while True:
            await asyncio.sleep(0)  # the writer's turn
            if not self._script:
                break
            if isinstance(step := self._script.popleft(), str | bytes):
                return {"type": "websocket.receive", "text" if type(step) is str else "bytes": step}
            if step is None:
                await asyncio.sleep(60)
            self.session.wait(step)
        if self.session.events:
            self.session.check_that_it_answers()
            await asyncio.sleep(0)
        return {"type": "websocket.disconnect", "code": 1000}

    async def _send(self, message):
        if message["type"] == "websocket.send":
            self.frames.append(message.get("text") or message["bytes"])
        elif message["type"] == "websocket.close":
            self.close = message["code"], message["reason"]

    @property
    def refusals(self):
        """As "code: message", on the routes that speak JSON or MessagePack."""
        decoders = {str: msgspec.json.decode, bytes: msgspec.msgpack.decode}
        told = [decoders[type(frame)](frame) for frame in self.frames]
        causes = [each.get("error", each) for each in told if each["type"] in ("error", "rejected")]
        return [f"{cause['code']}: {cause['message']}" for cause in causes]

"""Every call is admitted, opened, carried and released here, whatever its protocol or transport.

To add a protocol, write a `Codec` in `protocols/` and give it a route in `app.py`.
"""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial

import structlog
from msgspec.structs import replace
from starlette.requests import HTTPConnection
from websockets.frames import CloseCode

from duplex.config.schema import Config, Settings
from duplex.gateway.auth.access import Access
from duplex.gateway.auth.client_secrets import binding_of
from duplex.gateway.peers import Peers
from duplex.gateway.reader import AUDIO_PIECE_BYTES, Reader
from duplex.gateway.sleep.backlog import Backlog
from duplex.gateway.sleep.watch import SleepWatch
from duplex.gateway.transport.interface import Frame, Transport
from duplex.server.actor import SessionActor
from duplex.server.agents import Agents
from duplex.server.guest import Guest
from duplex.server.sessions import Sessions
from duplex.session.assignment import Assignment
from duplex.session.core import Link, Open
from duplex.session.events import AppendAudio, Command, Ended, Event, RefusedError


def audio_commands(audio: bytes) -> Iterator[Command]:
    """Cut audio into pieces that each hold up the event loop for a few milliseconds at most."""
    for at in range(0, len(audio), AUDIO_PIECE_BYTES):
        yield AppendAudio(audio[at : at + AUDIO_PIECE_BYTES])


class HandedOver(Exception):  # noqa: N818 - it is no error
    """A connection was for a call of another gateway, which has now served it to its end."""


class Codec(ABC):
    """A codec translates between one call's protocol and its session's commands and events."""

    resumable = False
    """The session waits for `server.resume_grace_s` when its connection drops."""
    can_transfer = False
    """The protocol can pass its call on to a phone number."""
    announces_hang_up = False
    """The protocol has a message for hanging up, so a connection that just ends was lost."""
    session: SessionActor
    """It is set once the call has been admitted."""

    def __init__(
        self, lifecycle: "Lifecycle", client: HTTPConnection, transport: Transport
    ) -> None:
        self._lifecycle = lifecycle
        self._config = lifecycle.config
        self._client = client
        self.transport = transport
        self.token = secrets.token_urlsafe(24)
        self.names: tuple[str, ...] = ()
        """While the call is open, other gateways hand over the requests for these names."""
        self.guest: Guest | None = None
        self.agent: Assignment | None = None
        self.unposted: Iterator[Command] = iter(())
        """The session takes these commands before the transport's next message is read."""

    @abstractmethod
    async def negotiate(self) -> "Open | Codec":
        """Check the client, and return how its session opens. Raises `RefusedError`.

        A client that has come back gets the codec of its call instead, from `Lifecycle.resume`.
        """

    @abstractmethod
    def decode(self, frame: Frame) -> Iterable[Command] | Awaitable[Iterable[Command]]:
        """Turn a message into commands. If this waits, so do the messages behind it."""

    def decode_routine(self, frame: Frame) -> Command | None:
        """Return the command of a small message of audio, or of one that is as frequent.

        It is posted at once, with no task switch. With None, the message is left for `decode`.
        """
        return None

    @abstractmethod
    def tell(self, event: Event) -> None:
        """Send the client whatever the protocol has for this event."""

    def on_event(self, event: Event) -> None:
        """Take an event that comes from the session, and not from the gateway."""
        self.tell(event)

    def on_ended(self, event: Ended) -> None:
        """The agent has ended the call, and the codec has been told."""
        self._lifecycle.release(self, CloseCode.NORMAL_CLOSURE, event.reason)

    def on_waking(self) -> None:  # noqa: B027
        """The call waits for the stages, with no session yet. This is called every second."""

    def on_attach(self) -> None:  # noqa: B027
        """Start anything that needs both the session and a connection."""

    def on_detach(self) -> None:  # noqa: B027
        """Stop whatever needs a connection. This may be called more than once."""

    def refuse(self, refusal: RefusedError) -> None:
        """Tell the client why it is not served, and hang up."""
        self.tell(refusal.event())
        passing = refusal.code in ("server_full", "server_draining", "server_asleep")
        code = CloseCode.TRY_AGAIN_LATER if passing else CloseCode.POLICY_VIOLATION
        self.transport.end(code, refusal.code)

    def _authenticate(self, key: str | None = None) -> bytes:
        """Check the client's key or secret, and return its preset. Raises `RefusedError`."""
        preset, secret_id = self._lifecycle.access.admit(self._client, key)
        self._be_guest(secret_id)
        return preset

    def _choose(self, model: str | None, preset: bytes) -> Settings:
        """Take the agent that the secret or else the client names, and return its settings.

        Stock clients always name a model, so any other name gets `[session]`.
        """
        agents, binding = self._config.agents, binding_of(preset)
        if binding.agent and model in agents and model != binding.agent:
            raise RefusedError("invalid_api_key", "this client secret is for another agent")
        if binding.agent or model in agents:
            return self._assign(binding.agent or model or "", binding.variables)
        return self._config.session

    def _assign(self, name: str, values: Mapping[str, str]) -> Settings:
        """Take an agent, and return the settings that the call starts with."""
        if name not in self._config.agents:
            raise RefusedError("model_not_found", f"this server has no agent {name[:100]!r}")
        agents = self._lifecycle.agents
        self.agent, settings = agents.assign(name, values, can_transfer=self.can_transfer)
        return settings

    def _with_own_detection(self, settings: Settings) -> Settings:
        """Where no stock client expects the silence window, turns end by the best method."""
        chosen = self._config.agents[self.agent.name].native_detection if self.agent else None
        detection = chosen or self._config.turns.native_detection or settings.turn_detection
        return replace(settings, turn_detection=detection)

    def _be_guest(self, secret_id: str | None, silent_s: float = 0) -> None:
        if secret_id:
            self.guest = Guest(secret_id, self._config, self._hang_up, silent_s)

    def _hang_up(self, refusal: RefusedError) -> None:
        self.refuse(refusal)
        self._lifecycle.release(self, CloseCode.POLICY_VIOLATION, refusal.code)


CodecFactory = Callable[["Lifecycle", HTTPConnection, Transport], Codec]


class Lifecycle:
    """A `Lifecycle` holds a gateway's calls, from their admission until their release."""

    def __init__(
        self,
        config: Config,
        access: Access,
        sessions: Sessions,
        apply_preset: Callable[[Settings, bytes], Settings],
        agents: Agents | None = None,
        peers: Peers | None = None,
        watch: SleepWatch | None = None,
    ) -> None:
        self.config = config
        self.access = access
        self.agents = agents or Agents(config)
        self.peers = peers or Peers()
        self.apply_preset = apply_preset
        """It gives the settings that a client secret's preset makes of some defaults."""
        self.calls: dict[str, Codec] = {}
        """The open calls, by their tokens."""
        self._sessions = sessions
        self._watch = watch
        self._places: dict[Codec, int] = {}  # of the calls that have no session yet
        self._expiries: dict[Codec, asyncio.TimerHandle] = {}

    async def serve(self, kind: CodecFactory, client: HTTPConnection, transport: Transport) -> None:
        """Serve one connection until it ends. `client` is the request that made it."""
        codec = kind(self, client, transport)
        try:
            if isinstance(opening := await codec.negotiate(), Codec):
                codec = opening
            else:
                self._places[codec] = self._sessions.reserve(codec.guest)
                for name in codec.names:
                    self.peers.hold(name)
        except HandedOver:
            return
        except RefusedError as refusal:
            self.access.refusals.note(client, refusal)
            codec.refuse(refusal)
        else:
            try:
                must_wait = (
                    isinstance(opening, Open) and self._watch and not self._watch.sleep.welcome()
                )
                if isinstance(opening, Open) and not must_wait:
                    self._open(codec, opening)
                async with asyncio.TaskGroup() as group:
                    if isinstance(opening, Open) and must_wait:
                        reading = self._open_when_awake(codec, opening, client, group)
                    else:
                        reading = Reader(codec, transport, self._sessions).run()
                    reader = group.create_task(reading)
                    await transport.run(self.config.server.max_idle_s)
                    reader.cancel()
            except Exception:
                self.release(codec)
                raise
            finally:
                if codec.transport is transport:
                    self._detach(codec)
        await transport.close()

    def _open(self, codec: Codec, opening: Open) -> None:
        on_event, on_crash = partial(_pass_on, codec), partial(self.release, codec)
        codec.session = self._sessions.admit(self._places[codec], on_event, on_crash, codec.guest)
        del self._places[codec]
        self.calls[codec.token] = codec
        codec.on_attach()
        codec.session.post(replace(opening, agent=codec.agent))

    async def _open_when_awake(
        self, codec: Codec, opening: Open, client: HTTPConnection, group: asyncio.TaskGroup
    ) -> None:
        """The call has its place, but no session until the stages can serve one."""
        assert self._watch
        transport = codec.transport

        def refuse(refusal: RefusedError) -> None:
            self.access.refusals.note(client, refusal)
            codec.refuse(refusal)

        with closing(Backlog(transport, group, refuse)) as backlog:
            try:
                await self._watch.until_awake(codec.on_waking)
            except RefusedError as refusal:
                refuse(refusal)
            if not transport.has_ended:
                if codec.guest:
                    codec.guest.spoke_at = time.monotonic()  # nobody was listening until now
                self._open(codec, replace(opening, has_backlog=bool(backlog)))
                await Reader(codec, transport, self._sessions).run(backlog)

    def resume(self, codec: Codec, transport: Transport, missed: Iterable[Frame]) -> Codec:
        """Move an open call to a new connection, and send again what its client has missed."""
        # The old connection may have dropped in a way that only the client has noticed.
        codec.transport.end(CloseCode.POLICY_VIOLATION, "the session was resumed elsewhere")
        self._cancel_expiry(codec)
        codec.transport = transport
        codec.on_attach()
        for frame in missed:
            transport.send(frame)
        codec.session.post(Link(up=True))
        return codec

    def release(
        self, codec: Codec, code: int = CloseCode.INTERNAL_ERROR, reason: str = "server_error"
    ) -> None:
        """End a call and free its place. If it still has a connection, that ends with `code`.

        The `reason` is a code for how the call ended, which its recording and its report keep.
        """
        codec.transport.end(code, reason)
        codec.on_detach()
        self._cancel_expiry(codec)
        if codec in self._places or codec.token in self.calls:
            for name in codec.names:
                self.peers.give_back(name)
        if codec in self._places:
            structlog.get_logger().info(
                "call ended unheard, before it had a session", reason=reason
            )
            self._sessions.give_up(self._places.pop(codec))
        elif self.calls.pop(codec.token, None):
            self._sessions.release(codec.session, reason)

    def cut(self, refusal: RefusedError) -> None:
        """End every call, with the code at which a native client restores its own elsewhere."""
        for codec in list(self.calls.values()):
            codec.tell(refusal.event())
            self.release(codec, CloseCode.SERVICE_RESTART, refusal.code)

    def close(self) -> None:
        for codec in list(self.calls.values()):
            self.release(codec, CloseCode.SERVICE_RESTART, "server_shutdown")

    def _detach(self, codec: Codec) -> None:
        if codec.resumable and codec.transport.dropped and codec not in self._places:
            codec.on_detach()
            loop, grace_s = asyncio.get_running_loop(), self.config.server.resume_grace_s
            lose = partial(self.release, codec, reason=codec.transport.end_reason)
            self._expiries[codec] = loop.call_later(grace_s, lose)
            codec.session.post(Link(up=False))
        else:
            reason = codec.transport.end_reason
            is_lost = reason == "caller_hung_up" and codec.announces_hang_up
            self.release(codec, reason="connection_lost" if is_lost else reason)

    def _cancel_expiry(self, codec: Codec) -> None:
        if expiry := self._expiries.pop(codec, None):
            expiry.cancel()


def _pass_on(codec: Codec, event: Event) -> None:
    codec.on_event(event)
    if type(event) is Ended:
        codec.on_ended(event)

"""`/v1/duplex` carries the session's own messages as MessagePack. Its calls outlive a socket."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Iterable, Iterator

import msgspec
from starlette.requests import HTTPConnection
from starlette.websockets import WebSocket
from websockets.frames import CloseCode

from duplex.config.errors import nearest
from duplex.gateway.auth.client_secrets import binding_of
from duplex.gateway.lifecycle import Codec, HandedOver, Lifecycle, audio_commands
from duplex.gateway.protocols.native.seal import Origin, unseal
from duplex.gateway.protocols.native.snapshot_sender import SnapshotSender
from duplex.gateway.protocols.pictures import check_pictures, items_with_pictures
from duplex.gateway.protocols.shape import check_msgpack
from duplex.gateway.reader import AUDIO_PIECE_BYTES
from duplex.gateway.transport.interface import MAX_UNSENT_BYTES, Frame, Transport
from duplex.session.core import Open, Past, changed_settings
from duplex.session.events import (
    AppendAudio,
    CallMessage,
    Command,
    Event,
    Played,
    RefusedError,
    Rejected,
)
from duplex.wire import FROM_CLIENT, Ack, Envelope, Hello, Stream, Waking, Welcome

_HELLO_TIMEOUT_S = 10
_ACK_EVERY = 50
# A restored session gives snapshots in its turn. Past this age of the call they no longer stand in
# for the key, or a short-lived secret could be turned into access for ever.
_SNAPSHOT_ADMITS_FOR_S = 2 * 3600
_MAX_UNSIGNED_TURNS = 10_000  # how far a client's count may be ahead of its snapshot's
_UNREADABLE = (msgspec.DecodeError, RecursionError, TypeError, UnicodeError)
# These have no field that could hold a container, so they need no check of their shape.
_ROUTINE: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(AppendAudio | Played)


class NativeCodec(Codec):
    """A `NativeCodec` numbers a call's messages, so that the call can be resumed or restored."""

    resumable = True

    def __init__(self, lifecycle: Lifecycle, client: HTTPConnection, transport: Transport) -> None:
        super().__init__(lifecycle, client, transport)
        # It keeps half of what a transport may queue, so that sending all of it again always fits.
        self._stream = Stream(MAX_UNSENT_BYTES // 2)
        self._origin = Origin("", 0)
        self._snapshots: SnapshotSender | None = None
        self._wants_snapshots = self._is_restored = False
        self._welcomed_on: Transport | None = None
        self._turn = self._epoch = 0
        self._default_instructions: str | None = None

    async def negotiate(self) -> Open | Codec:
        hello = await self._await_hello()
        self._wants_snapshots = hello.wants_snapshots
        if not (hello.token or hello.snapshot):
            return self._begin(hello)
        # Either is proof enough: the secret that opened the call may have expired.
        self._lifecycle.access.check_source(self._client)
        cause = "the session has ended; start a new one"
        if isinstance(held := self._lifecycle.calls.get(hello.token or ""), NativeCodec):
            if (missed := held._stream.missed_after(hello.ack)) is not None:
                return self._lifecycle.resume(held, self.transport, missed)
            cause = f"the events after {hello.ack} are not kept"
        elif hello.token:
            await self._hand_over(f"token {hello.token[:100]}", hello)
        if hello.snapshot:
            return await self._restore(hello.snapshot, hello)
        raise RefusedError("session_expired", cause)

    def decode(self, frame: Frame) -> Iterable[Command] | Awaitable[Iterable[Command]]:
        try:
            message = _read(frame)
        except _UNREADABLE as error:
            self._reject(frame, error)
            return ()
        self._stream.confirm(message.ack)
        if isinstance(message, Command) and items_with_pictures(message):
            return self._with_checked_pictures(message)
        return self._commands(message)

    async def _with_checked_pictures(self, command: Command) -> Iterable[Command]:
        """It counts as received only afterwards, so it is sent again if the connection drops."""
        try:
            await check_pictures(command, self._config.turns.max_pictures)
        except RefusedError as refusal:
            if self._is_new(command.seq):
                self.tell(refusal.event(command.id))
            return ()
        return self._commands(command)

    def _commands(self, message: CallMessage) -> Iterator[Command]:
        if isinstance(message, Command) and self._is_new(message.seq):
            if isinstance(message, AppendAudio) and len(message.audio) > AUDIO_PIECE_BYTES:
                # If the connection ends in the middle of these, the next one posts the rest.
                self.unposted = iter(list(audio_commands(message.audio)))
                yield from self.unposted
            else:
                yield message

    def decode_routine(self, frame: Frame) -> Command | None:
        try:
            command = _ROUTINE.decode(frame)  # type: ignore[arg-type]
        except _UNREADABLE:
            return None
        self._stream.confirm(command.ack)
        return command if self._is_new(command.seq) else None

    def tell(self, event: CallMessage) -> None:
        """Send a message of the gateway's own. The refusal of a hello is not numbered."""
        if self._welcomed_on:
            event.turn, event.epoch = self._turn, self._epoch
            self.transport.send(self._stream.encode(event))
        else:
            self.transport.send(msgspec.msgpack.encode(event))

    def on_event(self, event: Event) -> None:
        self._turn, self._epoch = max(self._turn, event.turn), event.epoch
        self.transport.send(self._stream.encode(event))
        if self._snapshots:
            self._snapshots.note(event)

    def on_waking(self) -> None:
        self._welcome()
        self.tell(Waking())

    def on_attach(self) -> None:
        self._welcome()
        if self._wants_snapshots:
            grace_s = self._config.server.resume_grace_s
            signer = self._lifecycle.access.snapshot_signer
            self._snapshots = self._snapshots or SnapshotSender(
                self.session.core, signer, self._origin, grace_s, self.tell, self.guest
            )
            self._snapshots.start()

    def on_detach(self) -> None:
        if self._snapshots:
            self._snapshots.stop()

    def _welcome(self) -> None:
        """Each connection is welcomed once."""
        if self._welcomed_on is not self.transport:
            grace_s, voices = self._config.server.resume_grace_s, self._config.voice_names()
            restored, self._welcomed_on = (
                self._is_restored and not self._welcomed_on,
                self.transport,
            )
            self.tell(Welcome(self.token, grace_s, voices, restored, self._default_instructions))

    async def _await_hello(self) -> Hello:
        try:
            hello = _read(await asyncio.wait_for(self.transport.receive(), _HELLO_TIMEOUT_S))
        except (TimeoutError, *_UNREADABLE) as error:
            cause = str(error)[:500] or f"nothing came in {_HELLO_TIMEOUT_S} s"
            message = f"expected a MessagePack hello: {cause}"
            raise RefusedError("invalid_message", message) from None
        if not isinstance(hello, Hello):
            raise RefusedError("invalid_message", "the first message must be a hello")
        return hello

    def _begin(self, hello: Hello) -> Open:
        preset = self._authenticate(hello.api_key)
        model = hello.model or self._client.query_params.get("model")
        if model and model not in (agents := self._config.agents):
            hint = nearest(model[:100], agents) if agents and not self.guest else ""
            raise RefusedError("model_not_found", f"there is no agent {model[:100]!r}{hint}")
        own = self._with_own_detection(self._choose(model, preset))
        defaults = self._lifecycle.apply_preset(own, preset)
        settings = changed_settings(
            defaults, hello.settings, self._config.abilities.heard_languages
        )
        self._default_instructions = defaults.instructions
        secret_id = self.guest.secret_id if self.guest else None
        agent, variables = (self.agent.name if self.agent else None), binding_of(preset).variables
        self._carry_on(Origin(secrets.token_hex(8), time.time(), secret_id, agent, variables))
        return Open(settings, client_can_pause=True)

    def _carry_on(self, origin: Origin) -> None:
        self._origin, self.names = origin, (f"token {self.token}", f"origin {origin.id}")

    async def _hand_over(self, name: str, hello: Hello) -> None:
        """Raises `HandedOver` if another gateway holds the call, and is alive to take it."""
        assert isinstance(self._client, WebSocket)
        if await self._lifecycle.peers.hand_over_socket(
            name, self._client, msgspec.msgpack.encode(hello)
        ):
            raise HandedOver

    async def _restore(self, snapshot: bytes, hello: Hello) -> Open:
        lifecycle, now = self._lifecycle, time.time()
        signer = lifecycle.access.snapshot_signer
        claims, settings, items = unseal(signer, snapshot, self._config.session, now)
        if now > claims.origin.admitted_at + _SNAPSHOT_ADMITS_FOR_S:
            lifecycle.access.admit(self._client, hello.api_key)
        silent_s = now - (claims.spoke_at or now)
        if silent_s > self._config.server.max_secret_silence_s:
            raise RefusedError("session_expired", "nobody has spoken for too long; start a new one")
        await self._hand_over(f"origin {claims.origin.id}", hello)
        if claims.origin.agent:
            self._assign(claims.origin.agent, claims.origin.variables)
        # One call holds one place here, however often its snapshots are presented.
        for held in list(lifecycle.calls.values()):
            if isinstance(held, NativeCodec) and held._origin == claims.origin:
                lifecycle.release(held, CloseCode.POLICY_VIOLATION, "resumed_elsewhere")
        self._carry_on(claims.origin)
        self._is_restored = True
        self._be_guest(claims.origin.secret_id, silent_s)
        self._turn = _latest(claims.turn, hello.turn)
        self._epoch = _latest(claims.epoch, hello.epoch)
        return Open(settings, client_can_pause=True, past=Past(items, self._turn, self._epoch))

    def _is_new(self, seq: int) -> bool:
        expected = self._stream.received + 1
        if seq > expected:
            self.tell(Rejected("seq_gap", f"message {seq} came where {expected} was due"))
        if seq >= expected:
            self._stream.received = seq
            if seq % _ACK_EVERY == 0:
                self.tell(Ack())
        return seq >= expected or seq == 0

    def _reject(self, frame: Frame, error: Exception) -> None:
        try:
            envelope = msgspec.msgpack.decode(frame, type=Envelope)  # type: ignore[arg-type]
        except _UNREADABLE:
            self.tell(Rejected("invalid_message", "a message is one binary MessagePack map"))
            return
        if self._is_new(envelope.seq):
            self.tell(Rejected("invalid_message", str(error)[:500], envelope.id))


def _read(frame: Frame | None) -> CallMessage:
    check_msgpack(frame)
    return FROM_CLIENT.decode(frame)  # type: ignore[arg-type]


def _latest(signed: int, claimed: int) -> int:
    return max(signed, min(claimed, signed + _MAX_UNSIGNED_TURNS))

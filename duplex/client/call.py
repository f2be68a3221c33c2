"""`connect` opens a `Call`, which is an async client for the native protocol."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator
from typing import Any, Self
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec
from websockets.asyncio.client import ClientConnection
from websockets.asyncio.client import connect as open_socket
from websockets.exceptions import ConnectionClosed, WebSocketException

from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.audio.resample import resample
from duplex.client.restore_point import RestorePoint
from duplex.config.schema import Settings
from duplex.session import events
from duplex.session.history.limits import LONGEST_CLIP_S
from duplex.stage.payloads import CLIP_RATE_HZ
from duplex.wire import FROM_SERVER, Ack, Hello, Stream, Welcome

_MAX_KEPT_BYTES = 16 << 20
_MAX_UNREAD_EVENTS = 4096
_ACK_EVERY = 20
_PING_S = 3  # a dead link must be noticed well within the server's grace period
_OPEN_TIMEOUT_S = 10
_RETRY_S = 0.25
_FINAL_CLOSES = {1000, 1001, 1008, 1009, 1011, 1013}
_TEMPORARY_REFUSALS = ("server_asleep", "server_draining", "server_full")
_LINK_ERRORS = (OSError, WebSocketException)
_CLIP_ID = "connect's voice_clip"


class CallError(Exception):
    """A call could not be made or continued. `code` is the server's, if it gave one."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


def without_secrets(text: str) -> str:
    """Take the credentials and queries out of any URLs, since messages get passed around."""
    return re.sub(r"(?<=//)[^/\s]*@|(?<=\S)\?\S+", "", text)


def unreachable(url: str, error: Exception) -> CallError:
    message = f"cannot reach {url} ({error}): is `duplex serve` running and warm?"
    return CallError(without_secrets(message))


def route_url(url: str, route: str, model: str | None = None) -> str:
    """The WebSocket address of a route, from a server's address in any of its usual forms."""
    parts = urlsplit(url if "://" in url else f"ws://{url}")
    path = parts.path.rstrip("/").removesuffix(f"/{route}").removesuffix("/v1")
    if model:
        query = dict(parse_qsl(parts.query, keep_blank_values=True)) | {"model": model}
        parts = parts._replace(query=urlencode(query))
    return parts._replace(
        scheme=parts.scheme.replace("http", "ws"), path=f"{path}/v1/{route}"
    ).geturl()


def wrong_agent(model: str) -> CallError:
    """Realtime gives an unknown model the default session, which is not what our users meant."""
    cause = "it has none of that name, or the key is for another"
    return CallError(f'the server did not open the agent "{model}": {cause}', "model_not_found")


def is_hang_up(closed: ConnectionClosed) -> bool:
    """Whether the agent ended the call. The Realtime protocol has no event for that."""
    return bool(closed.rcvd and (closed.rcvd.code, closed.rcvd.reason) == (1000, "hung_up"))


class Call:
    """A `Call` is one conversation, made by `connect`. Iterate over it for the server's events.

    If the connection drops, what is sent meanwhile is kept, and the call resumes by itself. If the
    session is lost with its server, the call goes on in a new one: see `events.Restored`.
    Iteration stops after `events.Ended`, when the agent has hung up. It raises `CallError` if the
    call ends in any other way and cannot be resumed.
    """

    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = url
        self._api_key = api_key
        self._stream = Stream(_MAX_KEPT_BYTES)
        self._restore_point = RestorePoint()
        self._events: asyncio.Queue[events.Event | CallError] = asyncio.Queue(_MAX_UNREAD_EVENTS)
        self._socket: ClientConnection | None = None
        self._welcome: Welcome | None = None
        self._in_order = asyncio.Lock()
        self._turn = self._epoch = 0
        self._error: CallError | None = None
        self._has_ended = False

    async def send(self, command: events.Command) -> None:
        """Raises `CallError` if the call has ended, but drops what crosses the agent's hang-up."""
        if self._error:
            raise self._error
        command.turn, command.epoch = self._turn, self._epoch
        await self._send(command)

    async def send_audio(self, pcm: bytes) -> None:
        await self.send(events.AppendAudio(pcm))

    async def send_text(self, text: str) -> None:
        """Add a written turn, and ask for a response."""
        await self.send(events.AddItem("user", text))
        await self.send(events.Respond())

    async def send_picture(self, file: bytes) -> None:
        """Show the model a JPEG, PNG, WebP or GIF, such as a camera's frame. It is no turn."""
        await self.send(events.AddItem("user", images=(events.ImageFile(file),)))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> events.Event:
        if self._has_ended:
            raise StopAsyncIteration
        event = await self._events.get()
        self._has_ended = isinstance(event, events.Ended)
        if isinstance(event, CallError):
            self._events.put_nowait(event)
            raise event
        # Counted here, not on arrival: an ack's epoch says what the application has acted on.
        self._turn, self._epoch = max(self._turn, event.turn), max(self._epoch, event.epoch)
        return event

    async def _send(self, message: events.CallMessage) -> None:
        async with self._in_order:
            frame = self._encode(message)
            if self._socket:
                with contextlib.suppress(ConnectionClosed):
                    await self._socket.send(frame)

    def _encode(self, message: events.CallMessage) -> bytes:
        frame = self._stream.encode(message)
        if isinstance(message, events.Command):
            self._restore_point.note_sent(message)
        return frame

    async def _handshake(self, hello: Hello) -> Welcome:
        socket = await open_socket(
            self._url,
            compression=None,
            max_size=None,
            open_timeout=_OPEN_TIMEOUT_S,
            ping_interval=_PING_S,
            ping_timeout=_PING_S,
            close_timeout=1,
        )
        try:
            hello.api_key, hello.wants_snapshots = self._api_key, True
            await socket.send(self._stream.encode(hello))
            answer = _decode(await asyncio.wait_for(socket.recv(), _OPEN_TIMEOUT_S))
            if isinstance(answer, events.Rejected):
                raise CallError(answer.message, answer.code)
            if not isinstance(answer, Welcome):
                raise CallError(f"{self._url} does not speak the native protocol")
            self._welcome = answer
            if answer.restored:
                for ending in self._restore_point.take_endings():
                    await self._events.put(ending)
            async with self._in_order:
                if answer.restored:
                    self._stream = Stream(_MAX_KEPT_BYTES)
                    for command in self._restore_point.take_commands():
                        self._encode(command)
                if (missed := self._stream.missed_after(answer.ack)) is None:
                    raise CallError("more was sent during the outage than could be kept")
                for frame in missed:
                    await socket.send(frame)
                self._socket = socket
        except BaseException:
            socket.transport.abort()
            raise
        return answer

    async def _listen(self) -> None:
        try:
            while await self._receive():
                await self._resume()
        except CallError as error:
            self._error = error
            await self._events.put(error)

    async def _receive(self) -> bool:
        """Return True when the connection drops, or False when the agent has hung up."""
        assert self._socket
        try:
            while True:
                message = _decode(await self._socket.recv())
                self._stream.confirm(message.ack)
                self._stream.received = max(self._stream.received, message.seq)
                self._restore_point.note_received(message)
                if isinstance(message, events.Rejected) and message.command_id == _CLIP_ID:
                    raise CallError(message.message, message.code)
                if isinstance(message, events.Event):
                    await self._events.put(message)
                if isinstance(message, events.Ended):
                    return False
                if message.seq and message.seq % _ACK_EVERY == 0:
                    await self._send(Ack())
        except ConnectionClosed as closed:
            self._socket = None
            if closed.rcvd and closed.rcvd_then_sent and closed.rcvd.code in _FINAL_CLOSES:
                raise CallError(f"the server ended the call: {closed.rcvd}") from None
            return True

    async def _resume(self) -> None:
        assert self._welcome
        grace_s, point = self._welcome.resume_grace_s, self._restore_point
        gives_up_at = time.monotonic() + grace_s
        cause, code = "", None
        while time.monotonic() < gives_up_at:
            hello = Hello(token=self._welcome.token, snapshot=point.snapshot)
            hello.turn, hello.epoch = point.turn, point.epoch
            try:
                with contextlib.suppress(*_LINK_ERRORS):
                    await self._handshake(hello)
                    return
            except CallError as refusal:
                if refusal.code not in _TEMPORARY_REFUSALS:
                    raise
                cause, code = f": {refusal}", refusal.code
            await asyncio.sleep(_RETRY_S)
        raise CallError(f"the connection was lost for more than {grace_s:g} s{cause}", code)


def _decode(frame: str | bytes) -> events.CallMessage:
    if isinstance(frame, str):
        return events.CallMessage()
    try:
        return FROM_SERVER.decode(frame)
    except msgspec.ValidationError:
        return _from_newer_server(msgspec.msgpack.decode(frame))


def _from_newer_server(fields: dict[str, Any]) -> events.CallMessage:
    """Settings that we do not know are left out. Any other unknown message is only counted."""
    if settings := fields.get("settings"):
        known = {name: settings[name] for name in settings.keys() & Settings.__struct_fields__}
        with contextlib.suppress(msgspec.ValidationError):
            return FROM_SERVER.decode(msgspec.msgpack.encode(fields | {"settings": known}))
    return events.CallMessage(seq=fields.get("seq", 0))


def _at_clip_rate(pcm: bytes, rate_hz: int) -> bytes:
    if len(pcm) > 2 * rate_hz * LONGEST_CLIP_S:  # it may not fit a message
        raise CallError(f"the voice's clip is longer than {LONGEST_CLIP_S} s", "invalid_value")
    if len(pcm) % 2:
        raise CallError("a voice's clip must be whole 16-bit samples", "invalid_value")
    return to_pcm16(resample(from_pcm16(pcm), rate_hz, CLIP_RATE_HZ))


@contextlib.asynccontextmanager
async def connect(
    url: str = "ws://127.0.0.1:8998",
    *,
    rate_hz: int = 24000,
    api_key: str | None = None,
    model: str | None = None,
    voice_clip: bytes | None = None,
    voice_transcript: str = "",
    **settings: Any,
) -> AsyncIterator[Call]:
    """Open a call whose audio is mono 16-bit PCM at `rate_hz` both ways.

    `model` names one of the server's agents.

    `voice_clip` is such audio too, whose voice the agent takes, and `voice_transcript` is all that
    it says. If the server refuses it, the call ends. `settings` are keys of the config's
    `[session]` table. Raises `CallError`.
    """
    pcm = {"encoding": "pcm16", "rate_hz": rate_hz}
    try:
        call = Call(route_url(url, "duplex"), api_key)
        await call._handshake(
            Hello({"input_format": pcm, "output_format": pcm} | settings, model=model)
        )
    except (*_LINK_ERRORS, ValueError) as error:
        raise unreachable(url, error) from error
    listening = asyncio.create_task(call._listen())
    try:
        if voice_clip is not None:
            clip = await asyncio.to_thread(_at_clip_rate, voice_clip, rate_hz)
            await call.send(events.CloneVoice(clip, voice_transcript, id=_CLIP_ID))
        yield call
    finally:
        listening.cancel()
        call._error = call._error or CallError("the call is closed")
        if not call._events.full():
            call._events.put_nowait(call._error)
        if call._socket:
            await call._socket.close()

"""A caller talks over a WebSocket. Audio is framed beforehand, so sending it is one system call."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Event, State

from duplex.audio.formats import to_pcm16
from duplex.audio.resample import resample
from duplex.client.call import CallError, is_hang_up, route_url, wrong_agent
from duplex.load.callers.dialects import Dialect, Native, Realtime
from duplex.load.questions import Question
from duplex.load.scenario import FRAME_MS, Scenario
from duplex.session import events

_BUSY_STATUSES = {429, 503}
_BUSY_CODES = {"server_full", "server_draining", "session_limit_reached", "rate_limit_exceeded"}
_BUSY_CODES |= {"server_asleep"}


class BusyError(CallError):
    """The server is there, and has no room."""


class _Socket(ClientConnection):
    """A `_Socket` can hand over each message as it is parsed, which saves a task switch."""

    deliver: Callable[[bytes], None] | None = None
    _fragments: bytes | None = None

    def process_event(self, event: Event) -> None:
        if self.deliver and isinstance(event, Frame) and self._is_ours(event):
            message = (self._fragments or b"") + bytes(event.data)
            self._fragments = None if event.fin else message
            if event.fin:
                self.deliver(message)
        else:
            super().process_event(event)

    def _is_ours(self, frame: Frame) -> bool:
        if frame.opcode is Opcode.CONT:
            return self._fragments is not None
        return frame.opcode in (Opcode.TEXT, Opcode.BINARY)


class Dialler:
    """A `Dialler` opens the connections of a run, and holds the audio frames that they share."""

    def __init__(
        self, scenario: Scenario, questions: Sequence[Question], api_key: str | None
    ) -> None:
        self._scenario = scenario
        self._dialect: type[Dialect] = Native if scenario.native else Realtime
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else None
        self._frame_bytes = 2 * scenario.rate_hz * FRAME_MS // 1000
        self.silence = self._audio_frame(b"")
        self.audible_s = {question: question.audible_s() for question in questions}
        self.frames = {question: self._audio_frames(question) for question in questions}

    async def dial(self) -> "SocketLink":
        """Raises `CallError`."""
        scenario, dialect = self._scenario, self._dialect()
        try:
            async with asyncio.timeout(scenario.patience_s):
                socket = await connect(
                    route_url(scenario.url, dialect.route, scenario.model),
                    additional_headers=self._headers,
                    compression=None,
                    max_size=None,
                    open_timeout=None,
                    ping_interval=None,
                    close_timeout=2,
                    create_connection=_Socket,
                )
                assert isinstance(socket, _Socket)
                link = SocketLink(socket, dialect, self)
                try:
                    await link.handshake(scenario)
                except BaseException:
                    link.drop()
                    raise
                return link
        except TimeoutError:
            raise CallError(f"no session opened in {scenario.patience_s:g} s") from None
        except (OSError, ValueError, WebSocketException) as error:
            raise (BusyError if _means_busy(error) else CallError)(str(error)) from error

    def _audio_frames(self, question: Question) -> list[bytes]:
        pcm = to_pcm16(resample(question.samples, question.rate_hz, self._scenario.rate_hz))
        size = self._frame_bytes
        return [self._audio_frame(pcm[at : at + size]) for at in range(0, len(pcm), size)]

    def _audio_frame(self, pcm: bytes) -> bytes:
        message = self._dialect.audio(pcm.ljust(self._frame_bytes, b"\0"))
        return Frame(self._dialect.opcode, message).serialize(mask=True)


class SocketLink:
    """A `SocketLink` is a `CallerLink` over a WebSocket."""

    def __init__(self, socket: _Socket, dialect: Dialect, dialler: Dialler) -> None:
        self._socket = socket
        self._dialect = dialect
        self._dialler = dialler
        self._unsaid: Iterator[bytes] = iter(())
        self.model_leads = False

    async def handshake(self, scenario: Scenario) -> None:
        if self._dialect.server_speaks_first:
            await self._next_unless_refused()
        if scenario.model and not self._dialect.has_opened(scenario.model):
            raise wrong_agent(scenario.model)
        self._send(self._dialect.settings(scenario))
        while not isinstance(event := await self._next_unless_refused(), events.Opened):
            pass
        self.model_leads = event.model_leads

    async def listen(self, hear: Callable[[events.CallMessage, float], None]) -> str | None:
        """Returns how the connection ended, or None if the agent hung up."""

        def deliver(message: bytes) -> None:
            if event := self._dialect.read(message):
                hear(event, time.monotonic())

        self._socket.deliver = deliver
        try:
            while True:  # what came before the line above, and then only the close
                deliver(await self._socket.recv(decode=False))
        except ConnectionClosed as closed:
            if is_hang_up(closed):
                return None
            return f"the server ended the call: {closed.rcvd or 'no close frame'}"

    def say(self, question: Question) -> tuple[float, float]:
        self._unsaid = iter(self._dialler.frames[question])
        return self._dialler.audible_s[question]

    def send_frame(self) -> None:
        self._write(next(self._unsaid, self._dialler.silence))

    def report_played(self, response_id: str, played_ms: int) -> None:
        self._send(self._dialect.played(response_id, played_ms))

    def report_cut(self, response_id: str, played_ms: int) -> None:
        self._send(self._dialect.cut(response_id, played_ms))

    async def hang_up(self) -> None:
        await self._socket.close()

    def drop(self) -> None:
        self._socket.transport.abort()

    async def _next_unless_refused(self) -> events.CallMessage | None:
        event = self._dialect.read(await self._socket.recv(decode=False))
        if isinstance(event, events.Rejected):
            raise (BusyError if event.code in _BUSY_CODES else CallError)(event.message, event.code)
        return event

    def _send(self, message: bytes | None) -> None:
        if message:
            self._write(Frame(self._dialect.opcode, message).serialize(mask=True))

    def _write(self, frame: bytes) -> None:
        """Never waits. If the server stops reading, the caller's patience bounds the buffer."""
        transport = self._socket.transport
        if self._socket.protocol.state is State.OPEN and not transport.is_closing():
            transport.write(frame)


def _means_busy(error: Exception) -> bool:
    if isinstance(error, ConnectionClosed):
        return error.rcvd is not None and error.rcvd.code == CloseCode.TRY_AGAIN_LATER
    return isinstance(error, InvalidStatus) and error.response.status_code in _BUSY_STATUSES

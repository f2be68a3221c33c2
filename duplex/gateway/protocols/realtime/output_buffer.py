"""On WebRTC the server holds the audio that has not been played, so it knows what was heard."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from duplex.session import events
from duplex.session.events import Event, Played

_BYTES_PER_MS = 48  # of 16-bit PCM at 24 kHz
_FRAME_BYTES = 20 * _BYTES_PER_MS
_ACK_EVERY_BYTES = 200 * _BYTES_PER_MS


class Notice(NamedTuple):
    """A notice is the end of an `output_audio_buffer.` event's type, and the event's response."""

    what: str
    response_id: str


@dataclass
class _Reply:
    """A `_Reply` is one response's audio."""

    id: str
    unsent: bytearray = field(default_factory=bytearray)
    sent_bytes: int = 0
    acked_bytes: int = 0
    has_ended: bool = False

    def ack(self, epoch: int = 0) -> Played:
        self.acked_bytes = self.sent_bytes
        return Played(self.id, -(-self.sent_bytes // _BYTES_PER_MS), epoch=epoch)


class OutputBuffer:
    """An `OutputBuffer` is the session's player. It gives a frame whenever the track asks for one.

    The session sends no more than its lead beyond the last ack, and that bounds the buffer.
    """

    def __init__(self) -> None:
        self._replies: deque[_Reply] = deque()
        self._is_paused = self._has_waited = False
        self._cleared_id: str | None = None

    def take(self, event: Event) -> list[Notice | Played]:
        replies = self._replies
        match event:
            case events.AudioDelta(response_id, audio):
                if replies and replies[-1].id == response_id:
                    replies[-1].unsent += audio
                else:
                    replies.append(_Reply(response_id, bytearray(audio)))
                    return [Notice("started", response_id)]
            case events.ResponseEnded(response_id) if replies and replies[-1].id == response_id:
                replies[-1].has_ended = True
            case events.Paused() | events.Resumed():
                self._is_paused = isinstance(event, events.Paused)
            case events.Cleared():
                self._replies, self._is_paused = deque(), False
                if replies:
                    self._cleared_id = replies[-1].id
                    return [Notice("cleared", replies[-1].id), replies[-1].ack(event.epoch)]
            case events.OutputCleared(response_id):
                is_told, self._cleared_id = response_id and response_id == self._cleared_id, None
                return [] if is_told else [Notice("cleared", response_id or "")]
        return []

    def upcoming(self) -> bytes | bytearray:
        """Return the rest of the reply that is playing, without copying it."""
        return self._replies[0].unsent if self._replies else b""

    def next_frame(self) -> tuple[bytes | None, list[Notice | Played]]:
        """Return the next 20 ms, or None for silence, and what has come of it."""
        outputs: list[Notice | Played] = []
        while self._replies and self._replies[0].has_ended and not self._replies[0].unsent:
            outputs.append(Notice("stopped", self._replies.popleft().id))
        if self._is_paused or not (self._replies and (reply := self._replies[0]).unsent):
            return None, outputs
        # The rest of a frame may be on its way, and silence in the middle of a word is a click.
        if len(reply.unsent) < _FRAME_BYTES and not (reply.has_ended or self._has_waited):
            self._has_waited = True
            return None, outputs
        pcm, self._has_waited = bytes(reply.unsent[:_FRAME_BYTES]), False
        del reply.unsent[:_FRAME_BYTES]
        reply.sent_bytes += len(pcm)
        if not reply.acked_bytes or reply.sent_bytes - reply.acked_bytes >= _ACK_EVERY_BYTES:
            outputs.append(reply.ack())
        return pcm.ljust(_FRAME_BYTES, b"\0"), outputs

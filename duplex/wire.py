"""The native protocol adds these messages to the session's own. Both of its ends use them."""

from collections import deque
from functools import reduce
from operator import or_
from typing import Any

import msgspec

from duplex.session.events import CallMessage, Command, CommandId, Event

_encode = msgspec.msgpack.Encoder().encode
_NUMBERED = Event, Command


class Hello(CallMessage, forbid_unknown_fields=True, omit_defaults=True):
    """A hello is a client's first message. With a token it resumes from the event after `ack`.

    If the server cannot do that, a snapshot opens a session that carries on from it.
    """

    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    token: str | None = None
    api_key: str | None = None
    wants_snapshots: bool = False
    snapshot: bytes | None = None
    model: str | None = None
    """The call is with this one of the server's agents."""


class Welcome(CallMessage):
    """A welcome is the server's first message. The client resends whatever came after `ack`."""

    token: str
    resume_grace_s: float
    voices: list[str]
    restored: bool = False
    """This is a new session, made from the snapshot. Both sides count from 1 again."""
    default_instructions: str | None = None
    """The session would have these if its hello gave none. A restored session does not know."""


class Waking(CallMessage):
    """The stages are waking, so `opened` will be late. Commands are kept until then."""


class Snapshot(CallMessage):
    """The snapshot is now its first `keep` bytes and then `tail`. It covers commands to `ack`."""

    keep: int
    tail: bytes


class Ack(CallMessage):
    """An `Ack` carries `ack` when there is no other message to carry it."""


class Envelope(msgspec.Struct):
    """An envelope is as much as can be read of a message that is not understood."""

    seq: int = 0
    id: CommandId | None = None


def _decoder(*kinds: type[CallMessage]) -> msgspec.msgpack.Decoder[CallMessage]:
    union: Any = reduce(or_, kinds)
    return msgspec.msgpack.Decoder(union)


FROM_CLIENT = _decoder(Hello, Ack, *Command.__subclasses__())
FROM_SERVER = _decoder(Welcome, Waking, Ack, Snapshot, *Event.__subclasses__())


class Stream:
    """A `Stream` numbers one side's messages, and keeps those that the other may have missed."""

    def __init__(self, max_bytes: int) -> None:
        self.received = 0
        self._sent = 0
        self._kept: deque[bytes] = deque()
        self._kept_bytes = 0
        self._max_bytes = max_bytes

    def encode(self, message: CallMessage) -> bytes:
        """Commands and events are numbered and kept. When too many are, the oldest are lost."""
        message.ack = self.received
        if not isinstance(message, _NUMBERED):
            return _encode(message)
        message.seq = self._sent + 1
        frame = _encode(message)
        self._sent = message.seq
        self._kept.append(frame)
        self._kept_bytes += len(frame)
        while self._kept_bytes > self._max_bytes:
            self._kept_bytes -= len(self._kept.popleft())
        return frame

    def confirm(self, ack: int) -> None:
        while self._kept and self._sent - len(self._kept) < ack:
            self._kept_bytes -= len(self._kept.popleft())

    def missed_after(self, ack: int) -> list[bytes] | None:
        """The frames to send again, or None if some of them are no longer kept."""
        if not self._sent - len(self._kept) <= ack <= self._sent:
            return None
        self.confirm(ack)
        return list(self._kept)

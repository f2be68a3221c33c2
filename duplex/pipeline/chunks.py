"""A chunk is what travels in a ring: a stamp, and a payload or a signal."""

from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import Any, Generic, TypeVar

import msgspec

from duplex.stage.contract import EndReason
from duplex.stage.payloads import Payload

Body = TypeVar("Body")


class Signal(msgspec.Struct, tag=lambda name: f"!{name}", array_like=True, frozen=True):
    """A `Signal` is news about a job or a session, as opposed to its data."""


class End(Signal, frozen=True):
    """`End` is a job's last chunk on an edge. It is numbered like the payloads before it."""

    reason: EndReason = "complete"
    parts: int = 1
    """A job's path may fork. This is then 1/`parts` of its end, and the session awaits the rest."""


class Failed(Signal, frozen=True):
    """`Failed` ends a job, and goes from any stage straight to the session."""

    message: str
    is_refusal: bool = False
    """The input is at fault, and would fail again."""
    share_that_fits: float | None = None
    """Of a prompt that was refused for its length."""


class Resend(Signal, frozen=True):
    """`Resend` tells a session's end that a prompt has named media which the stage lacks."""


class Cancelled(Signal, frozen=True):
    """`Cancelled` wakes the stages of a job, so that they see on the board that it is gone."""


class Left(Signal, frozen=True):
    """`Left` tells every stage that a session has closed."""


class Gone(Signal, frozen=True):
    """`Gone` tells every stage that a gateway has died, with the sessions in this range."""

    start: int
    stop: int


class Expect(Signal, frozen=True):
    """`Expect` tells a remote stage that a caller is speaking, so that work is likely to follow."""


Outcome = Payload | End | Failed
"""A session is given these for a job: its payloads, and last how it ended."""


class Stamp(msgspec.Struct, array_like=True, frozen=True):
    """A `Stamp` says whose work a chunk is."""

    session: int
    turn: int
    epoch: int
    job: int


class Chunk(msgspec.Struct, Generic[Body], array_like=True, frozen=True):
    """A `Chunk` is one message in a ring. `seq` counts its job's chunks on that edge."""

    stamp: Stamp
    seq: int
    body: Body


def decoder(payloads: Iterable[type[Payload]]) -> msgspec.msgpack.Decoder[Chunk[Payload | Signal]]:
    """A decoder for chunks that carry a signal or one of `payloads`."""
    bodies: list[Any] = [End, Failed, Resend, Cancelled, Left, Gone, Expect, *payloads]
    return msgspec.msgpack.Decoder(Chunk[reduce(or_, bodies)])  # type: ignore[misc]


def gap(seq: int, expected: int) -> str:
    return f"chunk {seq} of a job arrived where chunk {expected} was due"

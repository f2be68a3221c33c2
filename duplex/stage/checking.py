"""With these, a stage tells `duplex check` how to exercise it and what memory it needs."""

from collections.abc import Sequence
from typing import NamedTuple

from duplex.stage.payloads import Payload


class Sample(NamedTuple):
    """A `Sample` is the input of one job. It should be the most work that a caller makes."""

    payloads: Sequence[Payload]
    """They are given one by one, each when the stage has finished with the one before."""
    call_s: float
    """The length of a call in which a caller makes this much work."""
    opening: Sequence[Payload] = ()
    """These go first, and the time that they take is not counted."""
    ends: bool = True
    """If not, the job is cancelled once the stage has taken it all, as when a caller hangs up."""


class Footprint(NamedTuple):
    """A `Footprint` estimates the memory of a stage before it is loaded."""

    device: str
    """It is "cpu", "cuda" or "cuda:N"."""
    weights_bytes: int
    caller_bytes: int = 0
    """What each row of `batch_size` adds when its context is full."""

"""Each gateway has a seat at the stages: its own rings, board cells and range of numbers.

A session's number says whose it is, so a stage needs no table to send its output home. A gateway
that is restarted gets a new range, so nothing that its predecessor left can be taken for its own.
"""

from typing import NamedTuple

from duplex.config.routes import SESSION

_GATEWAY_SHIFT = 54
_LIFE_SHIFT = 38
_LIVES = 1 << (_GATEWAY_SHIFT - _LIFE_SHIFT)


class Seat(NamedTuple):
    """Seat 0 is that of the process which runs the stages. `life` counts a gateway's restarts."""

    gateway: int = 0
    life: int = 0

    @property
    def numbers(self) -> range:
        """Its sessions and its jobs are numbered from this range."""
        first = self.gateway << _GATEWAY_SHIFT | self.life % _LIVES << _LIFE_SHIFT
        return range(first, first + (1 << _LIFE_SHIFT))

    @property
    def end(self) -> str:
        """The name of its end of the rings."""
        return f"{SESSION}[{self.gateway}]" if self.gateway else SESSION


def home_of(session: int) -> str:
    """Return the end of the rings at which a session is."""
    return Seat(session >> _GATEWAY_SHIFT).end

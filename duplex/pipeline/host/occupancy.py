"""All gateways see how many sessions each set of replicas has, so that none is given too many."""

import math
import mmap

from duplex.config.replicas import Replicas
from duplex.ipc.memory import allocate

_WORD_BYTES = 8


class Occupancy:
    """`Occupancy` is one gateway's view of a table in shared memory, in which it writes one row.

    A column is a slot: the remainder of a session's number, which decides its replicas.
    """

    def __init__(self, fd: int, gateway: int = 0, seats: int = 1) -> None:
        self._cells = memoryview(mmap.mmap(fd, 0)).cast("q")
        self._gateway = gateway
        self.slots = len(self._cells) // seats
        self._own = self._cells[gateway * self.slots : (gateway + 1) * self.slots]

    @staticmethod
    def create(replicas: Replicas, seats: int = 1) -> int:
        """Return the descriptor of an empty table."""
        return allocate(seats * math.lcm(*map(len, replicas.values())) * _WORD_BYTES)

    def enter(self) -> int:
        """Take the emptiest slot. Among equals each gateway prefers another, as two may race."""
        slots = self.slots
        slot = min(
            range(slots), key=lambda at: (sum(self._cells[at::slots]), (at - self._gateway) % slots)
        )
        self._own[slot] += 1
        return slot

    def leave(self, session: int) -> None:
        self._own[session % self.slots] -= 1

    def clear(self) -> None:
        """Forget the sessions that a dead gateway has left in this row."""
        for slot in range(self.slots):
            self._own[slot] = 0

"""A doorbell is a pipe that wakes the other end of a ring and says how far this end has come.

Python has no memory fences, so a position never passes through shared memory. It is written to
the pipe, and the kernel's lock on the pipe orders everything stored before the write ahead of
everything loaded after the read, on any processor.

No wake-up is lost, because the news and the wake-up are the same eight bytes. There is no flag to
test before sleeping: the pipe stays readable until the position has been taken out of it.
"""

import os
import struct
from functools import reduce
from operator import or_

_NOTE = struct.Struct("Q")  # position * 2 + asks; pipe writes this small are never split
_READ_BYTES = 4096


def open_pipe() -> tuple[int, int]:
    """Return the (listening, ringing) descriptors of a new doorbell."""
    listening, ringing = os.pipe()
    os.set_blocking(listening, False)
    os.set_blocking(ringing, False)
    return listening, ringing


def ring(fd: int, position: int, *, ask: bool = False) -> bool:
    """Announce `position`, and maybe ask for the other end's. Return False if the pipe is full."""
    try:
        os.write(fd, _NOTE.pack(position << 1 | ask))
    except BlockingIOError:
        return False
    return True


def listen(fd: int) -> tuple[int, bool]:
    """Return the latest position announced (0 if none), and whether ours was asked for."""
    try:
        notes = memoryview(os.read(fd, _READ_BYTES)).cast("Q")
    except BlockingIOError:
        return 0, False
    return notes[-1] >> 1 if notes else 0, reduce(or_, notes, 0) & 1 == 1

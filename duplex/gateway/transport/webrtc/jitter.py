"""The jitter buffer turns the caller's packets into unbroken audio. It is told the time.

What listens is a session and not a loudspeaker, so uneven arrival does no harm. A packet that comes
in order is passed on at once, and only one that follows a gap waits.
"""

import math

from duplex.audio.libopus import Decoder
from duplex.audio.opus import CLOCK_HZ, RATE_HZ

_REORDER_S = 0.03
# With no packet for this long, time goes on as silence, or a turn would never end.
_STALL_S = 0.2
_MAX_GAP_SAMPLES = RATE_HZ
# Two bytes can stand for 120 ms. Audio may come this far ahead of twice the pace of speech.
_BURST_SAMPLES = 10 * RATE_HZ


class JitterBuffer:
    """A `JitterBuffer` orders packets, decodes them and conceals those that were lost."""

    def __init__(self) -> None:
        self.received = self.lost = 0
        """A packet that came too late or too fast counts as lost."""
        self.next_number = 0
        """The sequence number that is due, counted on past 16 bits."""
        self._decoder = Decoder()
        self._waiting: dict[int, tuple[int, bytes]] = {}
        self._gives_up_at = math.inf
        self._next_timestamp: int | None = None
        self._heard_at = math.inf
        self._filled = 0  # samples of silence since the last packet
        self._allowance: float = _BURST_SAMPLES

    def push(self, number: int, timestamp: int, packet: bytes, now: float) -> bytes:
        """Take a packet, and return the PCM that is now ready."""
        if self._next_timestamp is None:
            self.next_number, self._next_timestamp, self._heard_at = number, timestamp, now
        if (ahead := (number - self.next_number) & 0xFFFF) >= 0x8000:
            return b""
        earned = 2 * RATE_HZ * (now - self._heard_at)
        self._allowance, self._heard_at = min(_BURST_SAMPLES, self._allowance + earned), now
        self._waiting[self.next_number + ahead] = timestamp, packet
        return self._release(now)

    def advance(self, now: float) -> bytes:
        """Return the PCM that the passing of time has made ready."""
        if self._waiting:
            return self._release(now)
        if now - self._heard_at < _STALL_S:
            return b""
        samples = min(_MAX_GAP_SAMPLES, int((now - self._heard_at) * RATE_HZ) - self._filled)
        self._filled += samples
        return bytes(2 * samples)

    def _release(self, now: float) -> bytes:
        pcm = b""
        while self._waiting:
            if self.next_number not in self._waiting:
                self._gives_up_at = min(self._gives_up_at, now + _REORDER_S)
                if now < self._gives_up_at:
                    break
                first = min(self._waiting)
                self.lost += first - self.next_number
                self.next_number = first
            pcm += self._decode(*self._waiting.pop(self.next_number))
            self.next_number += 1
        else:
            self._gives_up_at = math.inf
        return pcm

    def _decode(self, timestamp: int, packet: bytes) -> bytes:
        assert self._next_timestamp is not None
        if self._allowance <= 0:
            self.lost += 1
            return b""
        ticks = (timestamp - self._next_timestamp + 2**31) % 2**32 - 2**31
        gap = min(_MAX_GAP_SAMPLES, ticks * RATE_HZ // CLOCK_HZ - self._filled)
        concealed = self._decoder.conceal(gap, packet) if gap > 0 else b""
        pcm = self._decoder.decode(packet)
        self._next_timestamp, self._filled = timestamp + len(pcm) // 2 * CLOCK_HZ // RATE_HZ, 0
        self._allowance -= (len(concealed) + len(pcm)) // 2
        self.received += 1
        return concealed + pcm

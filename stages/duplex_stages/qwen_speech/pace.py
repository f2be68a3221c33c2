"""The models set their own pace, so another `speed` is made from their sound, at the same pitch."""

import numpy as np

from duplex.audio.formats import Samples

_HOP_S = 0.02
_REACH_S = 0.008  # either way, which spans a period of the lowest voice


class Pacer:
    """A `Pacer` is WSOLA: each hop fades into the most similar piece near where it should be.

    Its output is the same however its input is cut up.
    """

    def __init__(self, rate_hz: int, speed: float) -> None:
        self.speed = speed
        self._hop, self._reach = round(_HOP_S * rate_hz), round(_REACH_S * rate_hz)
        self._fade = np.sin(np.linspace(0, np.pi / 2, self._hop, dtype=np.float32)) ** 2
        self._held = np.zeros(0, np.float32)
        self._start = 0  # where `_held` begins in the input
        self._follows = 0  # where the input goes on from the last hop
        self._made = 0

    def push(self, sound: Samples) -> Samples:
        self._held, hops = np.concatenate([self._held, sound]), [sound[:0]]
        while True:
            due = round(self._made * self.speed)
            first, stop = max(0, due - self._reach), due + self._reach + self._hop
            if max(stop, self._follows + self._hop) > self._start + len(self._held):
                break
            natural = self._held[self._follows - self._start :][: self._hop]
            near = self._held[first - self._start : stop - self._start]
            energies = np.correlate(near**2, np.ones_like(natural))
            best = int(np.argmax(np.correlate(near, natural) / np.sqrt(energies + 1e-9)))
            hops.append(natural + self._fade * (near[best : best + self._hop] - natural))
            self._follows, self._made = first + best + self._hop, self._made + self._hop
        used = min(first, self._follows) - self._start
        self._held, self._start = self._held[used:], self._start + used
        return np.concatenate(hops)

    def end(self) -> Samples:
        """Return the rest, which brings the whole to the input's length over the speed."""
        owed = round((self._start + len(self._held)) / self.speed) - self._made
        return self.push(np.zeros(3 * self._hop + 2 * self._reach, np.float32))[: max(0, owed)]

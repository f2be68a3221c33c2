"""Capacity is how many callers the stage processes have time for, by what a caller costs.

Headroom falls only once callers are waiting. Capacity is known beforehand, so it also limits a
crowd that arrives all at once. Calls are measured in wall time, so a busy machine has less of it.
"""

import math
from collections.abc import Sequence

# Turns come at random, so a process that is busier than this has long queues.
_MAX_BUSY = 0.8
_MEMORY_S = 30
# The estimate from the start counts for as much as this many seconds of calls, about two turns.
_ESTIMATE_WEIGHT_S = 20


class Capacity:
    """A `Capacity` follows the share of each process that one caller takes."""

    def __init__(
        self,
        now: float,
        demands_s: Sequence[float],
        estimates: Sequence[float],
        *,
        is_steady: bool = False,
    ) -> None:
        """`estimates` are the shares to expect until calls have shown their own.

        The load `is_steady` if the model leads, since it then has no turns.
        """
        self._max_busy = 1 if is_steady else _MAX_BUSY
        self._at = now
        self._demands_s = demands_s
        self._estimates = estimates
        self._recent_s = [0.0] * len(demands_s)
        self._calls_s = 0.0

    def measure(self, now: float, demands_s: Sequence[float], calls: int) -> None:
        """Take each process's total demand so far, and the calls that were open since last time."""
        kept = math.exp((self._at - now) / _MEMORY_S)
        self._calls_s = kept * self._calls_s + (1 - kept) * _MEMORY_S * calls
        self._recent_s = [
            kept * recent_s + demand_s - before_s
            for recent_s, demand_s, before_s in zip(
                self._recent_s, demands_s, self._demands_s, strict=True
            )
        ]
        self._at, self._demands_s = now, demands_s

    def places(self, at_most: int) -> int:
        """How many callers fit, which is one at least."""
        share = max(
            (recent_s + estimate * _ESTIMATE_WEIGHT_S) / (self._calls_s + _ESTIMATE_WEIGHT_S)
            for recent_s, estimate in zip(self._recent_s, self._estimates, strict=True)
        )
        if self._calls_s < _ESTIMATE_WEIGHT_S:  # those who have just come have not yet spoken
            share = max(share, *self._estimates)
        return at_most if at_most * share <= self._max_busy else max(1, int(self._max_busy / share))

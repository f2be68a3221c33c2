"""What a soak has done, and what it has found wrong."""

import math
import time
from collections import Counter

_OUTAGE_S = 15  # by then a frozen gateway has been killed, and a slow reader has noticed


class Tally:
    def __init__(self):
        self.counts = Counter()
        self.violations = Counter()
        self.doomed_ports = set()
        """Those of the clients that were connected to a gateway as it was struck."""
        self.gateway_struck_at = -math.inf

    @property
    def has_just_lost_a_gateway(self):
        return time.monotonic() - self.gateway_struck_at < _OUTAGE_S

    def count(self, what, times=1):
        self.counts[what] += times

    def violate(self, kind, detail):
        self.violations[kind] += 1
        print(f"{kind}: {detail}", flush=True)

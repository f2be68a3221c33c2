"""What a soak has done, and what it has found wrong."""

from collections import Counter


class Tally:
    def __init__(self):
        self.counts = Counter()
        self.violations = Counter()

    def count(self, what, times=1):
        self.counts[what] += times

    def violate(self, kind, detail):
        self.violations[kind] += 1
        print(f"{kind}: {detail}", flush=True)

"""A server's gateways count what they hold by name, so that limits apply to them all together."""

import time
from collections import Counter, defaultdict


class Holds:
    """`Holds` knows how often each gateway holds each name. A server has one."""

    def __init__(self) -> None:
        self._held: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._spent: dict[str, float] = {}

    def take(self, gateway: int, name: str, limit: int) -> bool:
        """Hold a name once more, unless it is already held `limit` times."""
        if has_room := self.count(name) < limit:
            self.hold(gateway, name)
        return has_room

    def hold(self, gateway: int, name: str) -> None:
        self._held[name][gateway] += 1

    def give_back(self, gateway: int, name: str) -> None:
        self._held[name] -= Counter([gateway])
        if not self._held[name]:
            del self._held[name]

    def count(self, name: str) -> int:
        return self._held[name].total() if name in self._held else 0

    def holder(self, name: str) -> int | None:
        """Return the gateway that came to hold the name last, if any holds it."""
        return next(reversed(self._held.get(name, {})), None)

    def first_holder(self, name: str) -> int | None:
        """Return the gateway that has held the name for longest, if any holds it."""
        return next(iter(self._held.get(name, {})), None)

    def spend(self, name: str, until: float) -> bool:
        """Return True only the first time. The name is remembered until that Unix time."""
        now = time.time()
        self._spent = {each: at for each, at in self._spent.items() if at >= now}
        is_new = name not in self._spent
        self._spent.setdefault(name, until)
        return is_new

    def forget(self, gateway: int) -> None:
        """Give back all that a dead gateway held."""
        for name, counts in list(self._held.items()):
            del counts[gateway]
            if not counts:
                del self._held[name]

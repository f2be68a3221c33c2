"""Admission counts the calls of all gateways against the server's limits."""

import itertools
import time
from collections import Counter
from typing import NamedTuple

from duplex.config.schema import Config
from duplex.pipeline.host.pipeline import Pipeline
from duplex.server.capacity import Capacity
from duplex.server.headroom import Headroom
from duplex.server.sleep import Sleep, State, asleep
from duplex.session.events import RefusedError


class Status(NamedTuple):
    """A `Status` is what health checks are told."""

    sessions: int
    trouble: str | None
    """Why new callers had better go elsewhere, or None."""
    sleep: State


class Admission:
    """`Admission` gives each session a numbered place, or refuses it. A server has one."""

    def __init__(self, config: Config, pipeline: Pipeline, sleep: Sleep) -> None:
        self._config = config.server
        self._pipeline = pipeline
        self._sleep = sleep
        self._numbers = itertools.count()
        self.gateways: dict[int, int] = {}
        """By its place, the gateway of each session."""
        self._calls: dict[int, str | None] = {}  # those that have not ended, with their secrets
        self._lag_s = 0.0
        self._headroom = Headroom(time.monotonic(), self._waits_s())
        self._capacity = Capacity(
            time.monotonic(),
            pipeline.demands_s(),
            pipeline.estimate_shares(),
            is_steady=config.abilities.lead is not None,
        )
        self.refusals: Counter[str] = Counter()
        self._is_draining = False

    def __len__(self) -> int:
        return len(self.gateways)

    def admit(self, gateway: int, secret_id: str | None) -> int:
        """Return the place of a new session. Raises `RefusedError`."""
        server = self._config
        if self._is_draining:
            self.refusals["draining"] += 1
            raise RefusedError("server_draining", "the server is shutting down; call again")
        if self._sleep.is_closed():
            self.refusals["asleep"] += 1
            raise asleep()
        if secret_id and [*self._calls.values()].count(secret_id) >= server.secret_share:
            self.refusals["secret"] += 1
            cause = f"one client secret may hold {server.secret_share} of the sessions at once"
            raise RefusedError("secret_in_use", f"{cause}; close one, or mint another secret")
        # Calls that have ended hold no place, unless more of them linger than there are places.
        calls = max(len(self._calls), len(self) - server.max_sessions)
        if calls >= server.max_sessions:
            raise self._refusal("sessions", f"all {server.max_sessions} sessions are in use")
        if calls >= self.places() or (calls and self.headroom() < server.min_headroom):
            raise self._refusal("headroom", f"its {calls} calls leave no time for another")
        place = next(self._numbers)
        self.gateways[place], self._calls[place] = gateway, secret_id
        return place

    def end_call(self, place: int) -> None:
        """The session lingers until it has finished its last work."""
        self._calls.pop(place, None)

    def leave(self, place: int) -> None:
        self.end_call(place)
        del self.gateways[place]

    def forget(self, gateway: int) -> None:
        """Free the places of a gateway that has died."""
        for place in [place for place, at in self.gateways.items() if at == gateway]:
            self.leave(place)

    def refuse_newcomers(self) -> None:
        self._is_draining = True

    def review(self, lag_s: float) -> None:
        """Take how late a gateway's timer has been since its last review. Their mean counts."""
        self._lag_s += lag_s / max(1, self._pipeline.seats - 1)
        self.headroom()
        self.places()

    def status(self) -> Status:
        trouble = self._sleep.trouble() or self._pipeline.trouble
        trouble = "the server is shutting down" if self._is_draining else trouble
        return Status(len(self), trouble, self._sleep.state())

    def load(self) -> float:
        """The share of the places that are taken, or 1 if there is no time for another call."""
        if self.gateways and self.headroom() < self._config.min_headroom:
            return 1
        return min(1, len(self) / self.places())

    def headroom(self) -> float:
        return self._headroom.measure(time.monotonic(), self._waits_s())

    def places(self) -> int:
        """How many calls the server has time for now, up to `max_sessions`."""
        server = self._config
        self._capacity.measure(time.monotonic(), self._pipeline.demands_s(), len(self._calls))
        is_by_count = not server.min_headroom
        return server.max_sessions if is_by_count else self._capacity.places(server.max_sessions)

    def _waits_s(self) -> list[float]:
        return [self._lag_s, *self._pipeline.crowded_s()]

    def _refusal(self, limit: str, cause: str) -> RefusedError:
        self.refusals[limit] += 1
        return RefusedError("server_full", f"the server is full: {cause}; try again later")

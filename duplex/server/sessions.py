"""The open sessions are counted against the server's limits, and one timer serves them all."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from operator import countOf

import structlog

from duplex.config.kinds import find_kind
from duplex.config.replicas import flatten, replicate
from duplex.config.schema import Config
from duplex.memory import give_back_memory
from duplex.pipeline.host.pipeline import Pipeline
from duplex.server.actor import SessionActor
from duplex.server.capacity import Capacity
from duplex.server.guest import Guest
from duplex.server.headroom import Headroom
from duplex.server.herald import Herald
from duplex.server.observer import Observe
from duplex.session.events import Event, RefusedError

_SWEEP_S = 0.02
_REVIEW_S = 0.2
_TIDY_AFTER_S = 1.0  # from the end of the last call, so that no call feels it

BackPressure = Callable[[str, int], Awaitable[None]]
"""It waits until an observer has room for this many more bytes from the session with this id."""


class Sessions:
    """`Sessions` admits, wakes and releases the server's sessions."""

    def __init__(
        self,
        config: Config,
        pipeline: Pipeline,
        observe: Sequence[Observe],
        on_lag: Callable[[float], None],
        back_pressure: Sequence[BackPressure] = (),
    ) -> None:
        self._config = config
        self._pipeline = pipeline
        self._observe = list(observe)
        stages = flatten(replicate(config.stages))
        if remote := [name for name, stage in stages.items() if find_kind(stage.kind).remote]:
            self._observe.append(lambda *_: Herald(config, partial(pipeline.client.expect, remote)))
        self._on_lag = on_lag
        self._back_pressure = back_pressure
        self._sessions: set[SessionActor] = set()
        self._closing: set[SessionActor] = set()
        self._guests: dict[SessionActor, Guest] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._lag_s = self._reviews_at = 0.0
        self._headroom = Headroom(time.monotonic(), self._waits_s())
        self._capacity = Capacity(
            time.monotonic(),
            pipeline.demands_s(),
            pipeline.estimate_shares(),
            is_steady=config.abilities.lead is not None,
        )
        self.refusals: Counter[str] = Counter()
        self.is_draining = False
        self._drained = asyncio.Event()

    def __len__(self) -> int:
        return len(self._sessions)

    def admit(
        self,
        on_event: Callable[[Event], None],
        on_crash: Callable[[], None],
        guest: Guest | None = None,
    ) -> SessionActor:
        """Make a session, which the caller must `Open` and `release`. Raises `RefusedError`."""
        server = self._config.server
        if self.is_draining:
            self.refusals["draining"] += 1
            raise RefusedError("server_draining", "the server is shutting down; call again")
        secret_ids = (each.secret_id for each in self._guests.values())
        if guest and countOf(secret_ids, guest.secret_id) >= server.secret_share:
            self.refusals["secret"] += 1
            cause = f"one client secret may hold {server.secret_share} of the sessions at once"
            raise RefusedError("secret_in_use", f"{cause}; close one, or mint another secret")
        # Calls that have ended hold no place, unless more of them linger than there are places.
        calls = len(self) - min(len(self._closing), server.max_sessions)
        if calls >= server.max_sessions:
            raise self._refusal("sessions", f"all {server.max_sessions} sessions are in use")
        if calls >= self.places() or (calls and self.headroom() < server.min_headroom):
            raise self._refusal("headroom", f"its {calls} calls leave no time for another")
        observe: Sequence[Observe] = [*self._observe, lambda *_: guest] if guest else self._observe
        session = SessionActor(
            self._config, self._pipeline.client, observe, on_event, on_crash, self._forget
        )
        self._sessions.add(session)
        if len(self) == 1:
            if self._timer:
                self._timer.cancel()
            self._sweep(time.monotonic())
        if guest:  # after that sweep, since its codec is not yet ready to hang up
            self._guests[session] = guest
        return session

    async def make_room(self, session: SessionActor, size_bytes: int) -> None:
        """Hold back a client's next message while it floods the session's observers."""
        for wait_for_room in self._back_pressure:
            await wait_for_room(session.id, size_bytes)

    def release(self, session: SessionActor, reason: str) -> None:
        """End a call. Its session lingers until it has finished its last work."""
        self._guests.pop(session, None)
        self._closing |= {session} & self._sessions
        session.close(reason)

    def close(self) -> None:
        for session in list(self._sessions):
            session.finish()

    def _forget(self, session: SessionActor) -> None:
        self._sessions.discard(session)
        self._closing.discard(session)
        if self._timer and not self._sessions:
            self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(_TIDY_AFTER_S, give_back_memory)
        if self.is_draining and not self._sessions:
            self._drained.set()

    async def drain(self) -> None:
        """Refuse newcomers from now on, and wait until the last session has been released."""
        self.is_draining = True
        if self._sessions:
            await self._drained.wait()

    def headroom(self) -> float:
        return self._headroom.measure(time.monotonic(), self._waits_s())

    def places(self) -> int:
        """How many calls the server has time for now, up to `max_sessions`."""
        server, calls = self._config.server, len(self) - len(self._closing)
        self._capacity.measure(time.monotonic(), self._pipeline.demands_s(), calls)
        is_by_count = not server.min_headroom
        return server.max_sessions if is_by_count else self._capacity.places(server.max_sessions)

    def _end_silent_calls(self, now: float) -> None:
        limit_s = self._config.server.max_secret_silence_s
        for session, guest in list(self._guests.items()):
            if now - guest.spoke_at > limit_s:
                structlog.get_logger(session=session.id).info("silent session ended")
                guest.hang_up(RefusedError("session_idle", f"nobody has spoken for {limit_s:g} s"))

    def _waits_s(self) -> list[float]:
        return [self._lag_s, *self._pipeline.crowded_s()]

    def _refusal(self, limit: str, cause: str) -> RefusedError:
        self.refusals[limit] += 1
        return RefusedError("server_full", f"the server is full: {cause}; try again later")

    def _sweep(self, due_at: float) -> None:
        now = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep, now + _SWEEP_S)
        self._lag_s += (lag_s := max(0, now - due_at))
        self._on_lag(lag_s)
        for session in [session for session in self._sessions if session.wake_at <= now]:
            session.wake()
        if now >= self._reviews_at:
            self._reviews_at = now + _REVIEW_S
            self.headroom()
            self.places()
            self._end_silent_calls(now)

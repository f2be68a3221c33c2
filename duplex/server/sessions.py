"""A gateway's open sessions are kept here, and one timer serves them all.

In a crowd, the sweeps of that timer also do the sessions' routine work. It costs less all together,
and goes in short slices, between which the loop serves whoever is waiting for an answer.
"""

import asyncio
import math
import statistics
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import structlog

from duplex.config.kinds import find_kind
from duplex.config.replicas import flatten, replicate
from duplex.config.schema import Config
from duplex.memory import give_back_memory
from duplex.pipeline.host.client import PipelineClient
from duplex.server.actor import SessionActor
from duplex.server.admission import Admission
from duplex.server.guest import Guest
from duplex.server.herald import Herald
from duplex.server.observer import Observe
from duplex.session.events import Event, RefusedError

_SWEEP_S = 0.02
_SLICE_S = 0.001
_REVIEW_S = 0.2
_MIN_CROWD = 8
# A loop that is usually this late is behind. Sending is much of its work, so for a while it sends
# longer pieces of each reply, at the cost of a small part of the audio that clients have in hand.
_BEHIND_LAG_S = 0.002
_CATCH_UP_S = 2.0
_MAX_SLACK_S, _MAX_SLACK_SHARE = 0.04, 0.25
_TIDY_AFTER_S = 1.0  # from the end of the last call, so that no call feels it

BackPressure = Callable[[str, int], Awaitable[None]]
"""It waits until an observer has room for this many more bytes from the session with this id."""


class Sessions:
    """`Sessions` admits, wakes and releases one gateway's sessions."""

    def __init__(
        self,
        config: Config,
        client: PipelineClient,
        admission: Admission,
        observe: Sequence[Observe],
        on_lags: Callable[[list[float]], None],
        back_pressure: Sequence[BackPressure] = (),
    ) -> None:
        self._config = config
        self._client = client
        self._admission = admission
        self._observe = list(observe)
        stages = flatten(replicate(config.stages))
        if remote := [name for name, stage in stages.items() if find_kind(stage.kind).remote]:
            self._observe.append(lambda *_: Herald(config, partial(client.expect, remote)))
        self._on_lags = on_lags
        self._back_pressure = back_pressure
        self._sessions: dict[SessionActor, int] = {}  # with their places
        self._guests: dict[SessionActor, Guest] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._due: deque[SessionActor] = deque()
        self._is_slicing = self._is_sweeping = False
        self._lags_s: list[float] = []
        self._max_slack_s = min(_MAX_SLACK_S, _MAX_SLACK_SHARE * config.playback.lead_ms / 1000)
        self._reviews_at = self._behind_until = 0.0
        self._is_empty = asyncio.Event()

    def __len__(self) -> int:
        return len(self._sessions)

    def reserve(self, guest: Guest | None = None) -> int:
        """Take a place, to `admit` a session to or else to `give_up`. Raises `RefusedError`."""
        return self._admission.admit(self._client.seat.gateway, guest.secret_id if guest else None)

    def give_up(self, place: int) -> None:
        self._admission.leave(place)

    def admit(
        self,
        place: int,
        on_event: Callable[[Event], None],
        on_crash: Callable[[], None],
        guest: Guest | None = None,
    ) -> SessionActor:
        """Make a session, which the caller must `Open` and `release`."""
        observe: Sequence[Observe] = [*self._observe, lambda *_: guest] if guest else self._observe
        session = SessionActor(
            self._config, self._client, observe, on_event, on_crash, self._forget, self._queue
        )
        self._sessions[session] = place
        self._is_empty.clear()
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
        if session in self._sessions:
            self._admission.end_call(self._sessions[session])
        session.close(reason)

    def close(self) -> None:
        for session in list(self._sessions):
            session.finish()

    def _forget(self, session: SessionActor) -> None:
        self._admission.leave(self._sessions.pop(session))
        if self._timer and not self._sessions:
            self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(_TIDY_AFTER_S, give_back_memory)
            self._is_empty.set()

    async def drain(self) -> None:
        """Refuse newcomers from now on, and wait until the last session has been released."""
        self._admission.refuse_newcomers()
        if self._sessions:
            await self._is_empty.wait()

    def _end_silent_calls(self, now: float) -> None:
        limit_s = self._config.server.max_secret_silence_s
        for session, guest in list(self._guests.items()):
            if now - guest.spoke_at > limit_s:
                structlog.get_logger(session=session.id).info("silent session ended")
                guest.hang_up(RefusedError("session_idle", f"nobody has spoken for {limit_s:g} s"))

    def _sweep(self, due_at: float) -> None:
        """A sweep waits a little for the slices to finish, and then does what they have left.

        So overload makes answers late before it breaks replies. Both delays count as lag.
        """
        loop = asyncio.get_running_loop()
        if self._due and time.monotonic() < due_at + self._max_slack_s:
            self._timer = loop.call_later(_SLICE_S, self._sweep, due_at)
            return
        try:
            self._wake_until(math.inf)
        finally:
            now = time.monotonic()
            if self._sessions:  # the last may have finished just now
                self._timer = loop.call_later(_SWEEP_S, self._sweep, now + _SWEEP_S)
        self._lags_s.append(max(0, now - due_at))
        self._due.extend([session for session in self._sessions if session.wake_at <= now])
        if is_crowded := len(self) >= _MIN_CROWD:
            self._is_sweeping = True
            self._ask_for_slice()
        else:
            self._wake_until(math.inf)
        if now >= self._reviews_at:
            self._reviews_at = now + _REVIEW_S
            lags_s, self._lags_s = self._lags_s, []
            self._admission.review(sum(lags_s))
            self._on_lags(lags_s)
            self._set_pace(statistics.median(lags_s), now, is_crowded)
            self._end_silent_calls(now)

    def _queue(self, session: SessionActor) -> None:
        self._due.append(session)
        self._ask_for_slice()

    def _ask_for_slice(self) -> None:
        if not self._is_slicing:
            self._is_slicing = True
            asyncio.get_running_loop().call_soon(self._run_slice)

    def _run_slice(self) -> None:
        self._is_slicing = False
        self._wake_until(time.monotonic() + _SLICE_S)
        if self._due:
            self._ask_for_slice()

    def _wake_until(self, deadline: float) -> None:
        while self._due and time.monotonic() < deadline:
            self._due.popleft().wake()
        if self._is_sweeping and not self._due:
            self._is_sweeping = False
            self._client.hurry()  # the sweep's audio has been gathered once already

    def _set_pace(self, lag_s: float, now: float, is_crowded: bool) -> None:
        if lag_s > _BEHIND_LAG_S:
            self._behind_until = now + _CATCH_UP_S
        slack_s = self._max_slack_s if now < self._behind_until else 0.0
        for session in self._sessions:
            session.slack_s, session.is_crowded = slack_s, is_crowded

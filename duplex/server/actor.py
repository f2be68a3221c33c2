"""An actor is the shell around a pure core: it posts the inputs and carries out the effects."""

import asyncio
import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence

import structlog

from duplex.config.schema import Config
from duplex.pipeline.chunks import Outcome
from duplex.pipeline.host.client import PipelineClient
from duplex.server.held_audio import HeldAudio
from duplex.server.observer import Observe
from duplex.session.core import Close, Core, Input, JobOutput, Tick
from duplex.session.effects import CancelJob, Effect, FeedJob, HangUp, StartJob, SteerJob, Wake
from duplex.session.events import AppendAudio, Event, Played
from duplex.session.speaking.playback import LEEWAY_S
from duplex.stage.payloads import Activity

CRASHED = "server_error"
"""Observers are told of a `Close` for this reason, which a crashed core is not given."""

_OVERDUE_S = 0.03  # a reply that no sweep has reached by then goes on with the caller's input
_TICK = Tick()


class SessionActor:
    """A `SessionActor` runs its core on the poster's stack, so a frame costs no task switch.

    On a crowded gateway, the work of a session that `is_routine` is deferred until `wake`.
    """

    def __init__(
        self,
        config: Config,
        pipeline_client: PipelineClient,
        observe: Sequence[Observe],
        on_event: Callable[[Event], None],
        on_crash: Callable[[], None],
        on_finish: Callable[["SessionActor"], None],
        on_due: Callable[["SessionActor"], None],
    ) -> None:
        """`on_due` asks for a `wake` as soon as there is time, and not only at the next sweep."""
        self.id = secrets.token_hex(6)
        self._core_wakes_at = math.inf
        self.slack_s = 0.0
        """The core is woken this late, so that its reply leaves in fewer and longer pieces."""
        self.is_crowded = False
        self.core = Core(self.id, config)
        self._held = HeldAudio(self.core)
        self._pipeline_client = pipeline_client
        self._on_event = on_event
        self._on_crash = on_crash
        self._on_finish = on_finish
        self._on_due = on_due
        seed = secrets.randbits(32) if config.server.seed is None else config.server.seed
        self._connection = pipeline_client.connect(seed, self._take_output)
        self._mailbox: deque[Input] = deque()
        self._is_running = self._is_closing = self._closed = self._is_awaited = False
        self._settled = asyncio.Event()
        self._refusal: str | None = None
        self._observers = [make(self.id, seed) for make in observe]

    @property
    def wake_at(self) -> float:
        if self._mailbox:
            return -math.inf
        at, held_until = self._tick_at, self._held.due_at
        return at if at < held_until else held_until

    def wake(self) -> None:
        """Do whatever was deferred, or has fallen due."""
        if self._mailbox:
            self._catch_up()
        now = time.monotonic()
        if now >= self._held.due_at:
            self._release_audio()
        if now >= self._tick_at:
            self._tick()

    def post(self, given: Input) -> None:
        held = self._held
        if type(given) is not AppendAudio:
            if held.messages and type(given) is not Played:
                self._release_audio()
            self._run(given)
            return
        now = time.monotonic()
        if held.add(given, now, self.is_crowded):
            self._release_audio()
        if self.is_crowded:
            if now >= self._tick_at + _OVERDUE_S:
                self.wake()
        elif held.messages and now >= self._tick_at - 2 * LEEWAY_S:
            self._tick()  # a reply keeps the pace of the input

    @property
    def _tick_at(self) -> float:
        """In a crowd the sweeps send a reply, so they take each piece as early as it may go."""
        return self._core_wakes_at + self.slack_s - (2 * LEEWAY_S if self.is_crowded else 0)

    def _take_output(self, job: int, outcome: Outcome) -> None:
        self._mailbox.append(JobOutput(job, outcome))
        if type(outcome) is Activity and self.is_crowded and self._held.may_defer():
            self._on_due(self)
        else:
            self._catch_up()

    def _catch_up(self) -> None:
        self._drain()
        if self._held.messages and self._held.review(self.is_crowded):
            self._release_audio()

    def _release_audio(self) -> None:
        self._run(self._held.take())
        if self.core.may_end_turn:
            self._pipeline_client.hurry()

    def _tick(self) -> None:
        self._core_wakes_at = math.inf
        self._run(_TICK)

    def _run(self, given: Input) -> None:
        self._mailbox.append(given)
        self._drain()

    def _drain(self) -> None:
        """An effect may post in turn. That input waits here until this one's effects are done."""
        if self._is_running:
            return
        self._is_running, mailbox = True, self._mailbox
        try:
            while mailbox and not self._closed:
                for effect in self._handle(mailbox.popleft()):
                    if type(effect) is Wake:
                        self._core_wakes_at = effect.at
                    else:
                        self._perform(effect)
        except Exception:
            # Our caller may be serving other sessions, which this must not reach.
            structlog.get_logger(session=self.id).exception("session crashed")
            crashed_at = time.monotonic()
            for observer in self._observers if not self._is_closing else ():
                observer.note(Close(CRASHED), crashed_at, ())
            self.finish()
            self._on_crash()
        mailbox.clear()
        self._is_running = False
        if self._is_closing and self.core.is_finished:
            self.finish()
        if self._is_awaited and not self.core.is_checking:
            self._is_awaited = False
            self._settled.set()

    async def settled(self) -> str | None:
        """Wait until the session can take a command. Return a code if it has refused to open."""
        if self.core.is_checking and not self._closed:
            self._is_awaited = True
            self._settled.clear()
            await self._settled.wait()
        return self._refusal

    def close(self, reason: str) -> None:
        """End the call. The session finishes once the core has nothing left to wait for."""
        if not self._is_closing:
            self._is_closing, self._on_event = True, lambda _: None
            self.post(Close(reason))

    def finish(self) -> None:
        """Drop all work at once."""
        if not self._closed:
            self._closed = True
            self._settled.set()
            self._pipeline_client.disconnect(self._connection)
            for observer in self._observers:
                observer.close()
            self._on_finish(self)

    def _handle(self, given: Input) -> Sequence[Effect]:
        now = time.monotonic()
        effects: Sequence[Effect] = ()
        try:
            effects = self.core.handle(given, now)
        finally:
            for observer in self._observers:
                observer.note(given, now, effects)
        return effects

    def _perform(self, effect: Effect) -> None:
        pipeline_client, connection = self._pipeline_client, self._connection
        match effect:
            case Event():
                self._on_event(effect)
            case FeedJob():
                pipeline_client.feed(connection, effect.job, effect.payload)
            case SteerJob(job, urgency):
                pipeline_client.steer(connection, job, urgency)
            case StartJob(job, payload, turn, epoch, urgency):
                pipeline_client.start(connection, job, payload, urgency, turn=turn, epoch=epoch)
            case CancelJob(job):
                pipeline_client.cancel(connection, job)
            case HangUp(code):
                self._refusal = code

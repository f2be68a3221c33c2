"""The shell around a core: one mailbox in, effects out."""

import math
import secrets
import time
from collections import deque
from collections.abc import Callable

import structlog

from duplex.pipeline.config import Config
from duplex.pipeline.switchboard import Outcome, Switchboard
from duplex.session import events
from duplex.session.core import Core, Input, JobOutput
from duplex.session.effects import CancelJob, Effect, FeedJob, StartJob, SteerJob, Wake
from duplex.session.events import Event


class SessionActor:
    """`post` runs the core on the caller's stack, so a frame costs no task switch."""

    def __init__(
        self,
        config: Config,
        switchboard: Switchboard,
        on_event: Callable[[Event], None],
        on_crash: Callable[[], None],
    ) -> None:
        self.id = secrets.token_hex(6)
        self.wake_at = math.inf
        self._core = Core(self.id, config)
        self._switchboard = switchboard
        self._on_event = on_event
        self._on_crash = on_crash
        seed = secrets.randbits(32) if config.server.seed is None else config.server.seed
        self._line = switchboard.connect(seed, self._deliver)
        self._mailbox: deque[Input] = deque()
        self._closed = False
        self._log = structlog.get_logger(session=self.id, turn=0, epoch=0)
        self._log.info("session opened", seed=seed)

    def post(self, given: Input) -> None:
        """An effect may post in turn. That input waits here until this one's effects are done."""
        self._mailbox.append(given)
        if len(self._mailbox) > 1:
            return
        try:
            while self._mailbox and not self._closed:
                for effect in self._core.handle(self._mailbox[0], time.monotonic()):
                    self._perform(effect)
                self._mailbox.popleft()
        except Exception:
            # Our caller may be serving other sessions, which this must not reach.
            self._log.exception("session crashed")
            self.close()
            self._on_crash()
        self._mailbox.clear()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._switchboard.disconnect(self._line)
            self._log.info("session closed")

    def _deliver(self, job: int, outcome: Outcome) -> None:
        self.post(JobOutput(job, outcome))

    def _perform(self, effect: Effect) -> None:
        switchboard, line = self._switchboard, self._line
        match effect:
            case FeedJob(job, payload):
                switchboard.feed(line, job, payload)
            case Event():
                self._note(effect)
                self._on_event(effect)
            case SteerJob(job, deadline, credit_ms):
                switchboard.steer(line, job, deadline, credit_ms)
            case Wake(at):
                self.wake_at = at
            case StartJob(job, payload, turn, epoch, deadline, credit_ms):
                switchboard.start(
                    line,
                    job,
                    payload,
                    turn=turn,
                    epoch=epoch,
                    deadline=deadline,
                    credit_ms=credit_ms,
                )
            case CancelJob(job):
                switchboard.cancel(line, job)

    def _note(self, event: Event) -> None:
        """Log the course of the conversation, but none of its words."""
        if isinstance(event, events.AudioDelta | events.TextDelta):
            return
        self._log = log = self._log.bind(turn=event.turn, epoch=event.epoch)
        match event:
            case events.Transcribed():
                log.info("turn transcribed", audio_ms=event.audio_ms)
            case events.TranscriptionFailed():
                log.warning("transcription failed", cause=event.message)
            case events.ResponseEnded(status="failed"):
                log.warning("response failed", cause=event.reason)
            case events.ResponseEnded():
                log.info("response ended", status=event.status, reason=event.reason)

"""A leading model hears everything, and speaks when it likes."""

import math

from duplex.pipeline.chunks import End, Failed
from duplex.session import events
from duplex.session.context import Context
from duplex.session.listening.transcription import Transcription
from duplex.session.listening.vad import FAILURES_TO_REPORT, retry_after_s
from duplex.session.model_led.feed import Feed, LeadJob
from duplex.session.model_led.segments import Segment, Segmenter
from duplex.session.turns.dialogue import Dialogue
from duplex.session.turns.floor import ServerFloor
from duplex.stage.contract import Lead
from duplex.stage.payloads import Briefing, Voice

# A client sends its settings after the session has opened, and before it sends any audio.
_BRIEF_AFTER_S = 1.0
_REPORT_LAG_EVERY_S = 5.0
_MAX_WAITING_SEGMENTS = 2
_RECOVERED_AFTER_MS = 5000


class ModelFloor:
    """The `ModelFloor` keeps the model's job running and fed, and delivers what it says.

    With a detector in the pipeline, the caller's turns are found as usual, but not answered.
    """

    def __init__(
        self, context: Context, dialogue: Dialogue, lead: Lead, turns: ServerFloor | None
    ) -> None:
        self._context = context
        self._dialogue = dialogue
        self._lead, self._tick_ms = lead, lead.tick_ms
        self._feed = Feed(context, lead)
        self._segmenter = Segmenter(context, lead)
        self._turns = turns
        self._job: LeadJob | None = None
        self._delivering: Segment | None = None
        self._brief_at: float | None = None
        self._failures = 0
        self._refused: Briefing | None = None
        self._dropped_ms = 0
        self._report_lag_at = -math.inf

    @property
    def wake_at(self) -> float:
        if self._segmenter.waiting and not self._dialogue.responder.current:
            return self._context.now
        return min(
            self._feed.next_at,
            self._turns.wake_at if self._turns else math.inf,
            self._report_lag_at if self._dropped_ms else math.inf,
            self._brief_at if self._is_to_brief and self._brief_at is not None else math.inf,
        )

    def append(self, audio: bytes) -> None:
        if not self._failures:
            self._brief_at = self._context.now
        if not (self._context.settings.transcribe_only or self._refused):
            self._feed.append(audio)
        if self._turns:
            self._turns.append(audio)

    def commit(self) -> None:
        if self._turns:
            self._turns.commit()
        else:
            nothing = Transcription(
                self._context, self._feed.buffer, range(end := self._feed.buffer.end, end)
            )
            self._dialogue.add_turn(None, nothing, self._context.now, answer=False)

    def close(self) -> None:
        if self._job:
            self._job.stop()
        if self._turns:
            self._turns.close()

    def clear(self) -> None:
        self._feed.buffer.forget_before(self._feed.buffer.end)
        if self._turns:
            self._turns.clear()
        else:
            self._context.emit(events.InputCleared())

    def advance(self) -> None:
        if self._turns:
            self._turns.advance()
        self._hush_if_cancelled()
        while self._job and self._job.beats:
            self._segmenter.take(self._job.beats.popleft())
        self._keep_briefed()
        self._deliver()
        self._keep_fed()

    @property
    def _briefing(self) -> Briefing:
        settings = self._context.settings
        clone = self._context.clone
        voice = Voice(settings.voice, clip=clone.clip, transcript=clone.transcript)
        return Briefing(self._context.instructions(settings), voice, settings.sampling)

    @property
    def _is_to_brief(self) -> bool:
        if self._job or self._context.settings.transcribe_only:
            return False
        return self._briefing != self._refused

    def _hush_if_cancelled(self) -> None:
        if self._delivering and self._delivering.stopped:
            if self._job and self._segmenter.open:
                self._job.hush()
            self._segmenter.drop_all()
            self._delivering = None

    def _keep_briefed(self) -> None:
        """A model cannot be told anything in mid-call. Other settings start it afresh."""
        context, settings, briefing = self._context, self._context.settings, self._briefing
        if self._brief_at is None:
            self._brief_at = context.now + (0 if context.continuous else _BRIEF_AFTER_S)
        if job := self._job:
            if job.answered * self._tick_ms >= _RECOVERED_AFTER_MS:
                self._failures = 0
            if isinstance(job.outcome, Failed) and job.outcome.is_refusal:
                self._job, self._refused = None, job.briefing
                self._feed = Feed(context, self._lead)  # what it holds will not be heard
                context.emit(events.Rejected("invalid_value", job.outcome.message))
            elif job.done:
                self._recover(job)
            elif job.briefing != briefing or settings.transcribe_only:
                job.stop()
                self._job = None
                self._segmenter.break_off(End())
        if self._is_to_brief and context.now >= self._brief_at:
            self._job, self._refused = LeadJob(context, briefing), None

    def _recover(self, job: LeadJob) -> None:
        """The client is told whenever the model forgets something, and once if it is not back."""
        cause = job.error or "the model has ended the call"
        self._failures += 1
        self._job, self._brief_at = None, self._context.now + retry_after_s(self._failures)
        if self._failures == 1 or job.answered or self._segmenter.open:
            self._segmenter.break_off(Failed(f"{cause}; the model starts again from its prompt"))
        elif self._failures == FAILURES_TO_REPORT:
            self._context.emit(events.Rejected("server_error", f"the model is failing: {cause}"))

    def _deliver(self) -> None:
        responder, waiting = self._dialogue.responder, self._segmenter.waiting
        if len(waiting) > _MAX_WAITING_SEGMENTS:  # the client has stopped playing
            waiting.popleft()
        if waiting and not responder.current:
            if not self._turns:
                self._context.begin_turn()
            self._delivering = waiting.popleft()
            responder.relay(self._delivering)

    def _keep_fed(self) -> None:
        context, job = self._context, self._job
        self._feed.set_running(bool(job and job.is_briefed and context.link_up))
        if self._failures:  # in a noisy room, the model would stay behind by all of its outage
            self._dropped_ms += self._feed.write_off() * self._tick_ms
        max_ticks = max(2, context.config.lead.max_backlog_ms // self._tick_ms)
        while job and (pcm := self._feed.take()):
            if job.unanswered < max_ticks:
                job.hear(pcm, self._dialogue.pictures.take_newest())
            else:
                self._dropped_ms += self._tick_ms
        if self._dropped_ms and context.now >= self._report_lag_at:
            context.emit(events.Lagging(self._dropped_ms))
            self._dropped_ms, self._report_lag_at = 0, context.now + _REPORT_LAG_EVERY_S

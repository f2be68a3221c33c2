"""A leading model must be given the caller's audio one tick at a time, in real time."""

import math
from collections import deque

from duplex.audio.formats import is_louder
from duplex.pipeline.priority import Urgency
from duplex.session.context import Context, JobHandle
from duplex.session.listening.input_buffer import InputBuffer
from duplex.stage.contract import Lead
from duplex.stage.payloads import Beat, Briefed, Briefing, Hush, ImagePart, Payload, Picture, Sound

# While audio is waiting, ticks are this much shorter. It covers a client whose clock runs fast.
_HURRY = 0.98
_MAX_OWED_S = 2.0
_SKIPPABLE_DBFS = -45


class Feed:
    """The `Feed` turns audio that arrives unevenly into steady ticks.

    Audio that is early waits its time, so a file may be sent at once.

    Audio that is late is stood in for by silence. The delay that this adds is owed, and is paid
    back by skipping quiet ticks, never loud ones.
    """

    def __init__(self, context: Context, lead: Lead) -> None:
        self._context = context
        self.buffer = InputBuffer(context.settings.input_format, lead.rate_hz)
        self._tick_s = lead.tick_ms / 1000
        self._tick_samples = lead.rate_hz * lead.tick_ms // 1000
        self._starve_s = context.config.lead.starve_ms / 1000
        self._due_at = math.inf
        self._input_at = -math.inf
        self._held_since = math.inf
        self._owed_s = 0.0
        self._has_caught_up = False

    @property
    def next_at(self) -> float:
        """When `take` will next give a tick, unless more audio comes first."""
        if self._ticks_waiting:
            return self._due_at - self._tick_s
        return max(self._due_at, self._input_at) + self._starve_s

    def append(self, audio: bytes) -> None:
        self._input_at = self._context.now
        if self._due_at == math.inf:
            self._held_since = min(self._held_since, self._context.now)
        self.buffer.set_format(self._context.settings.input_format)
        self.buffer.append_within(audio, self._context.config.turns.max_buffer_s)

    def set_running(self, running: bool) -> None:
        now = self._context.now
        if running and self._due_at == math.inf:
            self._owed_s += max(0, now - self._held_since)
            self._due_at = now + self._tick_s
        elif not running and self._due_at < math.inf:
            self._due_at, self._held_since = math.inf, now

    def write_off(self) -> int:
        """Drop the oldest ticks, loud or not, until little is owed. Returns how many."""
        ticks = min(self._ticks_waiting, int(max(0, self._owed_s - _MAX_OWED_S) / self._tick_s))
        self.buffer.forget_before(self.buffer.start + ticks * self._tick_samples)
        self._owed_s = min(self._owed_s, _MAX_OWED_S)
        return ticks

    def take(self) -> bytes | None:
        """The next tick, if it is due."""
        now = self._context.now
        if now < self.next_at:
            return None
        if not self._ticks_waiting and self._owed_s < _MAX_OWED_S:
            self._owed_s += self._tick_s
        pcm = self._pop()
        while self._can_catch_up and not is_louder(pcm, _SKIPPABLE_DBFS):
            self._owed_s -= self._tick_s if self._is_owed else 0
            pcm = self._pop()
        self._has_caught_up |= not self._ticks_waiting
        # Time lost to a slow client or a busy loop is not made up in a burst.
        self._due_at = max(self._due_at, now - self._starve_s - self._tick_s)
        self._due_at += self._tick_s * (_HURRY if self._ticks_waiting else 1)
        return pcm

    @property
    def _ticks_waiting(self) -> int:
        return (self.buffer.end - self.buffer.start) // self._tick_samples

    @property
    def _can_catch_up(self) -> bool:
        """The backlog of a call that woke the stages is no file, so its quiet is skipped too."""
        is_in_backlog = self._context.has_backlog and not self._has_caught_up
        return self._ticks_waiting > 0 and (self._is_owed or is_in_backlog)

    @property
    def _is_owed(self) -> bool:
        return self._owed_s > self._tick_s * _HURRY

    def _pop(self) -> bytes:
        buffer = self.buffer
        end = min(buffer.end, buffer.start + self._tick_samples)
        pcm = buffer.read(buffer.start, end)
        buffer.forget_before(end)
        return pcm.ljust(2 * self._tick_samples, b"\0")


class LeadJob(JobHandle):
    """The `LeadJob` sends the model each tick of sound, and gathers the beat that answers it."""

    def __init__(self, context: Context, briefing: Briefing) -> None:
        super().__init__(context)
        self.briefing = briefing
        self.is_briefed = False
        self.beats: deque[Beat] = deque()
        self.answered = 0
        self._sent = 0
        self._hushed_at = 0
        self._start(briefing, Urgency(context.now), more_follows=True)

    @property
    def unanswered(self) -> int:
        return self._sent - self.answered

    def hear(self, pcm: bytes, image: ImagePart | None) -> None:
        self._sent += 1
        self._steer(Urgency(self._context.now))
        if image:
            self._feed(Picture(image))
        self._feed(Sound(pcm))

    def hush(self) -> None:
        """What the model says to the sounds that are already on their way is thrown away."""
        self.beats.clear()
        self._hushed_at = self._sent
        if self._job is not None:
            self._feed(Hush())

    def _on_output(self, payload: Payload) -> None:
        match payload:
            case Briefed():
                self.is_briefed = True
            case Beat():
                if self.answered >= self._hushed_at:
                    self.beats.append(payload)
                self.answered += payload.ends_tick
        self._expect_output(self.unanswered > 0)

"""The delivery of one response, until the moment its last sample has been played."""

import math
from typing import NamedTuple

from duplex.pipeline.chunks import End, Failed
from duplex.pipeline.payloads import Speech, Text, Usage
from duplex.session import events
from duplex.session.echo import Echo
from duplex.session.effects import Context
from duplex.session.events import Span, Status
from duplex.session.generation import Generation
from duplex.session.playback import Playback
from duplex.session.remarks import Remark
from duplex.session.response import Response
from duplex.session.transcription import Transcription

# A frame may leave this early or late, on the back of any input. Sessions are then as staggered as
# their callers, and do not all send on the same tick.
_LEEWAY_S = 0.008
_LAST_SYLLABLE_MS = 300


class Cue(NamedTuple):
    """The spoken turn that a response answers, for the account of its latency."""

    spoken_at: float
    committed_at: float
    reading: Transcription


class Reply:
    def __init__(self, context: Context, response: Response, echo: Echo, cue: Cue | None) -> None:
        self._context = context
        self.response = response
        self.item = response.item
        self.epoch = context.epoch
        self.generation: Generation | Remark | None = None
        self.wake_at = math.inf
        self._due_at = math.inf
        self._emit = response.emit
        self._echo = echo
        self._cue = cue
        self.awaited_since = cue.spoken_at if cue else context.now
        self._format = response.settings.output_format
        self._playback = Playback(self._format)
        self._synthesis_s: float | None = None
        self._outcome: End | Failed | None = None  # how it ends, once all there is has been played
        self._dry_at = math.inf  # when all that has been generated will have been played
        self._stalled_s = 0.0
        self._held = False
        self._paused = False

    @property
    def id(self) -> str:
        return self.response.id

    @property
    def is_nearly_over(self) -> bool:
        return self._outcome is not None and self._unplayed_ms < _LAST_SYLLABLE_MS

    @property
    def _unplayed_ms(self) -> float:
        return self._playback.generated_ms - self._playback.played_ms(self._context.now)

    def advance(self, *, contested: bool) -> None:
        """Take what was generated, send what is due, and end if all has been played."""
        context, generation = self._context, self.generation
        changed = self._hold(contested)
        if changed or self._held:
            self._dry_at = math.inf
        if generation and not self._outcome:
            changed |= bool(generation.outputs) or generation.outcome is not None
            while generation.outputs:
                self._take(generation.outputs.popleft())
            if generation.outcome:
                self._outcome = generation.outcome
                self._playback.finish()
        if not (changed or context.now >= self._due_at):
            return
        if not self._held:
            self._send_due()
        unplayed_ms = self._unplayed_ms
        if self.item.sent_ms and unplayed_ms >= 1 and not self._held:
            self._dry_at = context.now + unplayed_ms / 1000
        if isinstance(generation, Generation):
            generation.pace(unplayed_ms, playing=self.item.sent_ms > 0, held=self._held)
        self._due_at = self.wake_at = math.inf
        if unplayed_ms >= 1:
            self._come_back(by=context.now + unplayed_ms / 1000)
        elif self._outcome:
            self._finish(self._outcome)

    def follow(self, generation: Generation | Remark) -> None:
        self.generation = generation
        self.epoch = self._context.epoch
        self._come_back(by=self._context.now)

    def acknowledge(self, played_ms: int) -> None:
        now = self._context.now
        self._playback.acknowledge(played_ms, now, now + self._context.config.server.resume_grace_s)
        self._come_back(by=self.wake_at)

    def fail(self, message: str) -> None:
        self._end("failed", message)

    def cancel(self, reason: str, played_ms: int | None = None) -> None:
        """Stop at once. History keeps what the client says it played, or else had time to."""
        context = self._context
        if self.generation:
            self.generation.stop()
        released = bool(self.item.sent_ms or self.item.text) and not self.response.is_aside
        if self.item.spoken:
            estimate_ms = int(self._playback.played_ms(context.now))
            self.item.keep_heard(estimate_ms if played_ms is None else played_ms)
        self._end("cancelled", reason)
        if released:
            context.epoch += 1
            context.emit(events.Cleared())

    def _come_back(self, by: float) -> None:
        next_frame_at = self._context.now + self._context.config.playback.frame_ms / 1000
        self._due_at = min(self._due_at, by, next_frame_at - _LEEWAY_S)
        self.wake_at = min(by, next_frame_at + _LEEWAY_S)

    def _hold(self, contested: bool) -> bool:
        """Stop or restart sending, and the client's player if it has a pause. Return if changed."""
        context = self._context
        held = contested or not context.link_up
        paused = contested and context.client_can_pause and self.item.sent_ms > 0
        if (held, paused) == (self._held, self._paused):
            return False
        if paused != self._paused:
            self._emit(events.Paused() if paused else events.Resumed())
        self._held, self._paused = held, paused
        self._playback.set_frozen(held and context.client_can_pause, context.now)
        return True

    def _take(self, output: Speech | Text) -> None:
        self.response.announce_message()
        if isinstance(output, Text):
            self.item.text = (self.item.text or "") + output.text
            self._emit(events.TextDelta(self.id, output.text))
            return
        self._stalled_s += max(0, self._context.now - self._dry_at)
        self._dry_at = math.inf
        self._playback.add(output)
        if self._synthesis_s is None:
            self._synthesis_s = output.synthesis_ms / 1000

    def _send_due(self) -> None:
        context, playback, item = self._context, self._playback, self.item
        lead_ms = context.config.playback.lead_ms
        audio, words = playback.release(context.now, lead_ms)
        if audio:
            self._emit(events.AudioDelta(self.id, audio))
            if not item.sent_ms:
                self._echo.begin_reply(self._format)
                if isinstance(self.generation, Generation):
                    self._account(self.generation)
                if context.client_acks:  # so that a link which is already dead holds this reply too
                    self.acknowledge(0)
            text = "".join(word.text for word in words)
            self._echo.note_sent(audio, text, context.now + lead_ms / 1000)
        for word in words:
            self._emit(events.TextDelta(self.id, word.text, word.start_ms))
        item.words += words
        item.sent_ms = math.ceil(playback.sent_ms)

    def _account(self, generation: Generation) -> None:
        def ms(at: float) -> int:
            return round((at - self.awaited_since) * 1000)

        spans = []
        if cue := self._cue:
            spans.append(Span("turn", 0, ms(cue.committed_at)))
            spans.append(Span("asr", ms(cue.reading.started_at), ms(cue.reading.ended_at)))
        voiced_at = generation.first_output_at or self._context.now
        written_at = max(generation.started_at, voiced_at - (self._synthesis_s or 0))
        spans.append(Span("llm", ms(generation.started_at), ms(written_at)))
        spans.append(Span("tts", ms(written_at), ms(voiced_at)))
        self._emit(events.Latency(self.id, ms(self._context.now), spans, generation.was_guess))

    def _finish(self, outcome: End | Failed) -> None:
        if self.item.spoken:
            self.item.text = "".join(word.text for word in self.item.words)
        if self._paused:
            self._emit(events.Resumed())
        match outcome:
            case Failed(message):
                self.fail(message)
            case End(reason):
                # Not before: a client runs a call at once, and then asks for the next response.
                if isinstance(self.generation, Generation):
                    self.response.call(self.generation.calls)
                if reason == "length":
                    self._end("incomplete", "max_output_tokens")
                else:
                    self._end("completed", None)

    def _end(self, status: Status, reason: str | None) -> None:
        usage = self.generation.usage if isinstance(self.generation, Generation) else Usage()
        self.response.end(status, reason, usage, round(self._stalled_s * 1000))

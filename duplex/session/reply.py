"""One response, from its prompt to the moment its last sample has been played."""

import math

from duplex.pipeline.payloads import Message, Payload, Prompt, Speech, Text, Voice
from duplex.pipeline.stage import EndReason
from duplex.session.conversation import Item
from duplex.session.effects import Context, Work
from duplex.session.events import (
    AudioDelta,
    Respond,
    ResponseEnded,
    ResponseStarted,
    Status,
    TextDelta,
)
from duplex.session.playback import Playback

# The lead is topped up in steps of this much, so that a frame is worth its message.
_STEP_MS = 60


class Reply(Work):
    def __init__(self, context: Context, request: Respond, item_id: str) -> None:
        super().__init__(context)
        settings = context.settings
        self.id = context.new_id("resp")
        self.ended = False
        self.prompted = False
        self.wake_at = math.inf
        spoken = settings.speak if request.speak is None else request.speak
        self.item = Item(item_id, "assistant", spoken, text="")
        self.instructions = (
            settings.instructions if request.instructions is None else request.instructions
        )
        self._turn = context.turn
        self._metadata = request.metadata
        self._voice = Voice(settings.voice, settings.speed) if spoken else None
        self._max_tokens = request.max_tokens or settings.max_tokens
        self._playback = Playback(settings.output_format)
        # How it will end, once all that was generated has been played.
        self._outcome: tuple[Status, str | None] | None = None

    def announce(self, previous_id: str | None) -> None:
        item = self.item
        self._context.emit(
            ResponseStarted(self.id, item.id, previous_id, item.spoken, self._metadata)
        )

    def prompt(self, messages: list[Message]) -> None:
        self.prompted = True
        run_ahead_ms = self._context.config.playback.run_ahead_ms
        self._start(Prompt(messages, self._voice, self._max_tokens), credit_ms=run_ahead_ms)

    def on_output(self, payload: Payload) -> None:
        if isinstance(payload, Speech):
            self._playback.add(payload)
            self.advance()
        else:
            assert isinstance(payload, Text)
            self.item.text = (self.item.text or "") + payload.text
            self._context.emit(TextDelta(self.id, payload.text), self._turn)

    def on_end(self, reason: EndReason) -> None:
        if reason == "length":
            self._play_out("incomplete", "max_output_tokens")
        else:
            self._play_out("completed", None)

    def on_failure(self, message: str) -> None:
        self._play_out("failed", message)

    def advance(self) -> None:
        """Send what is due, tell the stages how urgent more is, and end if all has been played."""
        context, playback = self._context, self._playback
        config = context.config.playback
        audio, words = playback.release(context.now, config.lead_ms)
        self.item.words += words
        self.item.sent_ms = math.ceil(playback.sent_ms)
        if audio:
            context.emit(AudioDelta(self.id, audio), self._turn)
        for word in words:
            context.emit(TextDelta(self.id, word.text, word.start_ms), self._turn)

        left_ms = playback.generated_ms - playback.played_ms(context.now)
        self._steer(left_ms / 1000, math.ceil(config.run_ahead_ms - left_ms))
        if left_ms >= 1:
            self.wake_at = context.now + min(left_ms, _STEP_MS) / 1000
            return
        self.wake_at = math.inf
        if self._outcome:
            if self.item.spoken:
                self.item.text = "".join(word.text for word in self.item.words)
            self._end(*self._outcome)

    def cancel(self, reason: str, played_ms: int | None = None) -> None:
        """Stop at once. History keeps what the client says it played, or else had time to."""
        self.stop()
        released = bool(self.item.sent_ms or self.item.text)
        if self.item.spoken:
            if played_ms is None:
                played_ms = int(self._playback.played_ms(self._context.now))
            self.item.keep_heard(played_ms)
        self._end("cancelled", reason)
        self._context.epoch += released

    def _play_out(self, status: Status, reason: str | None) -> None:
        self._outcome = status, reason
        self._playback.finish()
        self.advance()

    def _end(self, status: Status, reason: str | None) -> None:
        assert not self.ended
        self.ended = True
        self._context.emit(ResponseEnded(self.id, status, reason, self.item.text or ""), self._turn)

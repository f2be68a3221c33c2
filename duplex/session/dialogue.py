"""Turns and the responses to them. The floor says when; this keeps the history straight."""

from collections import deque
from dataclasses import dataclass

from duplex.pipeline.chunks import Failed
from duplex.pipeline.payloads import Prompt, Voice
from duplex.session import events
from duplex.session.conversation import Conversation, Item
from duplex.session.echo import Echo
from duplex.session.effects import Context
from duplex.session.events import RefusedError, Respond
from duplex.session.generation import Generation
from duplex.session.reply import Cue, Reply
from duplex.session.transcription import Transcription

_MOST_UNTRANSCRIBED = 16
_SILENCE = "(The user has said nothing for a while.)"


@dataclass
class _Untranscribed:
    item: Item
    reading: Transcription
    answer: bool


class Dialogue:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.echo = Echo()
        self._conversation = Conversation()
        self._reply: Reply | None = None
        self._cancelled: Reply | None = None
        self._untranscribed: deque[_Untranscribed] = deque()
        self._cue: Cue | None = None
        self._answer_due = False  # a turn has words, and the client will not ask for a response
        self._reading_ahead: Generation | None = None
        self._speculation: Generation | None = None

    @property
    def reply(self) -> Reply | None:
        """The response in progress."""
        return self._reply if self._reply and not self._reply.ended else None

    @property
    def has_replied(self) -> bool:
        return self._reply is not None

    @property
    def is_speaking(self) -> bool:
        """Whether a reply has begun to sound and has more to say than its last syllable."""
        return bool(self.reply and self.reply.item.sent_ms and not self.reply.is_nearly_over)

    @property
    def is_busy(self) -> bool:
        return bool(self.reply or self._untranscribed or self._answer_due)

    def new_item_id(self) -> str:
        while (item_id := self._context.new_id("item")) in self._conversation:
            pass
        return item_id

    def read_ahead(self) -> None:
        """Have the language model read the history while the caller speaks."""
        messages = self._conversation.messages(self._context.settings.instructions)
        if messages and not self.reply:
            self._reading_ahead = self._generate(Prompt(messages, max_tokens=0), speculative=True)

    def speculate(self, text: str) -> None:
        """Begin, unseen, the answer to a turn that may turn out to be `text`."""
        if text and not (self._speculation or self.reply or self._untranscribed):
            self._speculation = self._generate(self._prompt(Respond(), text), speculative=True)

    def drop_speculation(self) -> None:
        if self._speculation:
            self._speculation.stop()
            self._speculation = None

    def add_text(self, command: events.AddItem) -> None:
        item = Item(command.item_id or self.new_item_id(), command.role, False, command.text)
        self._add(item, command.after)

    def add_turn(
        self, item_id: str | None, reading: Transcription, spoken_at: float, *, answer: bool
    ) -> None:
        """Add the caller's speech. If `answer`, respond as soon as it is known to have words."""
        if item_id is None or item_id in self._conversation:
            item_id = self.new_item_id()
        self._add(item := Item(item_id, "user", True, None))
        self._cue = Cue(spoken_at, self._context.now, reading)
        self._untranscribed.append(_Untranscribed(item, reading, answer))
        if len(self._untranscribed) > _MOST_UNTRANSCRIBED:
            reading.take(Failed("turns are arriving faster than they can be transcribed"))

    def add_silence(self, start_ms: int, end_ms: int) -> None:
        item = Item(self.new_item_id(), "user", True, _SILENCE)
        self._context.emit(events.TimedOut(item.id, start_ms, end_ms))
        self._add(item)
        self._answer_due = self._context.settings.auto_respond

    def respond(self, request: Respond) -> None:
        if self.reply:
            raise RefusedError(
                "conversation_already_has_active_response",
                f"response {self.reply.id} is still in progress: wait for it to end, or cancel it",
            )
        # This response answers every turn so far, also those whose words are still to come.
        self._answer_due = False
        for turn in self._untranscribed:
            turn.answer = False
        item = Item(self.new_item_id(), "assistant", self._speaks(request), text="")
        self._reply = reply = Reply(self._context, request, item, self.echo, self._cue)
        previous_id = self._conversation.add(item)
        self._context.emit(
            events.ResponseStarted(reply.id, item.id, previous_id, item.spoken, request.metadata)
        )

    def cancel(self, response_id: str | None) -> None:
        if not self.reply or response_id not in (None, self.reply.id):
            raise RefusedError(
                "response_cancel_not_active", "Cancellation failed: no such response is in progress"
            )
        self._cancel(self.reply, "client_cancelled")

    def interrupt(self) -> None:
        """The caller has taken the floor. A question with no sound of an answer still stands."""
        if self.reply:
            self._answer_due |= not self.reply.item.sent_ms and self._context.settings.auto_respond
            self._cancel(self.reply, "turn_detected")

    def truncate(self, item_id: str, played_ms: int) -> None:
        item = self._conversation.find(item_id)
        if not (item.role == "assistant" and item.spoken):
            raise RefusedError("invalid_value", f"item {item_id!r} is not a spoken reply")
        played_ms = min(played_ms, item.sent_ms)
        if self.reply and self.reply.item is item:
            self._cancel(self.reply, "client_cancelled", played_ms)
        if self._cancelled and self._cancelled.item is item:
            self._cancelled = None  # this is the last word on it, whatever ack is still to come
        item.keep_heard(played_ms)
        self._context.emit(events.Truncated(item_id, played_ms, item.text or ""))

    def acknowledge(self, ack: events.Played) -> None:
        """Of a cancelled reply, only an ack from a later epoch says where its playing stopped."""
        cut, self._context.client_acks = self._cancelled, True
        if self.reply and self.reply.id == ack.response_id:
            self.reply.acknowledge(ack.played_ms)
        elif cut and cut.id == ack.response_id and ack.epoch > cut.epoch and cut.item.spoken:
            self.truncate(cut.item.id, ack.played_ms)

    def advance(self, *, floor_is_free: bool, contested: bool) -> None:
        """Do whatever has become possible."""
        while self._untranscribed and self._untranscribed[0].reading.done:
            self._on_transcribed(self._untranscribed.popleft())
        if not self._untranscribed:
            if self._answer_due and floor_is_free and not self.reply:
                self.respond(Respond())
            if self.reply and not self.reply.generation:
                self._begin(self.reply)
            if floor_is_free:
                self.drop_speculation()
        if self.reply:
            self.reply.advance(contested=contested)

    def _begin(self, reply: Reply) -> None:
        """A speculation is used if it was given the very prompt that would be given now."""
        prompt, guess = self._prompt(reply.request), self._speculation
        cue, self._cue = self._cue, None
        if cue and cue.reading.error:
            reply.fail(f"the turn could not be transcribed: {cue.reading.error}")
        elif not prompt.messages:
            reply.fail("there is nothing to respond to: no instructions and no words")
        elif guess and guess.prompt == prompt and not guess.error:
            self._speculation = None
            reply.follow(guess)
        else:
            self.drop_speculation()
            reply.follow(self._generate(prompt, speculative=False))

    def _prompt(self, request: Respond, next_turn: str = "") -> Prompt:
        settings = self._context.settings
        instructions = (
            settings.instructions if request.instructions is None else request.instructions
        )
        return Prompt(
            self._conversation.messages(instructions, next_turn),
            Voice(settings.voice, settings.speed) if self._speaks(request) else None,
            request.max_tokens or settings.max_tokens,
        )

    def _generate(self, prompt: Prompt, *, speculative: bool) -> Generation:
        if self._reading_ahead:
            self._reading_ahead.stop()  # the next prompt takes over what it has read
        return Generation(self._context, prompt, speculative=speculative)

    def _speaks(self, request: Respond) -> bool:
        return self._context.settings.speak if request.speak is None else request.speak

    def _cancel(self, reply: Reply, reason: str, played_ms: int | None = None) -> None:
        self._cancelled = reply
        reply.cancel(reason, played_ms)

    def _add(self, item: Item, after: str | None = None) -> None:
        previous_id = self._conversation.add(item, after)
        if item.role == "user":
            self._context.turn += 1
            self._cue = None
        self._context.emit(events.ItemAdded(item.view(), previous_id))

    def _on_transcribed(self, turn: _Untranscribed) -> None:
        item, reading = turn.item, turn.reading
        item.text = reading.text
        if reading.error:
            self._context.emit(events.TranscriptionFailed(item.id, reading.error))
        else:
            self._context.emit(events.Transcribed(item.id, item.text, reading.audio_ms))
        self._answer_due |= turn.answer and bool(item.text or reading.error)

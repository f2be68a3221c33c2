"""Turns and the responses to them. The floor says when; this keeps the history straight."""

from duplex.pipeline.payloads import Message, Payload, Prompt
from duplex.pipeline.stage import EndReason
from duplex.session import events
from duplex.session.conversation import Conversation, Item
from duplex.session.effects import Context, Work
from duplex.session.events import RefusedError, Respond
from duplex.session.reply import Reply
from duplex.session.transcription import Transcription

_MOST_UNTRANSCRIBED = 16


class _ReadAhead(Work):
    """Has the language model read the history while the caller speaks. Nothing depends on it."""

    def begin(self, messages: list[Message]) -> None:
        self.stop()
        self._start(
            Prompt(messages, max_tokens=0),
            due_in_s=self._context.config.playback.run_ahead_ms / 1000,
        )

    def on_output(self, payload: Payload) -> None: ...

    def on_end(self, reason: EndReason) -> None: ...

    def on_failure(self, message: str) -> None: ...


class Dialogue:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._conversation = Conversation()
        self._reply: Reply | None = None
        self._read_ahead = _ReadAhead(context)
        self._untranscribed: dict[Transcription, tuple[Item, bool]] = {}
        # A turn with words in it is waiting for a response that the client will not ask for.
        self._answer_due = False
        # Why the latest turn has no words, for the response that should have answered it.
        self._misheard: str | None = None

    @property
    def reply(self) -> Reply | None:
        """The response in progress."""
        return self._reply if self._reply and not self._reply.ended else None

    def new_item_id(self) -> str:
        while (item_id := self._context.new_id("item")) in self._conversation:
            pass
        return item_id

    def read_ahead(self) -> None:
        messages = self._conversation.messages(self._context.settings.instructions)
        if messages and not self.reply:
            self._read_ahead.begin(messages)

    def add_text(self, command: events.AddItem) -> None:
        item = Item(command.item_id or self.new_item_id(), command.role, False, command.text)
        self._add(item, command.after)

    def add_turn(self, item_id: str, pcm: bytes, *, answer: bool) -> None:
        """Add the caller's speech. If `answer`, respond as soon as it is known to have words."""
        item = Item(
            self.new_item_id() if item_id in self._conversation else item_id, "user", True, None
        )
        self._add(item)
        transcription = Transcription(self._context, pcm, self._on_transcribed)
        self._untranscribed[transcription] = item, answer
        if len(self._untranscribed) > _MOST_UNTRANSCRIBED:
            transcription.stop()
            transcription.on_failure("turns are arriving faster than they can be transcribed")

    def respond(self, request: Respond) -> None:
        if self.reply:
            raise RefusedError(
                "conversation_already_has_active_response",
                f"response {self.reply.id} is still in progress: wait for it to end, or cancel it",
            )
        # This response answers every turn so far, also those whose words are still to come.
        self._answer_due = False
        self._untranscribed = {job: (item, False) for job, (item, _) in self._untranscribed.items()}
        self._reply = reply = Reply(self._context, request, self.new_item_id())
        reply.announce(self._conversation.add(reply.item))

    def cancel(self, response_id: str | None) -> None:
        if not self.reply or response_id not in (None, self.reply.id):
            raise RefusedError(
                "response_cancel_not_active", "Cancellation failed: no such response is in progress"
            )
        self.reply.cancel("client_cancelled")

    def interrupt(self) -> None:
        """The caller has started to speak over the response."""
        if self.reply:
            self._answer_due = self._answer_due or not self.reply.item.sent_ms
            self.reply.cancel("turn_detected")

    def truncate(self, item_id: str, played_ms: int) -> None:
        item = self._conversation.find(item_id)
        if not (item.role == "assistant" and item.spoken):
            raise RefusedError("invalid_value", f"item {item_id!r} is not a spoken reply")
        played_ms = min(played_ms, item.sent_ms)
        if self.reply and self.reply.item is item:
            self.reply.cancel("client_cancelled", played_ms)
        item.keep_heard(played_ms)
        self._context.emit(events.Truncated(item_id, played_ms, item.text or ""))

    def advance(self, *, floor_is_free: bool) -> None:
        """Do whatever has become possible."""
        if not self._untranscribed:
            if self._answer_due and floor_is_free and not self.reply:
                self.respond(Respond())
            if self.reply and not self.reply.prompted:
                self._prompt(self.reply)
        if self.reply and self._context.now >= self.reply.wake_at:
            self.reply.advance()

    def _prompt(self, reply: Reply) -> None:
        self._read_ahead.stop()
        messages = self._conversation.messages(reply.instructions)
        if self._misheard:
            reply.on_failure(f"the turn could not be transcribed: {self._misheard}")
            self._misheard = None
        elif not messages:
            reply.on_failure("there is nothing to respond to: no instructions and no words")
        else:
            reply.prompt(messages)

    def _add(self, item: Item, after: str | None = None) -> None:
        previous_id = self._conversation.add(item, after)
        if item.role == "user":
            self._context.turn += 1
            self._misheard = None
        self._context.emit(events.ItemAdded(item.view(), previous_id))

    def _on_transcribed(self, transcription: Transcription) -> None:
        item, answer = self._untranscribed.pop(transcription)
        item.text = transcription.text
        if transcription.error:
            self._misheard = transcription.error
            self._context.emit(events.TranscriptionFailed(item.id, transcription.error))
        else:
            self._context.emit(events.Transcribed(item.id, item.text, transcription.audio_ms))
        if answer and (item.text or transcription.error):
            self._answer_due = True

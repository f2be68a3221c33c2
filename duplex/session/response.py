"""What a response is asked to be, and the items that it leaves in the conversation."""

import msgspec

from duplex.pipeline.config import Settings
from duplex.pipeline.payloads import Prompt, Say, Text, ToolCall, Usage
from duplex.session import events
from duplex.session.conversation import ROOT, Conversation, Item
from duplex.session.effects import Context
from duplex.session.events import Event, RefusedError, Respond, Status
from duplex.session.prompting import prompt_for, voice_for

_OVERRIDES = [name for name in Respond.__struct_fields__ if name in Settings.__struct_fields__]


class Response:
    """Its message is announced late if tools are offered, since there may then be only calls."""

    def __init__(self, context: Context, conversation: Conversation, request: Respond) -> None:
        """Raises `RefusedError`."""
        self._context = context
        self._conversation = conversation
        self._given = None if request.context is None else [*map(self._item, request.context)]
        self.request = request
        changes = {k: value for k in _OVERRIDES if (value := getattr(request, k)) is not None}
        if request.max_tokens == "inf":
            changes["max_tokens"] = None
        self.settings = msgspec.structs.replace(context.settings, **changes)
        self.id = context.new_id("resp")
        self.item = Item(conversation.new_id(), "assistant", self.settings.speak, "", "in_progress")
        self.is_aside = request.out_of_band and not self.item.spoken
        """It needs neither the voice nor the history, so nothing waits for it or interrupts it."""
        self.is_answer = not (request.out_of_band or request.say)
        """It answers the turns so far."""
        self.ended = False
        self._turn = context.turn
        self._announced = False
        self._after = ROOT
        self.emit(
            events.ResponseStarted(
                self.id, self.item.id, self.item.spoken, request.metadata, request.out_of_band
            )
        )

    def begin(self) -> Prompt | Say | Text:
        """Take the response's place in the conversation, and return what to ask of the models."""
        self._after = self._conversation.last_id
        clip = b"" if self.request.voice else self._context.voice_clip
        if self.request.say:
            voice = voice_for(self.settings, clip)
            return Say(self.request.say, voice) if voice else Text(self.request.say)
        items = self._conversation.items if self._given is None else self._given
        return prompt_for(self.settings, clip, items)

    def begin_unasked(self) -> None:
        self._after = self._conversation.last_id

    def announce_message(self) -> None:
        if not self._announced:
            self._announced = True
            self._add(self.item)

    def call(self, calls: list[ToolCall]) -> None:
        for call in calls if self.settings.parallel_tool_calls else calls[:1]:
            item_id, call_id = self._conversation.new_id(), self._context.new_id("call")
            self._add(
                Item(item_id, "tool_call", False, call.arguments, call_id=call_id, name=call.name)
            )

    def end(self, status: Status, reason: str | None, usage: Usage, stalled_ms: int) -> None:
        assert not self.ended
        self.ended = True
        self.item.status = "completed" if status == "completed" else "incomplete"
        counts = msgspec.structs.asdict(usage) | {"stalled_ms": stalled_ms}
        self.emit(events.ResponseEnded(self.id, status, reason, self.item.text or "", **counts))

    def emit(self, event: Event) -> None:
        self._context.emit(event, self._turn)

    def _add(self, item: Item) -> None:
        """After the last item that the model saw, if that is still there."""
        previous_id = None
        if not self.request.out_of_band:
            placed = self._after == ROOT or self._after in self._conversation
            previous_id = self._conversation.add(item, self._after if placed else None)
            self._after = item.id
        self.emit(events.OutputAdded(self.id, item.view(), previous_id))

    def _item(self, given: events.AddItem | str) -> Item:
        if isinstance(given, str):
            return self._conversation.find(given)
        if given.audio is not None:
            raise RefusedError("invalid_value", "add audio as an item first, and refer to its id")
        return Item.written(given.item_id or self._conversation.new_id(), given)

"""The conversation holds what was said, and of a spoken reply only what was heard."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple, Self

from msgspec.structs import replace

from duplex.session.context import Context
from duplex.session.events import (
    AddItem,
    ImageFile,
    ItemStatus,
    ItemView,
    RefusedError,
    Restored,
    Role,
)
from duplex.session.history.parts import around_speech, within_text
from duplex.stage.payloads import LISTEN_RATE_HZ, AudioPart, ImagePart, Part, ToolCall

ROOT = "root"
_RESULT_LOST = {
    True: "(This worked, but its details were lost when the call reconnected. Do not repeat it.)",
    False: "(It is not known if this worked, as the call reconnected. Do not just repeat it.)",
}


class TimedWord(NamedTuple):
    """A `TimedWord` is a word with its place in a reply's audio."""

    text: str
    start_ms: int
    end_ms: int
    is_filler: bool = False


@dataclass(eq=False)
class Item:
    """An `Item` is one entry of the conversation. Only its own methods change its text."""

    id: str
    role: Role
    spoken: bool
    text: str | None
    status: ItemStatus = "completed"
    call_id: str | None = None
    name: str | None = None
    audio: AudioPart | None = None  # of a recent spoken turn, if the language model hears
    images: tuple[ImagePart, ...] = ()  # of a recent item of the user's, if the model sees
    image_places: tuple[int, ...] = ()  # the `at` of each that it came with
    is_frame: bool = False  # it came with pictures and nothing else, and is no turn
    is_seen: bool = False  # the model has been asked to answer its pictures
    # Of a spoken reply: what the client has been sent, so that it can say how much it played.
    words: list[TimedWord] = field(default_factory=list)
    sent_ms: int = 0
    answer: str | None = None  # what the model is shown, such as a reply without stock phrases
    cut_in: bool = False  # of a reply: it began while the caller had only paused
    is_text_told: bool = True  # not of a turn whose transcription failed, or was never tried
    is_hidden: bool = False  # of a call or a result: the server ran the tool, not the client
    call: ToolCall | None = None  # of a tool call, as the model gave it

    @property
    def model_text(self) -> str:
        """A model that saw the stock phrases as its own words would take to saying them.

        Nor is it shown a reply that cut in, so that it gets the caller's turn in one piece.
        """
        if self.cut_in:
            return ""
        return (self.text or "") if self.answer is None else self.answer

    @property
    def parts(self) -> tuple[Part, ...]:
        """All that the model is shown of it."""
        pictures = zip(self.image_places, self.images, strict=False)  # they may have been dropped
        if self.spoken and (said := self.audio or self.model_text):
            return tuple(around_speech(said, pictures))
        return tuple(within_text(self.model_text, pictures))

    @classmethod
    def written(cls, item_id: str, given: AddItem) -> Self:
        """Raises `RefusedError`."""
        if given.role == "tool_call" and not given.name:
            raise RefusedError("invalid_value", "a tool call needs the name of its tool")
        if given.role == "tool_result" and not given.call_id:
            raise RefusedError("invalid_value", "a tool's result needs the call_id of its call")
        call_id = given.call_id or (item_id if given.role == "tool_call" else None)
        item = cls(item_id, given.role, False, given.text, call_id=call_id, name=given.name)
        item.set_pictures(given.images)
        item.is_frame = given.is_frame
        return item

    @classmethod
    def restored(cls, view: ItemView) -> Self:
        """The times of its words are gone, so no truncation can take any of them back."""
        fields = view.id, view.role, view.spoken, view.text, view.status, view.call_id, view.name
        return cls(*fields, words=[TimedWord(view.text or "", 0, 0)])

    def view(self) -> ItemView:
        fields = self.id, self.role, self.spoken, self.text, self.status, self.call_id, self.name
        return ItemView(*fields, images=self.image_places if self.images or self.is_frame else ())

    def set_pictures(self, files: Sequence[ImageFile]) -> None:
        self.images = tuple(file.as_part() for file in files)
        self.image_places = tuple(file.at for file in files)

    def set_speech(self, pcm: bytes) -> None:
        self.audio = AudioPart.of(pcm) if pcm else None

    def set_transcript(self, text: str, *, is_told: bool) -> None:
        self.text, self.is_text_told = text, is_told

    def add_text(self, text: str) -> None:
        self.text = (self.text or "") + text

    def add_speech(self, words: list[TimedWord], sent_ms: int) -> None:
        """These words have been sent. They join the text only once they have been heard."""
        self.words += words
        self.sent_ms = sent_ms

    def keep_heard(self, played_ms: float) -> None:
        """Make a spoken reply's text those words of which at least half was played."""
        if not self.spoken:
            return
        heard = [word for word in self.words if word.start_ms + word.end_ms <= 2 * played_ms]
        self.text = "".join(word.text for word in heard)
        self.answer = "".join(word.text for word in heard if not word.is_filler).lstrip()


class Conversation:
    """The `Conversation` keeps the items in order."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.items: list[Item] = []
        self._by_id: dict[str, Item] = {}

    def __contains__(self, item_id: str) -> bool:
        return item_id in self._by_id

    @property
    def last_id(self) -> str:
        return self.items[-1].id if self.items else ROOT

    @property
    def last_said(self) -> Item | None:
        """The last item that is not a frame."""
        for item in reversed(self.items):
            if not item.is_frame:
                return item
        return None

    def note_seen(self) -> None:
        """The model is being asked to answer all that is here."""
        for item in self.items:
            item.is_seen = True

    def new_id(self) -> str:
        while (item_id := self._context.new_id("item")) in self:
            pass
        return item_id

    def add(self, item: Item, after: str | None = None) -> str | None:
        """Return the id of the item before it, as far as the client knows."""
        assert item.id not in self
        if after is None or after == self.last_id:
            index = len(self.items)
        else:
            index = (
                0
                if after == ROOT
                else self.items.index(self._by_id.get(after) or self.find(after)) + 1
            )
        self.items.insert(index, item)
        self._by_id[item.id] = item
        before = (self.items[at] for at in reversed(range(index)))
        return next((each.id for each in before if not each.is_hidden), None)

    def add_result(self, call: Item, text: str) -> None:
        """The result of a hidden call follows it, and the other calls that were made with it."""
        result = Item(self.new_id(), "tool_result", False, text, call_id=call.call_id)
        result.is_hidden, after = True, None
        if call.id in self:
            later = self.items[self.items.index(call) :]
            after = [*takewhile(attrgetter("is_hidden"), later)][-1].id
        self.add(result, after)

    def revise_result(self, call: Item, text: str) -> None:
        for item in self.items:
            if item.is_hidden and item.role == "tool_result" and item.call_id == call.call_id:
                item.text = text

    def for_model(self, items: Sequence[Item]) -> Sequence[Item]:
        """A locked agent is shown only the client's messages, and not its rules or its tools."""
        if not self._context.is_locked:
            return items
        return [item for item in items if item.role in ("user", "assistant") or item.is_hidden]

    def resolve(self, given: Iterable[AddItem | str]) -> list[Item]:
        """Return the items that a client names or spells out. Raises `RefusedError`."""
        return [self.find(each) if isinstance(each, str) else self._new(each) for each in given]

    def told_items(self) -> list[ItemView]:
        """Return the items, without any text that the client has not been told as final."""
        views = []
        for item in self.for_model(self.items):
            if item.is_hidden:
                views += [replace(item.view(), text="{}")] * (item.role == "tool_call")
            elif item.is_text_told and item.status != "in_progress" and not item.is_frame:
                views.append(item.view())
            else:
                views.append(replace(item.view(), text=None))
        return views

    def restore(self, views: Iterable[ItemView]) -> Restored:
        """Take over the items of a lost session, less those that it had not finished."""
        agent, lost_ids = self._context.agent, []
        for view in views:
            if view.text is None or view.status == "in_progress":
                lost_ids.append(view.id)
            elif view.id not in self:
                self.add(item := Item.restored(view))
                if (
                    agent
                    and item.role == "tool_call"
                    and (agent.is_locked or agent.runs(item.name))
                ):
                    # It is never run again, and nothing that the client held is believed of it.
                    item.is_hidden, item.text = True, "{}"
                    self.add_result(item, _RESULT_LOST[item.status == "completed"])
        shown = tuple(item.view() for item in self.items if not item.is_hidden)
        return Restored(shown, tuple(lost_ids))

    def keep_speech(self, item: Item, pcm: bytes) -> None:
        """Old speech goes in large steps, since each costs the model its cache."""
        item.set_speech(pcm)
        limit = 2 * LISTEN_RATE_HZ * self._context.config.turns.max_heard_s
        if pcm and (size := sum(len(each.audio.data) for each in self.items if each.audio)) > limit:
            ids = []
            for old in self.items:
                if size > limit / 2 and old.audio and old is not item:
                    size, old.audio = size - len(old.audio.data), None
                    ids.append(old.id)
            if ids:
                what, reason = "the audio of old turns was dropped", "turns.max_heard_s is used up"
                self._context.set_aside(what, reason, tuple(ids))

    def remove(self, item: Item) -> None:
        self.items.remove(self._by_id.pop(item.id))

    def find(self, item_id: str, code: str = "item_not_found") -> Item:
        if item_id not in self or self._by_id[item_id].is_hidden:
            raise RefusedError(code, f"no item has the id {item_id[:100]!r}")
        return self._by_id[item_id]

    def _new(self, given: AddItem) -> Item:
        if given.audio is not None:
            raise RefusedError("invalid_value", "add audio as an item first, and refer to its id")
        if given.images and not self._context.config.abilities.sees:
            raise RefusedError("unsupported_parameter", "this server's model cannot see pictures")
        return Item.written(given.item_id or self.new_id(), given)

"""The history: what was said, and of a spoken reply, only what was heard."""

from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from duplex.pipeline.payloads import Message
from duplex.session.events import ItemView, RefusedError, Role

ROOT = "root"


class TimedWord(NamedTuple):
    text: str
    start_ms: int
    end_ms: int


@dataclass(eq=False)
class Item:
    id: str
    role: Role
    spoken: bool
    text: str | None
    # Of a spoken reply: what the client has been sent, so that it can say how much it played.
    words: list[TimedWord] = field(default_factory=list)
    sent_ms: int = 0

    def view(self) -> ItemView:
        return ItemView(self.id, self.role, self.spoken, self.text)

    def keep_heard(self, played_ms: int) -> None:
        """Keep each word of which at least half was played."""
        heard = (word for word in self.words if word.start_ms + word.end_ms <= 2 * played_ms)
        self.text = "".join(word.text for word in heard)


class Conversation:
    def __init__(self) -> None:
        self._items: list[Item] = []
        self._by_id: dict[str, Item] = {}

    def __contains__(self, item_id: str) -> bool:
        return item_id in self._by_id

    def add(self, item: Item, after: str | None = None) -> str | None:
        """Return the id of the item before it."""
        if item.id in self._by_id:
            raise RefusedError("item_create_duplicate_item_id", f"item {item.id!r} already exists")
        if after is None:
            index = len(self._items)
        else:
            index = 0 if after == ROOT else self._items.index(self.find(after)) + 1
        self._items.insert(index, item)
        self._by_id[item.id] = item
        return self._items[index - 1].id if index else None

    def find(self, item_id: str) -> Item:
        if item_id not in self._by_id:
            raise RefusedError("item_not_found", f"no item has the id {item_id!r}")
        return self._by_id[item_id]

    def messages(self, instructions: str, next_turn: str = "") -> list[Message]:
        """The history for a language model. Neighbours of one role are joined, as some demand."""
        said = [Message(item.role, item.text or "") for item in self._items]
        said = [Message("system", instructions), *said, Message("user", next_turn)]
        return [
            Message(role, ("\n" if role == "system" else " ").join(each.text for each in run))
            for role, run in groupby((each for each in said if each.text), attrgetter("role"))
        ]

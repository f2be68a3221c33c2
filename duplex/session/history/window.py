"""The window alone decides how much of a conversation the language model is shown.

It is shown everything, until it answers that a prompt is too long. Then old pictures go, then old
tool results, and only after them the oldest things that people said. The instructions, system items
and the words of the caller's last turn always stay. A cut costs the model its prefix cache, so each
frees much more than it must.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from weakref import WeakKeyDictionary, WeakSet

from duplex.session.effects import SetAside
from duplex.session.history.conversation import Item

_RESULT_GONE = "(This result is no longer shown.)"
_REST_GONE = " (The rest of this result is not shown.)"
_MIN_RESULT_CHARS = 100
_FRAMING_BYTES = 24  # what a chat template puts around a message
_PCM_BYTES_PER_BYTE = 800  # a second of speech takes about as many tokens as 40 letters
_PICTURE_BYTES = 2000  # models take from 64 to over 1000 tokens for one


def size_of(item: Item) -> int:
    """An item's weight in a prompt. It is counted in bytes, which follow tokens in any script."""
    heard = len(item.audio.data) // _PCM_BYTES_PER_BYTE if item.audio else 0
    said = heard or len(item.model_text.encode(errors="replace"))
    return said + len(item.images) * _PICTURE_BYTES + _FRAMING_BYTES


class Window:
    """A `Window` keeps the cuts made so far, so that each prompt starts as the last one did."""

    def __init__(self) -> None:
        # The text that is shown in place of an item's own, or None if the item is left out.
        self._cuts: WeakKeyDictionary[Item, str | None] = WeakKeyDictionary()
        self._without_pictures: WeakSet[Item] = WeakSet()

    def copy(self) -> "Window":
        window = Window()
        window._cuts = self._cuts.copy()
        window._without_pictures = self._without_pictures.copy()
        return window

    def shown(self, items: Sequence[Item]) -> Sequence[Item]:
        is_cut = self._cuts or self._without_pictures
        return [self._as_shown(item) for item in self._kept(items)] if is_cut else items

    def cut(self, items: Sequence[Item], fixed: int, share_that_fits: float) -> SetAside | None:
        """Make one cut, and return what it took, or None if nothing more may go.

        `fixed` is the size of the instructions and tools. Sizes only estimate tokens, so each cut
        takes one kind of thing, and the model is asked again before anything dearer goes.
        """
        items = self._kept(items)
        total = fixed + self._size(items)
        last_turn = [item for item in items if item.role == "user" and not item.is_frame][-1:]
        answered = max((at for at, item in enumerate(items) if _is_answer(item)), default=0)
        seen, unseen = (
            [item for item in part if self._as_shown(item).images]
            for part in (items[:answered], items[answered:])
        )
        pinned = {*last_turn, *unseen, *(item for item in items if item.role == "system")}
        excess = total * (1 - share_that_fits)
        spare = total - excess - fixed - self._size([*pinned])
        room = max(0, spare)

        old = [item for item in items[:answered] if item.role == "tool_result"]
        new = [item for item in items[answered:] if item.role == "tool_result"]
        awaited = {item.call_id for item in new}
        pinned |= {item for item in items if item.call_id in awaited}
        return (
            self._drop_pictures(seen)
            or self._drop_pictures((unseen[:-1] or unseen) if spare < 0 else [])
            or self._drop_refused(items, pinned, room)
            or self._drop_results(old, excess, room)
            or self._shorten_results(new, room / 2)
            or self._drop_turns(items, pinned, excess, room)
            or self._shorten_results(new, 0.9 * self._size(new) - excess)
            or self._drop_pictures(unseen)
        )

    def _drop_pictures(self, items: list[Item]) -> SetAside | None:
        self._without_pictures.update(items)
        return _set_aside("pictures were left out of the prompt", items)

    def _drop_refused(self, items: list[Item], pinned: set[Item], room: float) -> SetAside | None:
        """A turn that was too long to be answered must not take all that came before it along."""
        said = [item for item in items if item.role != "system" and (item.model_text or item.audio)]
        gone = [
            item
            for item, following in pairwise(said)
            if item.role == following.role == "user"
            and item not in pinned
            and self._size([item]) > room
        ]
        self._cuts.update(dict.fromkeys(gone))
        return _set_aside("turns that are too long by themselves were left out of the prompt", gone)

    def _drop_results(self, results: list[Item], excess: float, room: float) -> SetAside | None:
        results = [item for item in results if len(self._text(item)) > len(_RESULT_GONE)]
        left = self._size(results)
        limit, gone = min(left - excess, room / 4), []
        for item in results:
            if left > limit:
                left -= self._size([item])
                self._cuts[item] = _RESULT_GONE
                gone.append(item)
        return _set_aside("old tool results were left out of the prompt", gone)

    def _shorten_results(self, results: list[Item], room: float) -> SetAside | None:
        """Each has an equal share of the room, and loses its end: a list starts with its best."""
        shortened = []
        for done, item in enumerate(sorted(results, key=lambda each: self._size([each]))):
            text, size = self._text(item), self._size([item])
            chars = max(int(len(text) * room / (len(results) - done) / size), _MIN_RESULT_CHARS)
            if chars + len(_REST_GONE) < 0.9 * len(text):
                self._cuts[item] = text[:chars] + _REST_GONE
                shortened.append(item)
            room -= self._size([item])
        return _set_aside("tool results were shortened in the prompt", shortened)

    def _drop_turns(
        self, items: list[Item], pinned: set[Item], excess: float, room: float
    ) -> SetAside | None:
        """Whole exchanges go. The one in progress is touched only if that cannot be helped."""
        starts = [at for at, item in enumerate(items) if _begins_exchange(items, at)]
        freed, gone = 0, []
        for at, item in enumerate(items):
            if at >= max(starts, default=0):
                if freed >= excess and item.role != "tool_result":
                    break
            elif freed >= excess + room / 2 and _begins_exchange(items, at):
                break
            if item not in pinned:
                freed += self._size([item])
                self._cuts[item] = None
                gone.append(item)
        return _set_aside("the oldest turns were left out of the prompt", gone)

    def _kept(self, items: Sequence[Item]) -> list[Item]:
        return [item for item in items if self._cuts.get(item, "") is not None]

    def _as_shown(self, item: Item) -> Item:
        if item in self._without_pictures:
            return replace(item, images=())
        return replace(item, text=text) if (text := self._cuts.get(item)) else item

    def _text(self, item: Item) -> str:
        return self._as_shown(item).model_text

    def _size(self, items: Sequence[Item]) -> int:
        return sum(size_of(self._as_shown(item)) for item in items)


def _is_answer(item: Item) -> bool:
    return item.role == "assistant" and bool(item.model_text)


def _begins_exchange(items: Sequence[Item], at: int) -> bool:
    return items[at].role == "user" and (at == 0 or items[at - 1].role != "user")


def _set_aside(what: str, items: Sequence[Item]) -> SetAside | None:
    ids = tuple(item.id for item in items)
    return SetAside(what, "the language model's context is full", ids) if items else None

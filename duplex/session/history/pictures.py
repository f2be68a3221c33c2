"""A camera sends pictures without end and deletes none, so the session keeps only a few.

An item of pictures alone is a *frame*. It is no turn: it neither interrupts nor asks for an answer.
"""

import math
from collections.abc import Callable, Iterable, Iterator

from duplex.session.context import Context
from duplex.session.events import CANNOT_SEE, Rejected
from duplex.session.history.conversation import Item
from duplex.stage.payloads import ImagePart

_MAX_KEPT_BYTES = 24 << 20
_TELL_EVERY_S = 60  # or a camera would fill the log and the call's report
_BLIND = "this server's model cannot see, so pictures are left out of the conversation"
_UNSEEN_NOTE = " (A picture came with this, but you cannot see pictures.)"


class Pictures:
    """`Pictures` keeps track of the items that have any, and drops the old ones."""

    def __init__(self, context: Context, remove: Callable[[Item], None]) -> None:
        self._context = context
        self._remove = remove
        self._items: list[Item] = []  # in the order in which they came
        self._has_warned = False
        self._replaced = 0
        self._told_at = -math.inf

    @property
    def has_new(self) -> bool:
        """Whether there is a picture that the model has not been asked about."""
        return any(item.images and not item.is_seen for item in self._items)

    def hide_if_blind(self, item: Item) -> None:
        """A model that is asked about a picture which it lacks would make one up."""
        if not self._context.config.abilities.sees:
            item.images, item.status = (), "incomplete"
            item.answer = item.text + _UNSEEN_NOTE if item.text else None

    def keep(self, item: Item, command_id: str | None) -> None:
        """Take an item that has just joined the conversation."""
        context = self._context
        earlier, self._items = self._items, [*self._items, item]
        if not context.config.abilities.sees:
            self._warn(command_id)
        if context.model_leads or not context.config.abilities.sees:
            self._drop_replaced(earlier)  # no prompt will show them
            return
        if item.is_frame:
            new = [each for each in self._items if each.is_frame and not each.is_seen]
            self._drop_replaced(new[: -context.config.turns.max_new_pictures])
        self._drop_oldest()

    def forget(self, item: Item) -> None:
        if item in self._items:
            self._items.remove(item)

    def take_newest(self) -> ImagePart | None:
        """Return the picture for a leading model's next tick, unless it has had it."""
        if not self.has_new:
            return None
        self._items[-1].is_seen = True
        return self._items[-1].images[-1]

    def tell_of_replaced(self) -> None:
        if self._replaced:
            what = f"pictures that the model had not seen were dropped ({self._replaced})"
            self._context.set_aside(what, "newer ones took their place")
            self._replaced, self._told_at = 0, self._context.now

    def _warn(self, command_id: str | None) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._context.emit(Rejected(CANNOT_SEE, _BLIND, command_id))
            self._context.set_aside("this call's pictures are left out", "the model cannot see")

    def _drop_replaced(self, items: list[Item]) -> None:
        for item in items:
            self._replaced += 0 if item.is_seen else len(item.images)
            self._drop(item)
        if self._context.now >= self._told_at + _TELL_EVERY_S:
            self.tell_of_replaced()

    def _drop_oldest(self) -> None:
        """Half go at once, since each drop costs the model its prefix cache from there on."""
        if self._share_used() <= 1:
            return
        gone = []
        for item in self._items[:-1]:
            if self._share_used() > (0.5 if item.is_seen else 1):
                gone.append(item.id)
                self._drop(item)
        what, reason = "old pictures were dropped", "turns.max_pictures or its 24 MiB are used up"
        self._context.set_aside(what, reason, tuple(gone))

    def _share_used(self) -> float:
        sizes = [len(image.data) for item in self._items for image in item.images]
        limit = self._context.config.turns.max_pictures
        return max(len(sizes) / limit, sum(sizes) / _MAX_KEPT_BYTES)

    def _drop(self, item: Item) -> None:
        self.forget(item)
        item.images = ()
        if item.is_frame:
            self._remove(item)


def with_frames_in_place(items: Iterable[Item]) -> Iterator[Item]:
    """A frame that came while a tool ran waits for the caller's next turn.

    It would otherwise part a call from its result, or be answered instead of the result.
    """
    waiting: list[Item] = []
    is_in_call = False
    for item in items:
        if item.is_frame:
            if is_in_call:
                waiting.append(item)
                continue
        else:
            is_in_call = item.role == "tool_call" or item.is_hidden
            if item.role == "user":
                yield from waiting
                waiting.clear()
        yield item

"""Pictures are decoded and sliced on threads, so that no step waits for one caller's photo."""

import math
import time
from collections import deque
from collections.abc import Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from duplex.stage.pictures import decode_picture
from duplex_stages.minicpmo.thinker.entries import SlicedPicture
from duplex_stages.minicpmo.vision.slicing import Tile, tiles_of

_THREADS = 4  # a camera's frame takes a core several times as long as it takes a GPU
_POLL_S = 0.005


def slice_picture(picture: SlicedPicture) -> list[Tile]:
    return tiles_of(decode_picture(picture.image), picture.grid)


class Slicer:
    """A `Slicer` holds each owner's pictures, in order, until they are taken to be encoded."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS)
        self._queues: dict[Hashable, deque[tuple[SlicedPicture, Future[list[Tile]]]]] = {}
        self._waiting: set[Hashable] = set()

    def start(self, owner: Hashable, pictures: Iterable[SlicedPicture]) -> None:
        """These replace any that the owner had."""
        self.drop(owner)
        queue = deque((each, self._threads.submit(slice_picture, each)) for each in pictures)
        self._queues[owner] = queue

    def is_busy(self, owner: Hashable) -> bool:
        """Whether `take` could block. If so, `wake_at` says when to ask again."""
        if all(tiles.done() for _, tiles in self._queues.get(owner, ())):
            self._waiting.discard(owner)
            return False
        self._waiting.add(owner)
        return True

    def wake_at(self) -> float:
        return time.monotonic() + _POLL_S if self._waiting else math.inf

    def first(self, owner: Hashable) -> SlicedPicture | None:
        return queue[0][0] if (queue := self._queues.get(owner)) else None

    def take(self, owner: Hashable) -> list[Tile]:
        """Remove the owner's first picture, and return its tiles."""
        return self._queues[owner].popleft()[1].result()

    def drop(self, owner: Hashable) -> None:
        self._waiting.discard(owner)
        for _, tiles in self._queues.pop(owner, ()):
            tiles.cancel()

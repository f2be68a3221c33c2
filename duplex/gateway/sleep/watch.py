"""A gateway follows the hub's sleep by asking again whenever it is told of a change."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from duplex.server.sleep import Sleep
from duplex.session.events import RefusedError

T = TypeVar("T")

_REMIND_S = 1


class SleepWatch:
    """A `SleepWatch` lets a gateway's tasks wait for the stages. The hub bounds each wait."""

    def __init__(self, sleep: Sleep) -> None:
        self.sleep = sleep
        self._changed = asyncio.Event()
        self._is_closed = False

    def note_change(self) -> None:
        self._changed.set()
        self._changed.clear()

    def close(self) -> None:
        """Refuse those who are waiting, and any who would."""
        self._is_closed = True
        self.note_change()

    async def until(
        self, answer: Callable[[], T | None], meanwhile: Callable[[], None] = lambda: None
    ) -> T:
        """Wait until `answer` gives something true. Raises `RefusedError`."""
        while not (result := answer()):
            if self._is_closed:
                raise shutting_down()
            meanwhile()
            with suppress(TimeoutError):
                async with asyncio.timeout(_REMIND_S):
                    await self._changed.wait()
        return result

    async def until_awake(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """This is for a user whom `Sleep.welcome` has asked to wait. Raises `RefusedError`."""
        await self.until(self.sleep.is_ready, meanwhile)


def shutting_down() -> RefusedError:
    return RefusedError("server_draining", "the server is shutting down; try again")

"""What a caller sends while the stages wake is kept, and is then heard from its beginning."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator

from duplex.gateway.transport.interface import Frame, Transport
from duplex.session.events import RefusedError

MAX_BACKLOG_BYTES = 32 << 20  # over eight minutes of Realtime's audio
_MIN_CHARGE_BYTES = 256


class Backlog:
    """A `Backlog` keeps reading its connection, so pings are answered and a hang-up is noticed."""

    def __init__(
        self, transport: Transport, group: asyncio.TaskGroup, refuse: Callable[[RefusedError], None]
    ) -> None:
        self._frames: deque[Frame] = deque()
        self._is_filling = True
        self._filling = group.create_task(self._fill(transport, refuse))

    def __len__(self) -> int:
        return len(self._frames)

    def kept(self) -> Iterator[Frame]:
        """Give the messages that have come so far, and keep no more after the read under way."""
        self._is_filling = False
        while self._frames:
            yield self._frames.popleft()

    async def last(self) -> Frame | None:
        """Finish the read that is under way, since to cancel it could lose a message."""
        self._is_filling = False
        await self._filling
        return self._frames.popleft() if self._frames else None

    def close(self) -> None:
        self._filling.cancel()

    async def _fill(self, transport: Transport, refuse: Callable[[RefusedError], None]) -> None:
        size = 0
        while self._is_filling and (frame := await transport.receive()) is not None:
            self._frames.append(frame)
            if (size := size + max(len(frame), _MIN_CHARGE_BYTES)) > MAX_BACKLOG_BYTES:
                cause = f"over {MAX_BACKLOG_BYTES >> 20} MiB came while the models were waking"
                refuse(RefusedError("input_audio_buffer_full", cause))
                return

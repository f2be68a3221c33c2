"""A `Transport` is what the call lifecycle and the codecs need of a connection."""

from collections.abc import Callable
from typing import Protocol

Frame = str | bytes
"""One whole message, of text or of bytes."""

DIRECT = "duplex.direct"
"""Our own server puts a `DirectWebSocket` in the ASGI extension of this name."""

MAX_UNSENT_BYTES = 4 << 20  # a minute of speech, on top of what the kernel holds


class Transport(Protocol):
    """A transport carries one client's messages in order, and knows nothing of their meaning."""

    @property
    def has_ended(self) -> bool: ...

    @property
    def dropped(self) -> bool:
        """Whether it ended without either side meaning it to."""

    @property
    def end_reason(self) -> str:
        """This code says why it ended, and is the call's own unless the server knows better."""

    async def receive(self, shortcut: Callable[[Frame], bool] | None = None) -> Frame | None:
        """Return the next message, or None if the connection has ended.

        Meanwhile it may offer each message to `shortcut`, and waits on if that returns True.
        """

    def send(self, frame: Frame) -> None:
        """Queue a message without waiting. A client past `MAX_UNSENT_BYTES` is hung up on."""

    async def run(self, max_idle_s: float) -> None:
        """Send what is queued until the connection ends. End it if the client stays idle."""

    def end(self, code: int, reason: str) -> None:
        """End it with a WebSocket close code, unless it has ended. Later messages are dropped."""

    async def close(self) -> None:
        """If the server ended the connection, send what is left and say why."""

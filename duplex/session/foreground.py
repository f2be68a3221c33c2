"""Telling the caller's speech from speech in the background."""

from duplex.session.effects import Context
from duplex.session.frame import Frame


class Foreground:
    """Follows the level of the caller's voice."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def admits(self, frame: Frame, *, is_echo: bool) -> bool:
        """Whether a frame is the caller's speech. It must be shown every frame, in order."""
        return frame.is_speech and not is_echo

    def note_turn(self) -> None:
        """The speech that was admitted last has been committed as a turn."""

"""A caller's audio is held back until the core has a use for it. This has no I/O and no clock."""

import math

from duplex.session.core import Core
from duplex.session.events import AppendAudio

_MAX_HELD_S = 0.1  # for the audio of a client that has stopped sending
# Silence between turns decides nothing, so it wakes the core and the detector less often. The
# detector lags, and so the silence just after a sound does not count.
_SILENT_AFTER_S, _SILENT_PIECE_S = 0.5, 0.25
_MAX_DEFERRED_BYTES = 32 << 10  # more is not live audio, and would hold up a sweep


class HeldAudio:
    """`HeldAudio` gathers messages until they can decide something, and in a crowd until a sweep.

    The core, the resampler and the detector then run about half as often.
    """

    def __init__(self, core: Core) -> None:
        self.messages: list[AppendAudio] = []
        self.due_at = math.inf
        self._core = core
        self._bytes = self._missing_bytes = self._silent_bytes = 0

    def add(self, message: AppendAudio, now: float, is_crowded: bool) -> bool:
        """Hold a message, and return whether to `take` the audio at once."""
        audio, given, before = message.audio, self._core.detected_format, self._silent_bytes
        self._silent_bytes = before + len(audio) if given and given.is_silent(audio) else 0
        if before or not self.messages:
            self._missing_bytes, self.due_at = self._count_missing(), now + _MAX_HELD_S
        self.messages.append(message)
        self._bytes += len(audio)
        return self._bytes >= self._missing_bytes and not (is_crowded and self._defer())

    def review(self, is_crowded: bool) -> bool:
        """Return whether to `take` the audio at once, as the core may now need less of it."""
        self._missing_bytes = self._count_missing()
        return self._bytes >= self._missing_bytes and not (is_crowded and self._defer())

    def take(self) -> AppendAudio:
        """Join all to the first message, which is the one to blame if the buffer is full."""
        held, self.messages, self._bytes, self.due_at = self.messages, [], 0, math.inf
        if len(held) > 1:
            held[0].audio = b"".join([each.audio for each in held])
        return held[0]

    def may_defer(self) -> bool:
        return self._core.is_routine and self._bytes < _MAX_DEFERRED_BYTES

    def _defer(self) -> bool:
        if is_deferred := self.may_defer():
            self.due_at = -math.inf
        return is_deferred

    def _count_missing(self) -> int:
        if self._silent_bytes and (given := self._core.detected_format):
            second = given.rate_hz * given.sample_bytes
            if self._silent_bytes > _SILENT_AFTER_S * second and self._core.is_between_turns:
                return round(_SILENT_PIECE_S * second)
        return self._core.missing_bytes

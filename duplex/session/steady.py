"""Most inputs only move audio along, so they need not visit every part of the core.

A session is *steady* while nothing is under way but listening, and either one confirmed turn or
the playing of one reply. It stays so until an input or an effect is of a kind not listed here. The
effects are exactly those that advancing every part would give.
"""

import math

from duplex.session import events
from duplex.session.context import Context
from duplex.session.effects import FeedJob, SteerJob, Wake
from duplex.session.turns.dialogue import Dialogue
from duplex.session.turns.floor import ServerFloor
from duplex.stage.payloads import Activity

_HEARD = {events.AppendAudio, Activity}
_ROUTINE_EFFECTS = frozenset({FeedJob, SteerJob, Wake, events.AudioDelta, events.TextDelta})


class Steady:
    """`Steady` advances only the floor and the reply of a steady session, and only when due."""

    def __init__(self, context: Context, floor: ServerFloor, dialogue: Dialogue) -> None:
        self._context = context
        self._floor = floor
        self._dialogue = dialogue
        self._responder = dialogue.responder
        self._is_in_turn = False
        self.holds = False
        """The session is steady."""

    def review(self) -> None:
        """Every part has been advanced for a routine input. See if all have come to rest."""
        floor = self._floor
        self._is_in_turn = not floor.is_free
        if self._is_in_turn:
            is_plain = floor.is_taken and not self._responder.current
        else:
            is_plain = not floor.is_waiting
        is_routine = _ROUTINE_EFFECTS.issuperset(map(type, self._context.effects))
        self.holds = is_plain and is_routine and self._dialogue.is_steady

    def advance(self, kind: type) -> float | None:
        """Advance after a routine input, and return when to wake.

        Return None if the floor has news, for which the whole dialogue must be advanced.
        """
        effects, floor, reply = self._context.effects, self._floor, self._responder.current
        if self._is_in_turn or effects or kind in _HEARD:
            floor.advance()
            is_routine = _ROUTINE_EFFECTS.issuperset(map(type, effects))
            if not (is_routine and (self._is_in_turn or floor.is_free)):
                return None
        if reply is None:
            return floor.wake_at if self._is_in_turn else math.inf
        if self._context.now >= reply.due_at or kind is events.Played:
            self._dialogue.advance_responses(True, True, listening=False, contested=False)
            if not _ROUTINE_EFFECTS.issuperset(map(type, effects)):
                self.holds = False
                return self._dialogue.wake_at
        return reply.wake_at

"""A client that never answers a tool call must not leave its caller in silence."""

import math

from duplex.session.context import Context
from duplex.session.history.conversation import Conversation, Item


class UnansweredCalls:
    """`UnansweredCalls` times the silence after a call to one of the client's tools."""

    def __init__(self, context: Context, conversation: Conversation) -> None:
        self._context = context
        self._conversation = conversation
        self.gives_up_at = math.inf
        self._given_up: Item | None = None

    def note_sound(self) -> None:
        self.gives_up_at = math.inf

    def give_up_if_late(self) -> bool:
        """Nobody is speaking. Return True, once, if a call has now waited for too long."""
        context, last = self._context, self._conversation.last_said
        call = last if last and last.call and not last.is_hidden else None
        if call is None or call is self._given_up:
            self.gives_up_at = math.inf
            return False
        wait_s = context.config.turns.tool_wait_s
        self.gives_up_at = min(self.gives_up_at, context.now + wait_s)
        if context.now < self.gives_up_at:
            return False
        self._given_up, self.gives_up_at = call, math.inf
        reason = f"the client gave {call.name} no result in {wait_s:g} s"
        context.set_aside("a tool call is unanswered", reason, (call.id,))
        return True

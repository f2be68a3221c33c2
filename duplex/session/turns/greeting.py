"""The greeting is said once the client has had time to set up, unless somebody has spoken."""

import math

from duplex.session.context import Context
from duplex.session.history.conversation import Conversation
from duplex.session.speaking.responder import Responder

# A client sets its audio format after the session has opened, and before it sends any audio.
_SETUP_S = 1.0


class Greeting:
    """The `Greeting` knows whether and when the agent should speak first."""

    def __init__(self, context: Context, conversation: Conversation, responder: Responder) -> None:
        self._context = context
        self._conversation = conversation
        self._responder = responder
        self._at = math.inf

    @property
    def due_at(self) -> float:
        """No greeting follows anything said, such as a history that a client has replayed."""
        settings = self._context.settings
        if not settings.greeting or settings.transcribe_only or self._context.model_leads:
            return math.inf
        if self._responder.has_responded:
            return math.inf
        is_first = all(item.role == "system" or item.is_frame for item in self._conversation.items)
        return self._at if is_first else math.inf

    def open(self) -> None:
        self._at = self._context.now + _SETUP_S

    def note_audio(self) -> None:
        self._at = -math.inf

"""The language model is put to work before a turn has ended, so that the answer comes sooner."""

from msgspec.structs import replace

from duplex.config.schema import Settings
from duplex.session.context import Context
from duplex.session.history.conversation import Conversation, Item
from duplex.session.history.prompting import Draft, Prompter, fault_of
from duplex.session.speaking.generation import Generation
from duplex.stage.payloads import Say, Text


class Speculator:
    """The `Speculator` starts every answer's generation, ahead of time where it can."""

    def __init__(self, context: Context, conversation: Conversation, prompter: Prompter) -> None:
        self._context = context
        self._conversation = conversation
        self._prompter = prompter
        self.speculation: Generation | None = None
        self._prefill: Generation | None = None

    def prefill(
        self, settings: Settings, *added: Item, only_system: bool = False
    ) -> Generation | None:
        """Have the model read the history into its prefix cache, which also shows if it fits."""
        context, items = self._context, [*self._conversation.items, *added]
        items = [item for item in items if item.role == "system" or not only_system]
        draft = self._prompter.draft(settings, context.clone, items=items)
        if not (draft.prompt.messages or draft.prompt.tools):
            return None
        # To a model that hears, the voice is part of the prompt.
        voice = draft.prompt.voice if context.config.abilities.hears else None
        draft.prompt = replace(draft.prompt, voice=voice, max_tokens=0)
        self._prefill = self._start(draft, context.now, speculative=True)
        return self._prefill

    def speculate(self, turn: Item, spoken_at: float, language: str | None) -> None:
        """Begin, unseen, the answer to what may turn out to be the whole turn."""
        assert self.speculation is None
        settings, clone = self._context.settings, self._context.clone
        items = [*self._conversation.items, turn]
        draft = self._prompter.draft(settings, clone, items=items, spoken=language)
        if not fault_of(draft.prompt):
            self.speculation = self._start(draft, spoken_at, speculative=True)

    def drop(self) -> None:
        if self.speculation:
            self.speculation.stop()
            self.speculation = None

    def stop(self) -> None:
        """The call is over, so no answer will be needed."""
        self.drop()
        if self._prefill:
            self._prefill.stop()

    def generate(self, ask: Draft | Say | Text, since: float, *, aside: bool) -> Generation:
        """Return the speculation if it was given this very prompt, and otherwise start afresh."""
        early = self.speculation
        if early and isinstance(ask, Draft) and early.prompt == ask.prompt and not early.error:
            self.speculation = None
            return early
        if not aside:
            self.drop()
        return self._start(ask, since, speculative=False)

    def _start(self, ask: Draft | Say | Text, since: float, *, speculative: bool) -> Generation:
        if self._prefill:
            self._prefill.stop()  # the next prompt takes over what it has read
        return Generation(self._context, ask, speculative=speculative, since=since)

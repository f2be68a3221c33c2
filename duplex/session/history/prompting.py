"""A prompt is made of the conversation's items, as many as the model can take."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

import msgspec

from duplex.config.schema import Settings
from duplex.session.context import Context
from duplex.session.effects import SetAside
from duplex.session.history.conversation import Conversation, Item
from duplex.session.history.pictures import with_frames_in_place
from duplex.session.history.window import Window, size_of
from duplex.session.languages.choice import session_tag
from duplex.stage.payloads import Message, Prompt, Tool, ToolCall, Voice

# A quarter of a million tokens. It bounds what each turn of an endless call sends to a stage.
_MAX_HISTORY_BYTES = 1_000_000
_NO_RESULT = "(There is no result yet.)"


class Prompter:
    """The `Prompter` makes a session's prompts, and keeps the cuts that they have needed."""

    def __init__(self, context: Context, conversation: Conversation) -> None:
        self.context = context
        self._conversation = conversation
        self.window = Window()

    def draft(
        self,
        settings: Settings,
        clone: Voice,
        *,
        items: Sequence[Item] | None = None,
        aside: bool = False,
        out_of_band: bool = False,
        spoken: str | None = None,
    ) -> "Draft":
        """Ask for the answer to `items`, by default the conversation.

        `spoken` is the caller's language, if a turn that is not yet committed will change it.
        """
        language = session_tag(settings, spoken or self.context.spoken_language)
        must_call = settings.tool_choice not in ("auto", "none") and not self.context.is_locked
        blank = Prompt(
            [],
            voice_for(settings, clone, language),
            settings.max_tokens,
            self.context.tools(settings, with_agents=not out_of_band),
            must_call,
            settings.sampling,
            self.context.session_id,
            aside,
        )
        items = self._conversation.for_model(self._conversation.items if items is None else items)
        return Draft(self, blank, self.context.instructions(settings), items)


class Draft:
    """A `Draft` is a prompt that can be cut until it fits.

    Its cuts become the session's only once the model has accepted it, so that a prompt which can
    never fit costs no history. Those of an aside never do.
    """

    def __init__(
        self, prompter: Prompter, blank: Prompt, instructions: str, items: Sequence[Item]
    ) -> None:
        self._prompter = prompter
        self._instructions = instructions
        self._items = tuple(with_frames_in_place(items))
        self._window = prompter.window
        self._cuts: list[SetAside] = []
        self.prompt = blank
        while (size := sum(map(size_of, self._window.shown(self._items)))) > _MAX_HISTORY_BYTES:
            if not self._cut(_MAX_HISTORY_BYTES / size):
                break
        self._write()

    def shrink(self, share_that_fits: float) -> bool:
        """Cut the prompt. Return False if nothing more may go."""
        if was_cut := self._cut(share_that_fits):
            self._write()
        return was_cut

    def accept(self) -> None:
        if self._cuts and not self.prompt.aside:
            self._prompter.window = self._window
        self._prompter.context.effects += self._cuts

    def _cut(self, share_that_fits: float) -> bool:
        self._window = self._window.copy()
        fixed = fixed_size(self._instructions, self.prompt.tools)
        if cut := self._window.cut(self._items, fixed, share_that_fits):
            self._cuts.append(cut)
        return cut is not None

    def _write(self) -> None:
        said = [Message("system", self._instructions), *_paired(self._window.shown(self._items))]
        self.prompt = msgspec.structs.replace(self.prompt, messages=_joined(said))


def fixed_size(instructions: str, tools: Sequence[Tool]) -> int:
    return len(instructions.encode(errors="replace")) + len(msgspec.json.encode(tools))


def fault_of(prompt: Prompt) -> str | None:
    """Return why a prompt cannot be answered, if it cannot."""
    if not prompt.messages:
        return "there is nothing to respond to: no instructions and no words"
    if prompt.must_call and not prompt.tools:
        return "tool_choice demands a call, but there is no such tool"
    return None


def voice_for(settings: Settings, clone: Voice, language: str | None) -> Voice | None:
    voice = Voice(settings.voice, settings.speed, clone.clip, language, clone.transcript)
    return voice if settings.speak else None


def _paired(items: Iterable[Item]) -> Iterator[Message]:
    """Every call gets a result straight after it. One that came later is told where it came."""
    calls: dict[str, ToolCall] = {}
    results: dict[str, str] = {}
    names: dict[str, str] = {}

    def settle() -> Iterator[Message]:
        if calls:
            yield Message("assistant", "", tuple(calls.values()))
            for key, call in calls.items():
                yield Message("tool", results.get(key, _NO_RESULT), call_id=call.id)
            calls.clear()
            results.clear()

    for item in items:
        call_id, text = item.call_id or "", item.model_text
        match item.role:
            case "tool_call":
                if results:
                    yield from settle()
                names[call_id] = item.name or ""
                call = item.call or ToolCall(names[call_id], text or "{}")
                calls[call_id] = msgspec.structs.replace(call, id=call.id or call_id)
            case "tool_result" if call_id in calls:
                results[call_id] = text
            case "tool_result":
                yield from settle()
                yield Message("user", f"({names.get(call_id, 'A tool')} has returned: {text})")
            case "user" if item.audio or item.images:
                yield from settle()
                yield Message.of("user", item.parts)
            case role if text:
                yield from settle()
                yield Message(role, text)
    yield from settle()


def _joined(said: Iterable[Message]) -> list[Message]:
    """Neighbours of one role become one message."""
    messages: list[Message] = []
    kept = (each for each in said if each.parts or each.calls or each.role == "tool")
    for role, neighbours in groupby(kept, attrgetter("role")):
        run = list(neighbours)
        if role == "tool" or len(run) == 1:
            messages += run
        elif role == "system":
            messages.append(Message(role, "\n".join(each.text for each in run)))
        else:
            parts = (part for each in run for part in each.parts)
            messages.append(Message.of(role, parts, run[-1].calls))
    return messages

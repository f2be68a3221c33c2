"""The conversation in the strict form that language models and their endpoints demand."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from duplex.pipeline.config import Settings
from duplex.pipeline.payloads import Message, Prompt, ToolCall, Voice
from duplex.session.conversation import Item

# More than any model is shown. It bounds what each turn of an endless call sends to the stage.
_MOST_CHARS = 400_000
_NO_RESULT = "(There is no result yet.)"


def prompt_for(
    settings: Settings, clip: bytes, items: Sequence[Item], *next_turn: Message
) -> Prompt:
    said = [Message("system", settings.instructions), *_paired(_latest(items)), *next_turn]
    tools, must_call = settings.offered_tools, settings.tool_choice not in ("auto", "none")
    voice = voice_for(settings, clip)
    return Prompt(_joined(said), voice, settings.max_tokens, tools, must_call, settings.sampling)


def voice_for(settings: Settings, clip: bytes) -> Voice | None:
    return Voice(settings.voice, settings.speed, clip) if settings.speak else None


def turn_message(text: str, pcm: bytes) -> Message:
    return Message("user", "" if pcm else text, pcm=pcm)


def _latest(items: Sequence[Item]) -> Sequence[Item]:
    chars = 0
    for first in reversed(range(len(items))):
        if (chars := chars + len(items[first].text or "")) > _MOST_CHARS:
            return items[first + 1 :]
    return items


def _paired(items: Iterable[Item]) -> Iterator[Message]:
    """Every call gets a result straight after it. One that came later is told where it came."""
    calls: dict[str, ToolCall] = {}
    results: dict[str, str] = {}
    names: dict[str, str] = {}

    def settle() -> Iterator[Message]:
        if calls:
            yield Message("assistant", "", tuple(calls.values()))
            yield from (Message("tool", results.get(at, _NO_RESULT), call_id=at) for at in calls)
            calls.clear()
            results.clear()

    for item in items:
        call_id, text = item.call_id or "", item.text or ""
        match item.role:
            case "tool_call":
                if results:
                    yield from settle()
                names[call_id] = item.name or ""
                calls[call_id] = ToolCall(names[call_id], text or "{}", call_id)
            case "tool_result" if call_id in calls:
                results[call_id] = text
            case "tool_result":
                yield from settle()
                yield Message("user", f"({names.get(call_id, 'A tool')} has returned: {text})")
            case "user" if item.pcm:
                yield from settle()
                yield turn_message(text, item.pcm)
            case role if text:
                yield from settle()
                yield Message(role, text)
    yield from settle()


def _joined(said: Iterable[Message]) -> list[Message]:
    """Neighbours of one role become one message."""
    messages: list[Message] = []
    kept = (each for each in said if each.text or each.calls or each.pcm or each.role == "tool")
    for role, neighbours in groupby(kept, attrgetter("role")):
        run = list(neighbours)
        if role == "tool" or len(run) == 1:
            messages += run
        else:
            text = ("\n" if role == "system" else " ").join(each.text for each in run if each.text)
            pcm = b"".join(each.pcm for each in run)
            messages.append(Message(role, text, run[-1].calls, pcm=pcm))
    return messages

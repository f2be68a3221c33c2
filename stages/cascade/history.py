"""Which part of a long conversation a language model is shown."""

from collections.abc import Callable, Sequence

from duplex.pipeline.payloads import Message


def pinned_count(messages: Sequence[Message]) -> int:
    """How many messages at the start never drop out: the instructions, if there are any."""
    return 1 if messages and messages[0].role == "system" else 0


def latest_turns(
    messages: Sequence[Message], budget: int, size: Callable[[str], int]
) -> list[Message]:
    """The instructions, and as many of the latest turns as come to about `budget` without them.

    Dropping a turn invalidates the KV of all that follows, so turns go in large steps, and by
    preference when a reply has just ended: the rest is then read again while the caller speaks.
    The cuts depend only on the messages up to them, so they stay put as the history grows.
    """
    pinned = first = pinned_count(messages)
    used = 0
    for last in range(pinned, len(messages)):
        used += size(messages[last].text)
        if used > (budget * 7 // 8 if messages[last].role == "assistant" else budget):
            while first < last and (used > budget // 2 or messages[first].role != "user"):
                used -= size(messages[first].text)
                first += 1
    return [*messages[:pinned], *messages[first:]]

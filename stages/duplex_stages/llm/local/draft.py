"""A draft is the state of one reply that the `decoder` stage is writing."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from duplex.stage.contract import EndReason
from duplex.stage.payloads import Payload, Prompt, ToolCall, Usage
from duplex_stages.llm.chat.tool_calls import CallSplitter
from duplex_stages.llm.local.call_guide import CallGuide
from duplex_stages.llm.usage import USAGE_EVERY_TOKENS
from duplex_stages.nn.prefix_cache import KVRow
from duplex_stages.options import TokenSampling

_PROGRESS_TOKENS = 512  # a long prompt is reported as it is read, or its job would count as stalled
_LOOKUP_TOKENS = 3  # after a match this long, about two guesses in three are right


@dataclass(eq=False)
class Draft:
    """A `Draft` is a reply being written. Its row holds the KV of the first `len(row)` tokens."""

    session: int
    prompt: Prompt
    tokens: list[int]
    row: KVRow
    reply_start: int
    max_tokens: int
    sampling: TokenSampling
    generator: random.Random
    spell: Callable[[int], str]
    splitter: CallSplitter
    cached_tokens: int
    speech_end: int
    """The tokens from here on may be the opening of a call."""
    last_word: int | None
    """Where the caller's last word is, until what may follow it has been weighed."""
    guide: CallGuide | None = None
    outbox: list[Payload] = field(default_factory=list)
    reported: tuple[int, int] | None = None
    ended: EndReason | None = None
    error: str | None = None

    @property
    def room(self) -> int:
        """How many more tokens the reply may take."""
        return self.reply_start + self.max_tokens - len(self.tokens)

    def give(self, pieces: Sequence[str | ToolCall]) -> None:
        self.outbox += [self.prompt.answer(p) if isinstance(p, str) else p for p in pieces]

    @property
    def unread(self) -> int:
        return len(self.tokens) - len(self.row)

    @property
    def written(self) -> int:
        return len(self.tokens) - self.reply_start

    def guesses(self, most: int) -> list[int]:
        """Return the tokens that followed the last few where they last stood together.

        This is prompt lookup. It looks at this draft alone, so neighbours change no rounding.
        """
        tokens, tail = self.tokens, self.tokens[-_LOOKUP_TOKENS:]
        if self.written and not self.guide:
            for end in range(len(tokens) - 1, _LOOKUP_TOKENS - 1, -1):
                if tokens[end - 1] == tail[-1] and tokens[end - _LOOKUP_TOKENS : end] == tail:
                    return tokens[end : end + min(most, self.room - 1)]
        return []

    def is_bulk(self, max_turn_tokens: int) -> bool:
        """Nobody hears the rest of a written reply come slowly."""
        is_long = self.unread > max_turn_tokens
        return is_long or (self.prompt.voice is None and (self.written > 0 or self.prompt.aside))

    def take_outbox(self) -> list[Payload]:
        """What is new, with the usage as the prompt is read, as the reply grows, and at its end."""
        read = min(len(self.row), self.reply_start)
        progress = read // _PROGRESS_TOKENS, math.ceil(self.written / USAGE_EVERY_TOKENS)
        if not self.error and (progress != self.reported or self.ended):
            self.reported = progress
            self.outbox.append(Usage(self.reply_start, self.written, self.cached_tokens))
        outbox, self.outbox = self.outbox, []
        return outbox

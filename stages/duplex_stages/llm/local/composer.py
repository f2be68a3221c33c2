"""The composer turns logits into a reply's next token, which is speech or part of a tool call."""

from functools import cached_property

import numpy as np

from duplex.stage.contract import EndReason
from duplex_stages.llm.chat.template import Chat
from duplex_stages.llm.local.call_guide import CallGuide, CallGuides
from duplex_stages.llm.local.draft import Draft
from duplex_stages.llm.local.sampling import penalise_, sample
from duplex_stages.logits import Logits


class Composer:
    """A `Composer` extends one draft at a time, and knows nothing of batches or engines."""

    def __init__(self, chat: Chat, vocabulary_size: int, min_tokens: int) -> None:
        self._chat = chat
        self._vocabulary_size = vocabulary_size
        self._min_tokens = min_tokens

    @cached_property
    def _guides(self) -> CallGuides:
        """They index the whole vocabulary, which is slow, and a server may never see a tool."""
        return CallGuides(self._chat, self._vocabulary_size)

    def begin(self, draft: Draft) -> None:
        """Open the call that a prompt demands, if it does. Raises `StageError`."""
        if draft.prompt.tools:
            _ = self._guides  # at the start or while reading ahead, and not in mid-reply
            if draft.prompt.must_call and draft.max_tokens:
                self._open_call(draft)

    def add_token(self, draft: Draft, logits: Logits) -> None:
        """Add a token, and any that a tool's grammar forces after it. Raises `StageError`."""
        self._append(draft, self._choose(draft, logits))

    def _choose(self, draft: Draft, logits: Logits) -> int:
        if draft.guide:
            return draft.guide.choose(logits)
        sampling = draft.sampling
        penalise_(logits, draft.tokens[draft.reply_start :], sampling.repetition_penalty)
        if self._must_speak(draft):
            logits[self._guides.openers] = -np.inf
        if draft.written < self._min_tokens:
            logits[self._chat.stop_tokens] = -np.inf
        return sample(logits, draft.generator, sampling)

    def _must_speak(self, draft: Draft) -> bool:
        """A model not trained on tools answers a result with the same call again, without end."""
        return (
            not draft.written
            and not self._chat.knows_tools
            and any(message.role == "tool" for message in draft.prompt.messages[-1:])
        )

    def _append(self, draft: Draft, token: int) -> None:
        if draft.guide:
            self._extend_call(draft, draft.guide, [token])
        elif token in self._chat.stop_tokens:
            self._end_speech(draft, "complete")
        else:
            draft.tokens.append(token)
            text = draft.spell(token)
            draft.give(pieces := draft.splitter.feed(text))
            if pieces and "<" not in text:
                draft.speech_end = len(draft.tokens)
            if draft.splitter.open_call is not None:
                self._open_call(draft)
            elif not draft.room:
                self._end_speech(draft, "length")

    def _end_speech(self, draft: Draft, reason: EndReason) -> None:
        draft.give(draft.splitter.finish())
        draft.ended = reason

    def _open_call(self, draft: Draft) -> None:
        """However the model began a call, begin it again in the form that the grammar continues."""
        del draft.tokens[draft.speech_end :]
        draft.row.truncate(min(len(draft.row), len(draft.tokens)))
        draft.guide = self._guides.start(draft.prompt, draft.room)
        draft.tokens += self._guides.opening
        self._extend_call(draft, draft.guide, [])

    def _extend_call(self, draft: Draft, guide: CallGuide, chosen: list[int]) -> None:
        """Forced tokens are read together in the next step. A whole call ends the reply."""
        draft.tokens += guide.advance(chosen)
        if draft.room >= 0 and (call := guide.call):
            draft.give([call])
            draft.ended = "complete"
        elif draft.room <= 0:
            del draft.tokens[draft.reply_start + draft.max_tokens :]
            draft.ended = "length"

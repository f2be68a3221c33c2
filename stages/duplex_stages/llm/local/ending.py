"""The language model gives its own opinion on whether the caller's turn has ended."""

from duplex.stage.payloads import Completeness, Message, Prompt
from duplex_stages.llm.chat.template import Chat
from duplex_stages.logits import Logits, softmax
from duplex_stages.prefixes import common_length

_SENTENCE_ENDS = ".?!\n。\N{FULLWIDTH QUESTION MARK}\N{FULLWIDTH EXCLAMATION MARK}"
# A small model gives a whole answer such as "The airport" little more than this, and gives
# "I need" or "public" far less.
_THRESHOLD = 0.0007


class EndOfTurnScorer:
    """An `EndOfTurnScorer` gives the probability that the last word ends a sentence.

    The model reads that word in any case, so this costs one row of logits. The recogniser's own
    punctuation comes after the word, and has no say.
    """

    def __init__(self, chat: Chat) -> None:
        self._tokenizer = chat.tokenizer
        first, second = (chat.encode([Message("user", text)], answer=True) for text in "a1")
        self._tail = common_length(first[::-1], second[::-1])
        marks = map(chat.tokens, _SENTENCE_ENDS)
        self._ends = list({*(ids[0] for ids in marks if len(ids) == 1), *chat.stop_tokens})

    def last_word(self, prompt: Prompt, tokens: list[int]) -> int | None:
        """The place in `tokens` of the caller's last word, if the prompt asks for its answer."""
        last = prompt.messages[-1] if prompt.messages and prompt.max_tokens != 0 else None
        if not (last and last.role == "user" and any(map(str.isalnum, last.text[-8:]))):
            return None
        if last.content:  # it may end in a picture, whose tokens have no letters
            return None
        places = range(len(tokens) - self._tail - 1, 0, -1)
        return next((at for at in places if self._has_letters(tokens[at])), None)

    def completeness(self, logits: Logits) -> Completeness:
        return Completeness(float(softmax(logits)[self._ends].sum()), _THRESHOLD)

    def _has_letters(self, token: int) -> bool:
        """A part of a character is taken to be a part of a letter."""
        text = self._tokenizer.decode([token])
        return "\N{REPLACEMENT CHARACTER}" in text or any(map(str.isalnum, text))

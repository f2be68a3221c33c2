"""Of all the tokens that the Thinker writes, the Talker is given only those that are speech."""

from collections import deque
from collections.abc import Callable

from duplex_stages.qwen_omni.thinker.chat import OmniChat


class SpokenTokens:
    """`SpokenTokens` matches the text that a draft says with the tokens that spelled it.

    The draft leaves out thoughts and calls. Where it has cut into the tokens, or gone past some,
    its text is tokenised afresh.
    """

    def __init__(self, chat: OmniChat, spell: Callable[[int], str]) -> None:
        self._chat, self._spell = chat, spell
        self._written: deque[tuple[str, list[int]]] = deque()
        self._unfinished: list[int] = []  # the tokens of a character that is not whole yet
        self._said = ""

    def spell(self, token: int) -> str:
        """Stand in for the draft's own `spell`, and note what it gives."""
        text = self._spell(token)
        if text or self._chat.tokenizer.decode([token]):
            self._unfinished.append(token)
        if text:
            self._written.append((text, self._unfinished))
            self._unfinished = []
        return text

    def take(self, said: str, *, is_last: bool) -> tuple[str, list[int]]:
        """Return the text that can be passed on now that `said` is added, and its tokens."""
        rest = whole = self._said + said
        tokens = []
        while self._written and rest.startswith(self._written[0][0]):
            text, own = self._written.popleft()
            rest = rest.removeprefix(text)
            tokens += own
        is_partial = self._written and self._written[0][0].startswith(rest)
        if rest and (is_last or not is_partial):
            tokens += self._chat.plain_tokens(rest)
            self._written.clear()
            rest = ""
        self._said = rest
        return whole[: len(whole) - len(rest)], tokens

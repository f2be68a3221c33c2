"""Cutting a stream of text into clauses that are fit to speak."""

import re
import unicodedata
from collections import deque
from collections.abc import AsyncIterator

from duplex.pipeline.payloads import Say, Voice
from stages.cascade.spoken import Pronouncer, SpokenWord

_LONGEST_CHARS = 160
_GROWTH = 2  # each clause may grow by this much of the last, while that one is being played

# A word is whole once a space follows it. Scripts without spaces are cut at their punctuation.
_WORD = re.compile(r"(\s*)(\S{0,59}?[。！？，；：]|\S{1,59}(?=\s)|\S{60})")
_ENDS_CLAUSE = re.compile(r"[.!?…,;:—。！？，；：][\"'”’)\]]*$")
_ABBREVIATION = re.compile(r"\W*(Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|vs|[A-HJ-Z]|(\w\.)+[A-Za-z])\.")
_LINE_MARKER = re.compile(r"#+|>+|[-+*•]|[-=_*]{3,}|```.*|~~~.*")
_LIST_NUMBER = re.compile(r"\d+[.)]")
_MARKUP = re.compile(
    r"\]\([^)]*\)?|!(?=\[)|</?(br|b|i|u|p|em|strong|li|ul|ol|code)/?>|[`|]|~~|\b_+|_+\b"
    r"|(?<![\d*])\*++(?!$)|(?<=.)(?<![\d*])\*++|(?<=\d)\*++(?!\d)|^\*{2,}$|^:?-{3,}:?$"
)
_BRACKET = re.compile(r"(?<=\w)\[(?=\w)|([\[\]])")
_THOUGHT = re.compile(r"<think>.*?</think>", re.DOTALL)
_SPOKEN_SYMBOLS = "&+=%@/<>*×÷°℃℉"
_EMOJI_OF_OTHER_CATEGORIES = "\ufe0e\ufe0f\u20e3↔↕⤴⤵ℹ"


def _is_emoji(char: str) -> bool:
    """Pictographs, and the marks that colour them, frame them or pick their style."""
    pictograph = unicodedata.category(char) in ("So", "Cs", "Co", "Cc") or char >= "\U0001f000"
    spoken = char in _SPOKEN_SYMBOLS or char.isalpha()
    return (pictograph and not spoken) or char in _EMOJI_OF_OTHER_CATEGORIES


class Clauses:
    """Gives the same clauses however the text is cut up. A clause is a list of words.

    Each word keeps the space before it, so that joined they are the transcript. The first clause
    is cut short, at a space, because the listener is waiting for it.
    """

    def __init__(self, first_chars: int) -> None:
        self.ready: deque[list[str]] = deque()
        self._limit = first_chars
        self._text = ""
        self._words: list[str] = []
        self._space = ""
        self._started = False
        self._line_start = True

    def push(self, text: str) -> None:
        # What a reasoning model thinks is not for the listener.
        text, opener, thought = _THOUGHT.sub(" ", self._text + text).partition("<think>")
        at = 0
        while found := _WORD.match(text, at):
            self._add(*found.groups())
            at = found.end()
        self._text = text[at:] + opener + thought[-len("</think>") :]
        if "\n" in text[at:]:
            self._cut()

    def flush(self) -> None:
        self.push("\n")

    def _add(self, space: str, word: str) -> None:
        if "\n" in space:
            self._cut()
            self._line_start = True
        if space and self._started:
            self._space = " "
        if self._line_start and _LINE_MARKER.fullmatch(word):
            return
        numbers_a_list = self._line_start and _LIST_NUMBER.fullmatch(word)
        self._line_start = False
        word = _BRACKET.sub(lambda found: "" if found[1] else " ", _MARKUP.sub("", word))
        word = word.replace("‼", "!").replace("⁉", "?")
        word = "".join(c for c in word if not _is_emoji(c)).strip("\u200d")
        if any(char.isalnum() or char in _SPOKEN_SYMBOLS for char in word):
            self._words.append(self._space + word)
            self._space, self._started = "", True
        elif self._words and word:
            self._words[-1] += word if _ENDS_CLAUSE.search(word) else self._space + word
        punctuated = _ENDS_CLAUSE.search(word) and not _ABBREVIATION.fullmatch(word)
        if (punctuated and not numbers_a_list) or sum(map(len, self._words)) >= self._limit:
            self._cut()

    def _cut(self) -> None:
        if self._words:
            self.ready.append(self._words)
            self._limit = min(self._limit + _GROWTH * sum(map(len, self._words)), _LONGEST_CHARS)
            self._words = []


async def stream_clauses(
    inputs: AsyncIterator[Say], first_chars: int, pronouncer: Pronouncer
) -> AsyncIterator[tuple[list[SpokenWord], Voice]]:
    """Yield each clause of a job's text as soon as it is whole, with the voice to say it in."""
    clauses, voice = Clauses(first_chars), Voice()
    async for say in inputs:
        voice = say.voice
        clauses.push(say.text)
        while clauses.ready:
            yield [SpokenWord(word, word) for word in clauses.ready.popleft()], voice
    clauses.flush()
    for words in clauses.ready:
        yield [SpokenWord(word, word) for word in words], voice

"""A reply's text is read word by word into passages. Each is one sequence of the Talker."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from duplex_stages.tts.spoken.pronouncer import Expression, Pronouncer, SpokenWord, WordReader
from duplex_stages.tts.spoken.written import WordSplitter, is_speakable
from duplex_stages.word_times import letters

_READ_CHARS = 256  # what one call of `read` takes in, however much text is waiting
_MIN_PASSAGE_LETTERS = 30  # the model may babble on a very short text
_MAX_UNSPEAKABLE_WORDS = 16
_TAIL_CHARS = 16
_ENDS_SENTENCE = re.compile(r"[.!?…。！？][\"'”’)\]]*$")  # noqa: RUF001
_JOINING_MARKS = "。！？，；："  # noqa: RUF001  # these may form one token with the next word


@dataclass
class Passage:
    """A `Passage` holds the words and tokens that the Talker has yet to take."""

    words: list[SpokenWord] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    size: int = 0  # all the tokens that it has had
    is_whole: bool = False


class Script:
    """A `Script` gives the same passages for a text, in whatever pieces the text arrives.

    A word is held back until it is whole, as its tokens may still change. A passage ends with the
    first sentence that takes it to `usual_tokens`, or with any word that takes it to `max_tokens`.
    """

    def __init__(
        self,
        pronouncer: Pronouncer,
        encode: Callable[[str], list[int]],
        usual_tokens: int,
        max_tokens: int,
    ) -> None:
        self.passages: deque[Passage] = deque()
        self._encode, self._usual_tokens, self._max_tokens = encode, usual_tokens, max_tokens
        self._splitter, self._reader = WordSplitter(), WordReader(pronouncer)
        self._unread: deque[str] = deque()
        self._waiting: list[SpokenWord] = []  # until it is clear which passage they belong to
        self._marks = self._last_char = self._tail = ""
        self._is_ended = self._is_paused = self._may_cut = self._line_ran_on = False

    @property
    def can_read(self) -> bool:
        """It reads no further than the start of the passage after the first."""
        return bool(self._unread) and len(self.passages) < 2

    @property
    def is_spoken(self) -> bool:
        return self._is_ended and not (self._unread or self.passages)

    @property
    def can_pause(self) -> bool:
        """Whether the text so far ends a sentence, and more may come. "3." may go on as "3.5"."""
        tail = self._tail.rstrip()
        is_number = self._tail[-2:-1].isdigit() and self._tail.endswith(".")
        return bool(_ENDS_SENTENCE.search(tail)) and not (is_number or self._is_paused)

    def pause(self) -> None:
        """End the passage with the text so far. Any more text begins another."""
        self._unread.append("" if self._tail[-1] in _JOINING_MARKS else "\n")
        self._is_paused = True

    def push(self, text: str) -> None:
        self._tail, self._is_paused = (self._tail + text)[-_TAIL_CHARS:], False
        self._unread.extend(text[at : at + _READ_CHARS] for at in range(0, len(text), _READ_CHARS))

    def end(self) -> None:
        """Note that no more text will come. It is harmless to do so again."""
        if not self._is_ended:
            self.push("\n")
            self._is_ended = self._is_paused = True

    def read(self) -> None:
        taken = 0
        while self.can_read and taken < _READ_CHARS:
            taken += len(text := self._unread.popleft())
            for word in self._splitter.split(text):
                for expression in self._reader.add(word) if word else self._reader.end_line():
                    self._add(expression)
                self._line_ran_on |= not word and self._last_char.isalnum()
            if self._is_paused and not self._unread and self._is_open:
                self._release()
                self._close()

    @property
    def _is_open(self) -> bool:
        return bool(self.passages) and not self.passages[-1].is_whole

    def _add(self, expression: Expression) -> None:
        first, *rest = expression.words
        if self._line_ran_on:  # such as an item of a list, which needs a pause after it
            first, self._line_ran_on = first._replace(spoken=f"\n{first.spoken.lstrip()}"), False
        self._waiting += first, *rest
        text = "".join(word.spoken for word in self._waiting)
        self._last_char = text[-1:]
        if self._may_cut or not self._is_open:
            if not is_speakable(text):
                del self._waiting[:-_MAX_UNSPEAKABLE_WORDS]
                return
            if self._is_open:
                if sum(map(letters, self._waiting)) < _MIN_PASSAGE_LETTERS:
                    return
                self._close()
            self.passages.append(Passage())
        self._release()
        ends_sentence = expression.ends_clause and _ENDS_SENTENCE.search(text)
        limit = self._usual_tokens if ends_sentence else self._max_tokens
        self._may_cut = self.passages[-1].size >= limit

    def _release(self) -> None:
        passage, text = self.passages[-1], "".join(word.spoken for word in self._waiting)
        text = self._marks + (text if passage.size else text.lstrip())
        settled = text.rstrip(_JOINING_MARKS)
        self._marks = text[len(settled) :]
        self._append(passage, settled)
        passage.words += self._waiting
        self._waiting = []

    def _close(self) -> None:
        self._append(self.passages[-1], self._marks)
        self.passages[-1].is_whole, self._marks = True, ""

    def _append(self, passage: Passage, text: str) -> None:
        passage.tokens += (tokens := self._encode(text))
        passage.size += len(tokens)

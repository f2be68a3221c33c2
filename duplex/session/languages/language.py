"""A language gives a session its word lists. Texts of any script are split into words here."""

import re
import unicodedata
from functools import lru_cache

import msgspec

QUESTION_MARKS = ("?", "？", "؟")

_MAX_HINT_WORDS = 12
# Vowel signs and accents, which `\w` leaves out, and the joiners that some scripts put in a word.
_MARKS = "\u200c\u200d" + "".join(
    char for char in map(chr, range(0x300, 0xAC00)) if unicodedata.category(char) in ("Mn", "Mc")
)
# Scripts with no spaces between words: Thai, Lao, Burmese, Khmer, kana and Chinese characters.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff"
    "\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
)
_CHARACTER = rf"(?=\w)[{_UNSPACED}][{_MARKS}]*"
_LETTERS = rf"(?:[^\W_{_UNSPACED}][{_MARKS}]*)+"
_WORD = re.compile(rf"{_CHARACTER}|{_LETTERS}(?:'{_LETTERS})*")
_WRITTEN_WORD = re.compile(rf" ?(?:[{_UNSPACED}][^\w ]*|[^ {_UNSPACED}]+)")
_IS_CHARACTER = re.compile(_CHARACTER)
# German closes a quotation with the marks that open one in English and French.
_CLOSERS = "\"')]*“”‘’«»‹›）」』》 \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\n"


class Language(msgspec.Struct, frozen=True, kw_only=True):
    """A language has words by which turns are taken, and stock phrases. Lists are in lower case.

    An entry may be several words to `words_of`, as most are in Chinese.
    """

    interruption_hint: str
    """Told what to expect, the recogniser gets a single clipped word right far more often."""
    spelling_hint: str = ""
    """If set, it replaces `interruption_hint` just after a turn, when a spelling may begin."""
    stop_words: tuple[str, ...]
    """One of these at the start of speech ends a reply."""
    backchannels: tuple[str, ...]
    """What a listener says to mean "go on", and what recognisers write down for a noise."""
    answers: tuple[str, ...]
    """Short answers to a question, such as "yes" and "thanks", and requests to repeat it."""
    requests: tuple[str, ...]
    """A sentence with one of these asks for an answer, though it has no question mark."""
    or_words: tuple[str, ...] = ()
    """After a pause in a question, one of these begins a second question."""
    greetings: tuple[str, ...]
    """A caller who has been greeted says one of these, and then why they are calling."""
    dangling_words: tuple[str, ...]
    """A sentence that stops at one of these has more to come."""
    digit_words: tuple[str, ...]
    number_words: tuple[str, ...] = ()
    """The names of larger numbers, in which digits are also dictated, as in "twelve twenty"."""
    question_marks: tuple[str, ...] = QUESTION_MARKS
    full_stops: tuple[str, ...] = (".", "!", "。", "！", "।", "۔")
    """The other marks that close a sentence."""
    pause_marks: tuple[str, ...] = (",", "..", "…", "-", "，", "、", "،")
    """The marks that leave a sentence open."""
    apology: str
    holding_phrase: str
    silence_note: str
    """What the language model is told when the caller has been idle."""

    def begins_with_stop_word(self, text: str) -> bool:
        """One other word may come before it, as in "oh, wait"."""
        words = tuple(words_of(text))
        return any(_has_phrase_at(words, at, self.stop_words) for at in (0, 1))

    def hint_after(self, said: str) -> str:
        """Return the hint for a word that goes on from `said`. Alone, "five" is heard as "bye"."""
        digits, last = [f"{word.capitalize()}." for word in self.digit_words], words_of(said)[-1:]
        if digits and any(map(self.is_number, last)):
            return " ".join(digits)
        if any(map(is_letter, last)):
            return last_written_words(said)
        return " ".join([*digits, last_written_words(said)])

    def is_question(self, text: str) -> bool:
        return without_closers(text).endswith(self.question_marks)

    def is_sentence(self, text: str) -> bool:
        return without_closers(text).endswith(self.full_stops + self.question_marks)

    def is_before_alternative(self, text: str, rest: str) -> bool:
        """Whether `text` is a clause, and `rest` goes on as in "or would you rather"."""
        is_clause = without_closers(text).endswith(self.pause_marks)
        return is_clause and _has_phrase_at(tuple(words_of(rest)), 0, self.or_words)

    def has_request(self, text: str) -> bool:
        words = tuple(words_of(text))
        return any(_has_phrase_at(words, at, self.requests) for at in range(len(words)))

    def is_number(self, word: str) -> bool:
        """Whether a word is figures or the name of a number."""
        return word.isdigit() or word in self.digit_words or word in self.number_words

    def is_symbol(self, word: str) -> bool:
        """Whether a word may be part of a number or of a spelling."""
        return is_letter(word) or self.is_number(word)

    def is_answer(self, text: str) -> bool:
        """Whether a text is one of the answers, or two together, such as "no thanks"."""
        words, phrases = tuple(words_of(text)), _phrases(self.answers)
        rests = (words[len(each) :] for each in phrases if words[: len(each)] == each)
        return any(not rest or rest in phrases for rest in rests)

    def is_greeting(self, text: str) -> bool:
        return tuple(words_of(text)) in _phrases(self.greetings)

    def ends_with_dangling_word(self, text: str) -> bool:
        words = tuple(words_of(text))
        return any(words[-len(each) :] == each for each in _phrases(self.dangling_words))


def words_of(text: str) -> list[str]:
    """Return the words in lower case. In a script with no spaces, each character is one."""
    return _WORD.findall(unicodedata.normalize("NFC", text).lower().replace("’", "'"))


def is_letter(word: str) -> bool:
    """Whether a word from `words_of` may be one letter of a spelling."""
    return len(word) == 1 and "a" <= word <= "z"


def is_spelled(text: str) -> bool:
    """Whether a text is only single letters."""
    words = words_of(text)
    return bool(words) and all(map(is_letter, words))


def without_closers(text: str) -> str:
    """Return a text without the quotes and brackets that follow its last mark."""
    return text.rstrip(_CLOSERS)


def written_words(text: str) -> list[str]:
    """Split a text into pieces that keep their case, their marks and the space before them."""
    return _WRITTEN_WORD.findall("".join(f" {each}" for each in text.split()))


def last_written_words(text: str) -> str:
    """Return as much of a text's end as a recogniser is told of."""
    return "".join(written_words(text)[-_MAX_HINT_WORDS:]).strip()


def length_in_words(text: str) -> float:
    """Figures do not count, and two characters of a script with no spaces count as one word."""
    words = (word for word in words_of(text) if not word.isdigit())
    return sum(0.5 if _IS_CHARACTER.match(word) else 1 for word in words)


def _has_phrase_at(words: tuple[str, ...], at: int, entries: tuple[str, ...]) -> bool:
    return any(words[at : at + len(each)] == each for each in _phrases(entries))


@lru_cache(maxsize=64)
def _phrases(entries: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(words) for entry in entries if (words := words_of(entry)))

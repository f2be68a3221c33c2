"""A sound that does not stop a reply is kept, as it may prove to be an answer or a letter."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from duplex.session.context import Context
from duplex.session.history.conversation import TimedWord
from duplex.session.languages.language import Language
from duplex.session.listening.transcription import Transcription
from duplex.session.speaking.response import Response
from duplex.session.turns.barge_in import is_clear, is_symbols, meant_words

MAX_INNER_PAUSE_MS = 3000
"""Speech that comes later than this is not more of what came before."""

# People answer a question from this long before its end until this long after it.
_MAX_EARLY_MS, _MAX_LATE_MS = 2000, 3000
# What is said this close to a reply's end is an answer to it, question or not.
_LAST_WORDS_MS = 1200
_MAX_KEPT = 16
# A run is the sounds in a row that did not stop a reply, but may have been letters or digits.
_MAX_RUN = 6
_MAX_SYMBOL_MS = 1000
# A sentence may go on after a title, an initial or "a.m.".
_ABBREVIATION = re.compile(r"(?:Dra?|Mr?s?|Prof|St|Sra?|Srta|Hr|Fr|Nr|[A-Z])\.|(?:\w\.){2,}")


class OverheardSound(NamedTuple):
    """An `OverheardSound` has its words, its place in the input and its place in the reply."""

    heard: Transcription
    span_ms: tuple[int, int]
    reply: Response
    at_ms: float
    pcm: bytes
    follows_turn: bool
    """It came so soon after the turn that the reply answers that it may have been more of it."""

    def may_be_symbol(self, language: Language) -> bool:
        """Whether it may be a letter or a digit, which a confident "okay" is not."""
        heard = self.heard
        is_doubtful = heard.confidence < heard.thresholds.unhinted_word or not heard.text
        return heard.voiced_ms < _MAX_SYMBOL_MS and (
            is_doubtful or is_symbols(heard.text, language)
        )


class Overheard:
    """`Overheard` keeps a "yes" until the reply's later words show if it was an answer."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.sounds: list[OverheardSound] = []
        self._run: deque[OverheardSound] = deque(maxlen=_MAX_RUN)

    def keep(self, sound: OverheardSound) -> None:
        heard, language = sound.heard, self._context.language
        if not self._is_in_run(sound.span_ms[0], sound.reply):
            self._run.clear()
        if sound.may_be_symbol(language):
            self._run.append(sound)
        is_likely = heard.confidence >= heard.thresholds.phrase and language.is_answer(heard.text)
        if is_likely or is_clear(heard) or meant_words(heard.text, language):
            self.sounds.append(sound)
            if len(self.sounds) > _MAX_KEPT:
                oldest = self.sounds.pop(0)
                self.set_aside(oldest.heard, oldest.span_ms, "it did not answer the reply")
        else:
            self.set_aside(heard, sound.span_ms, "it had no clear words")

    def take_run(self, start_ms: int, reply: Response) -> list[OverheardSound]:
        """Return the short sounds over `reply` that led up to `start_ms` with no long pause."""
        run = [*self._run] if self._is_in_run(start_ms, reply) else []
        self.sounds = [sound for sound in self.sounds if sound not in run]
        return run

    def take_answers(self) -> list[OverheardSound]:
        """Return the sounds that were answers, and set the others aside."""
        sounds, self.sounds, answers = self.sounds, [], []
        self._run.clear()
        for sound in sounds:
            reply, language = sound.reply, self._context.language
            if _is_answer(sound.at_ms, reply.item.words, language, is_whole=reply.is_played):
                answers.append(sound)
            else:
                reason = "it neither stopped the reply nor answered it"
                self.set_aside(sound.heard, sound.span_ms, reason)
        return answers

    def abandon(self, reason: str) -> None:
        """Set aside every sound that is kept."""
        sounds, self.sounds = self.sounds, []
        for sound in sounds:
            self.set_aside(sound.heard, sound.span_ms, reason)

    def set_aside(self, heard: Transcription | None, span_ms: tuple[int, int], reason: str) -> None:
        what, text = "a sound made no turn", (heard.text or heard.discarded) if heard else ""
        self._context.set_aside(what, reason, text=text, span_ms=span_ms)

    def _is_in_run(self, start_ms: int, reply: Response) -> bool:
        last = self._run[-1] if self._run else None
        return bool(
            last and last.reply is reply and start_ms - last.span_ms[1] <= MAX_INNER_PAUSE_MS
        )


def _is_answer(
    at_ms: float, said: Sequence[TimedWord], language: Language, *, is_whole: bool
) -> bool:
    """Whether something that was said `at_ms` into a reply with these words answered it.

    Unless `is_whole`, the reply was cut off, and its last word is not its end.
    """
    if is_whole and said and said[-1].end_ms - at_ms <= _LAST_WORDS_MS:
        return True
    ends_ms = _question_ends_ms(said, language)
    return any(-_MAX_EARLY_MS <= at_ms - end_ms <= _MAX_LATE_MS for end_ms in ends_ms)


def _question_ends_ms(said: Sequence[TimedWord], language: Language) -> Iterator[float]:
    """Yield the end of each sentence that asks for an answer, and of each part before an "or"."""
    sentence, ends_ms = "", list[float]()
    for index, word in enumerate(said):
        sentence += f" {word.text}"
        if language.is_sentence(sentence):
            if language.is_question(sentence) or language.has_request(sentence):
                yield from (*ends_ms, word.end_ms)
            if not _ABBREVIATION.fullmatch(word.text.strip()):
                sentence, ends_ms = "", []
        elif language.is_before_alternative(
            word.text, " ".join(each.text for each in said[index + 1 : index + 3])
        ):
            ends_ms.append(word.end_ms)

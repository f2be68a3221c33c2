"""A sound that comes soon after a turn may be more of it, as each letter of a slow spelling is."""

import math
from enum import Enum, auto

from duplex.session.context import Context
from duplex.session.languages.language import is_spelled, last_written_words, words_of
from duplex.session.listening.input_buffer import SAMPLES_PER_MS
from duplex.session.listening.transcription import Expectation
from duplex.session.speaking.response import Response
from duplex.session.turns import end_of_turn
from duplex.session.turns.dialogue import Dialogue
from duplex.session.turns.overheard import MAX_INNER_PAUSE_MS, OverheardSound

# Nobody reacts to a reply sooner than this, so a sound that comes before is about something else.
_REACTION_MS = 400
_MAX_PAUSE = MAX_INNER_PAUSE_MS * SAMPLES_PER_MS
_MAX_HINTED_TURNS = 4  # a slow spelling makes a turn of each letter
_MAX_KEPT_BYTES = 2 * 3000 * SAMPLES_PER_MS  # 3 s hold a few letters, with their pre-roll


class Continuation(Enum):
    """A `Continuation` says why a sound over a reply may be the rest of the previous turn."""

    JUST_BEGUN = auto()
    """The reply began too lately for the sound to be a reaction to it."""
    BROKEN_OFF = auto()
    """That turn stopped in a number, a spelling or the middle of a sentence."""
    RECENT = auto()
    """That turn seemed whole, but the caller may go on to spell a word of it."""


class LastTurn:
    """`LastTurn` keeps the end of the caller's speech, to judge the next sound by."""

    def __init__(self, context: Context, dialogue: Dialogue) -> None:
        self._context = context
        self._dialogue = dialogue
        self._pcm = b""
        self._letters = ""  # those that came after the turn, and did not stop the reply
        self._spoken_until = -math.inf  # the end of the turn, or of the last of those letters
        self._sounded_until = -math.inf  # or of a later sound that may have been a letter

    def note_turn(self, pcm: bytes, until: int) -> None:
        """A turn with this audio has ended, and its speech stopped at `until`."""
        if until - len(pcm) // 2 - self._sounded_until > _MAX_PAUSE:
            self._pcm = b""
        self._keep(pcm, until)
        self._letters = ""

    def note_sound(self, sound: OverheardSound, until: int) -> None:
        """Note a sound that did not stop the reply. It may be a letter, as "M" is like a hum."""
        heard = sound.heard
        if sound.follows_turn and sound.may_be_symbol(self._context.language):
            self._sounded_until = until
            if is_spelled(heard.text) and heard.confidence >= heard.thresholds.phrase:
                self._keep(sound.pcm, until)
                self._letters = last_written_words(f"{self._letters} {heard.text}")

    def continuation(self, position: int, reply: Response | None) -> Continuation | None:
        """Return why a sound that begins now, over `reply`, may be more of the turn, if it may."""
        if not (reply and reply.is_answer) or position - self._sounded_until > _MAX_PAUSE:
            return None
        if position - self._spoken_until > _MAX_PAUSE:
            return Continuation.RECENT
        if end_of_turn.is_broken_off(self._said(), self._context.language):
            return Continuation.BROKEN_OFF
        return Continuation.JUST_BEGUN if reply.played_ms < _REACTION_MS else Continuation.RECENT

    def expectation(
        self, position: int, reply: Response | None, continuation: Continuation | None
    ) -> Expectation:
        """Return what the recogniser is told of a short sound that begins now."""
        language = self._context.language
        said = self._said() if position - self._spoken_until <= _MAX_PAUSE else ""
        hint = language.hint_after(said)
        if end_of_turn.is_broken_off(said, language) and language.is_symbol(words_of(said)[-1]):
            return Expectation(hint, hint, self._pcm, last_written_words(said))
        if continuation is Continuation.BROKEN_OFF:
            return Expectation(hint, hint)
        usual = language.interruption_hint if reply else ""
        return Expectation((continuation and language.spelling_hint) or usual, usual)

    def _keep(self, pcm: bytes, until: int) -> None:
        self._pcm = (self._pcm + pcm)[-_MAX_KEPT_BYTES:]
        self._spoken_until = self._sounded_until = until

    def _said(self) -> str:
        return f"{self._dialogue.last_words('user', _MAX_HINTED_TURNS)} {self._letters}".strip()

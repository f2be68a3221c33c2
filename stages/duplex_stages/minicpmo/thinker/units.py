"""A duplex call is a loop of one-second units, in each of which the model listens or speaks.

    listening     <unit> audio listen </unit>
    speaking      <unit> audio speak text... chunk_eos </unit>
    interrupted   <unit> audio turn_eos listen </unit>

A camera's frame stands before the audio. A unit's last two tokens are read with the next unit's
audio, which saves a pass.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from duplex_stages.minicpmo.payloads import Place
from duplex_stages.minicpmo.thinker.config import ThinkerConfig
from duplex_stages.minicpmo.thinker.entries import Entry
from duplex_stages.minicpmo.vocabulary import MiniCPMVocabulary

_MAX_DRAWN = 20  # the unit's ending included


class UnitOutput(NamedTuple):
    """A `UnitOutput` holds what the model said in a unit that has ended."""

    place: Place
    said: list[int]
    """The last tokens that were read. They go to the Talker."""


class Units:
    """`Units` runs the loop of one call on tokens alone, with no tensors."""

    def __init__(
        self, vocabulary: MiniCPMVocabulary, config: ThinkerConfig, preamble_length: int
    ) -> None:
        self._marks, self._decode = vocabulary.marks, vocabulary.tokenizer.decode
        self._config = config
        self._preamble_length = self._length = preamble_length
        self._lengths: deque[int] = deque()  # of the units in the window
        self._owed: list[int] = []
        self._fed: list[int] = []
        self._ending: int | None = None  # of this unit, if the model has no say in it
        self._units_to_listen = config.opening_units
        self._is_speaking = self._owes_turn_end = False
        self._epoch = self._turn = 0
        self.is_open = False

    @property
    def wants_draw(self) -> bool:
        """Whether the model chooses what comes next in the open unit."""
        return self._ending is None and len(self._fed) < _MAX_DRAWN - 1

    def begin(self, perceived: Sequence[Entry]) -> tuple[range, list[Entry]]:
        """Open a unit on a second's input. Return the old positions to drop, and what to read."""
        entries = [self._marks.unit, *perceived]
        if self._owes_turn_end:
            entries.append(self._marks.turn_eos)
        dropped = self._make_room(len(entries) + _MAX_DRAWN + 1)
        self._lengths.append(0)
        self._count(len(entries))
        self._ending = self._marks.listen if self._units_to_listen else None
        self._units_to_listen = max(0, self._units_to_listen - 1)
        self.is_open, self._owes_turn_end = True, False
        return dropped, [*self._owed, *entries]

    def advance(self, drawn: int | None) -> int | UnitOutput:
        """Take what was drawn, if anything was wanted. Return the token to read next, or end."""
        marks = self._marks
        if drawn is None:
            return self._end(marks.chunk_eos if self._ending is None else self._ending)
        token = marks.tts_bos if drawn == marks.listen and self._is_speaking else drawn
        if token in (marks.listen, marks.chunk_eos, marks.chunk_tts_eos):
            return self._end(token)
        if self._fed and len(self._decode([*self._fed[1:], token])) >= self._config.unit_chars:
            return self._end(marks.chunk_eos)
        self._is_speaking = token != marks.turn_eos
        self._fed.append(token)
        self._count(1)
        return token

    def hush(self, sounds_before: int) -> None:
        """Cut the open unit short, and only listen to the sounds that came before, and the next."""
        self._epoch += 1
        self._turn += self._is_speaking or bool(self._fed)
        self._owes_turn_end |= self._is_speaking
        if self._ending is None:
            self._ending = self._marks.chunk_eos
        self._is_speaking, self._fed = False, []
        self._units_to_listen = max(self._units_to_listen, sounds_before + self._config.hush_units)

    def _end(self, ending: int) -> UnitOutput:
        ends_turn = self._fed[-1:] == [self._marks.turn_eos]
        outcome = UnitOutput(Place(self._epoch, self._turn, True, ends_turn), self._fed[1:])
        self._turn += ends_turn
        self._owed, self._fed, self.is_open = [ending, self._marks.unit_end], [], False
        self._count(len(self._owed))
        return outcome

    def _count(self, positions: int) -> None:
        self._lengths[-1] += positions
        self._length += positions

    def _make_room(self, positions: int) -> range:
        """A slide turns every key in the window, so an eighth of the context goes at once."""
        context, before = self._config.context_tokens, self._length
        if self._length + positions > context:
            while self._length + positions > context * 7 // 8 and len(self._lengths) > 1:
                self._length -= self._lengths.popleft()
        return range(self._preamble_length, self._preamble_length + before - self._length)

"""The prefix cache keeps the KV of each session's last reply, and of the instructions in use."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

from duplex_stages.prefixes import common_length
from duplex_stages.sleep.parts import Sleeper

Tokens = Sequence[Hashable]  # a position may also hold audio
_MAX_PREAMBLES = 16


class KVRow(Protocol):
    """A `KVRow` holds the KV of one sequence. Truncating it to nothing frees it."""

    def __len__(self) -> int: ...

    def truncate(self, length: int) -> None: ...

    def fork(self, length: int) -> Self:
        """A new row that shares this one's first `length` positions."""


Row = TypeVar("Row", bound=KVRow)
Row_co = TypeVar("Row_co", bound=KVRow, covariant=True)


class KVPool(Protocol[Row_co]):
    """A `KVPool` is where an engine's rows get their room."""

    @property
    def free(self) -> int:
        """How many more positions it can hold."""

    def new_row(self) -> Row_co: ...


@dataclass
class _Kept(Generic[Row]):
    """A `_Kept` prefix is its tokens, and the row that holds their KV."""

    tokens: Tokens
    row: Row


class PrefixCache(Sleeper, Generic[Row]):
    """A `PrefixCache` shares only whole preambles, so no session can learn another's turns."""

    sleep_order = -1  # before its pool, which keeps the KV that is still held

    def __init__(self, pool: KVPool[Row]) -> None:
        self._pool = pool
        # In both, the one that has been unused longest comes first.
        self._sessions: dict[tuple[int, bool], _Kept[Row]] = {}  # by session and `aside`
        self._preambles: dict[tuple[Hashable, ...], Row] = {}
        self._pinned: tuple[Hashable, ...] = ()

    def fork(self, session: int, tokens: Tokens) -> Row:
        """A row with the KV of as long a start of `tokens` as is at hand."""
        length, row = 0, self._pool.new_row()
        for aside in (False, True):
            last = self._sessions.get((session, aside))
            if last and (common := common_length(last.tokens, tokens)) > length:
                length, row = common, last.row
        for preamble in list(self._preambles):
            if tuple(tokens[: len(preamble)]) == preamble:
                self._preambles[preamble] = shared = self._preambles.pop(preamble)
                if len(preamble) > length:
                    length, row = len(preamble), shared
        return row.fork(length)

    def rewind(self, session: int, tokens: Tokens) -> None:
        """The conversation goes on from `tokens`, so drop whatever else it had.

        An engine may have to copy a row that is forked from the middle of another.
        """
        if last := self._sessions.get((session, False)):
            last.tokens = last.tokens[: common_length(last.tokens, tokens)]
            last.row.truncate(len(last.tokens))

    def keep(
        self, session: int, tokens: Tokens, row: Row, preamble_length: int, *, aside: bool = False
    ) -> None:
        """Take over `row`, which holds the KV of a start of `tokens`.

        That of an `aside` is kept beside the conversation's own.
        """
        self.share(tuple(tokens[:preamble_length]), row)
        kept = _Kept(tokens[: len(row)], row)
        if other := self._sessions.pop((session, aside), None):
            if len(other.row) > common_length(other.tokens, kept.tokens) == len(row):
                kept, other = other, kept  # the old one holds all of the new, and more
            other.row.truncate(0)
        self._sessions[session, aside] = kept

    def pin(self, preamble: tuple[Hashable, ...], row: Row) -> None:
        """Share a preamble that is dropped last of all."""
        self._pinned = preamble
        self.share(preamble, row)

    def share(self, preamble: tuple[Hashable, ...], row: Row) -> None:
        """Offer all sessions the start of `row`, if it holds the whole of `preamble`."""
        if 0 < len(preamble) <= len(row) and preamble not in self._preambles:
            self._preambles[preamble] = row.fork(len(preamble))
            if len(self._preambles) > _MAX_PREAMBLES:
                self._drop_preamble()

    def forget(self, session: int) -> None:
        for aside in (False, True):
            if last := self._sessions.pop((session, aside), None):
                last.row.truncate(0)

    def make_room(self, slots: int) -> bool:
        """Let go of KV until this many slots are free. Return whether they are."""
        while self._pool.free < slots and (self._sessions or self._preambles):
            if self._sessions:
                self._sessions.pop(next(iter(self._sessions))).row.truncate(0)
            else:
                self._drop_preamble()
        return self._pool.free >= slots

    def sleep(self) -> None:
        """Keep only the pinned preamble, which is small, and which the next caller will need."""
        while self._sessions:
            self._sessions.popitem()[1].row.truncate(0)
        while self._preambles.keys() - {self._pinned}:
            self._drop_preamble()

    def _drop_preamble(self) -> None:
        oldest = next((each for each in self._preambles if each != self._pinned), self._pinned)
        self._preambles.pop(oldest).truncate(0)

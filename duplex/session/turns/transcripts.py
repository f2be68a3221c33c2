"""A spoken turn joins the conversation at once, and its words follow when they are known."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from duplex.pipeline.chunks import Failed
from duplex.session import events
from duplex.session.context import Context
from duplex.session.history.conversation import Item
from duplex.session.languages.choice import spoken_after
from duplex.session.listening.transcription import Transcription

_MAX_PENDING = 16


class PendingTurn(NamedTuple):
    """This turn is in the conversation, but its words are still to come."""

    item: Item
    transcription: Transcription
    added_at: float


class Transcripts:
    """`Transcripts` gives turns their words in the order in which they were spoken."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.pending: deque[PendingTurn] = deque()

    def expect(self, item: Item, transcription: Transcription) -> None:
        self.pending.append(PendingTurn(item, transcription, self._context.now))
        if len(self.pending) > _MAX_PENDING:
            transcription.take(Failed("turns are arriving faster than they can be transcribed"))

    def abandon(self, item: Item) -> Transcription | None:
        """Stop the transcription of an item, and return it if there was one."""
        if (turn := next((each for each in self.pending if each.item is item), None)) is None:
            return None
        turn.transcription.stop()
        self.pending.remove(turn)
        return turn.transcription

    def take(self) -> Iterator[Transcription]:
        """Yield those that are done, each once its item has the words and the client is told."""
        while self.pending and self.pending[0].transcription.done:
            item, transcription, _ = self.pending.popleft()
            self._write(item, transcription)
            yield transcription

    def language_after(self, turn: Transcription) -> str | None:
        context = self._context
        return spoken_after(context.settings, context.spoken_language, turn.text, turn.language)

    def _write(self, item: Item, transcription: Transcription) -> None:
        context = self._context
        is_told = context.config.abilities.transcribes and not transcription.error
        item.set_transcript(transcription.text, is_told=is_told)
        if transcription.discarded:
            what, reason = "a transcript was shortened", "the recogniser rejected this reading"
            context.set_aside(what, reason, text=transcription.discarded)
        if transcription.error:
            context.emit(events.TranscriptionFailed(item.id, transcription.error))
        elif is_told:
            context.spoken_language = self.language_after(transcription)
            language = context.spoken_language if item.text else None
            context.emit(
                events.Transcribed(item.id, transcription.text, transcription.audio_ms, language)
            )

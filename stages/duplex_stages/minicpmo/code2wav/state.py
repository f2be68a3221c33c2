"""Code2Wav takes a job's codes from its inbox, cuts them into chunks, and sends on their sound."""

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from duplex.stage.contract import Job, StageError
from duplex.stage.payloads import Beat, Briefed, Hush, Speech, Word
from duplex_stages.minicpmo.code2wav.config import RATE_HZ, SILENCE
from duplex_stages.minicpmo.payloads import Cast, Codes, Place

if TYPE_CHECKING:
    from duplex_stages.minicpmo.code2wav.vocoder import Seed, VocoderState
    from duplex_stages.minicpmo.code2wav.voices import CachedVoice

_UNIT_BYTES = 2 * RATE_HZ


class ChunkSizes(NamedTuple):
    """`ChunkSizes` says how many codes a chunk uses up, and how many more it looks ahead to."""

    first: int
    usual: int
    least: int
    ahead: int


class CodeChunk(NamedTuple):
    """A `CodeChunk` holds all that the vocoder needs to make a turn's next sound."""

    stream: "VocoderState"
    codes: list[int]
    seed: "Seed"
    is_last: bool

    @property
    def shape(self) -> object:
        """Chunks that agree in this can be made in one batch with no padding."""
        return self.stream.shape, len(self.codes), self.is_last


class Code2WavTurn:
    """A `Code2WavTurn` cuts a turn into chunks by what was sent, never by when it came."""

    def __init__(self, place: Place, stream: "VocoderState", sizes: ChunkSizes, seed: int) -> None:
        self.place = place  # of the latest codes
        self.chunks = 0
        self.stream, self._sizes, self._seed = stream, sizes, seed
        self._codes = [SILENCE] * sizes.ahead  # as the voice's priming looked ahead to
        self._used = 0
        self._texts: deque[tuple[int, str]] = deque()  # each with the code at which it begins

    def add(self, codes: Codes) -> None:
        self.place = codes.place
        if codes.text:
            self._texts.append((self._used + len(self._codes), codes.text))
        self._codes += codes.codes

    def due(self) -> CodeChunk | None:
        sizes, fresh = self._sizes, len(self._codes) - self._sizes.ahead
        seed = 1 + self.chunks, self.place.turn, self._seed
        if self.place.ends_turn and fresh <= sizes.usual:
            last = CodeChunk(self.stream, self._codes[:], seed, is_last=True)
            return last if fresh or self.chunks else None
        size = sizes.usual if self.chunks else min(sizes.first, sizes.usual)
        if fresh >= size or (self.place.ends_unit and fresh >= sizes.least):
            return CodeChunk(self.stream, self._codes[: size + sizes.ahead], seed, is_last=False)
        return None

    def advance(self, chunk: CodeChunk, stream: "VocoderState") -> str:
        """Move past a chunk that has been made, and return the text that begins in it."""
        used = len(chunk.codes) - self._sizes.ahead
        del self._codes[:used]
        self._used += used
        self.stream = stream
        self.chunks += 1
        text = ""
        while self._texts and (chunk.is_last or self._texts[0][0] < self._used):
            text += self._texts.popleft()[1]
        return text

    def unspoken(self) -> str:
        return "".join(text for _, text in self._texts)


class Code2WavState:
    """A `Code2WavState` is one job's progress. It holds no caches between the model's turns."""

    def __init__(
        self, job: "Job[Code2WavState]", cast: Cast, voice: "CachedVoice", sizes: ChunkSizes
    ) -> None:
        self.voice = voice
        self.turn: Code2WavTurn | None = None
        self.chunk: CodeChunk | None = None
        """What must be made before any more of the inbox is read."""
        self.owes_briefed = self._is_duplex = cast.is_duplex
        self._job = job
        self._seed = job.seed if cast.sampling.seed is None else cast.sampling.seed
        # A duplex call's sound comes once a second. A short first chunk would leave a hole in it.
        self._sizes = sizes._replace(first=sizes.usual) if cast.is_duplex else sizes
        self._epoch = 0

    def read(self, start: "VocoderState") -> bool:
        """Do all that needs no synthesis, and return whether that has sent anything on."""
        job, has_sent = self._job, self.owes_briefed
        if self.owes_briefed:
            self.owes_briefed = False
            job.emit(Briefed())
        while any(isinstance(payload, Hush) for payload in job.inbox):
            self._hush()
            has_sent = True
        while not self.chunk and (codes := self._next_codes()):
            has_sent |= self._take(codes, start)
        if job.input_ended and not self.chunk:
            job.finish()
            return True
        return has_sent

    def speak(self, pcm: bytes, stream: "VocoderState", synthesis_ms: int) -> None:
        """Send on the sound that was made of `chunk`."""
        turn, chunk = self.turn, self.chunk
        assert turn
        assert chunk
        if self._is_duplex and not turn.chunks and not chunk.is_last:
            pcm = pcm.rjust(_UNIT_BYTES, b"\0")  # to end just as the next unit's sound comes
        text = turn.advance(chunk, stream)
        self.turn, self.chunk = (None, None) if chunk.is_last else (turn, turn.due())
        if self._is_duplex:
            ends_tick = turn.place.ends_unit and not self.chunk
            self._job.emit(Beat(pcm, RATE_HZ, text, ends_tick, chunk.is_last))
        else:
            self._job.emit(Speech(pcm, RATE_HZ, Word.spread(text, len(pcm) // 2), synthesis_ms))

    def _hush(self) -> None:
        if self.turn and self.chunk:
            self._pass_over(self.turn.place)
        self.turn = self.chunk = None
        self._epoch += 1
        while not isinstance(payload := self._job.inbox.popleft(), Hush):
            self._pass_over(payload.place)

    def _pass_over(self, place: Place) -> None:
        if place.ends_unit:
            self._job.emit(Beat(b"", RATE_HZ))

    def _next_codes(self) -> Codes | None:
        """A turn that was left open is ended by the next one, or by the end of the input."""
        inbox = self._job.inbox
        if inbox and not isinstance(inbox[0], Codes):
            raise StageError(f"Code2Wav expected Codes, not {type(inbox[0]).__name__}")
        if self.turn:
            place = self.turn.place
            if inbox[0].place.turn > place.turn if inbox else self._job.input_ended:
                return Codes(Place(place.epoch, place.turn, ends_turn=True), "", [])
        return inbox.popleft() if inbox else None

    def _take(self, codes: Codes, start: "VocoderState") -> bool:
        place = codes.place
        if place.epoch < self._epoch:
            self._pass_over(place)
            return place.ends_unit
        # On a GPU, one code out of range would end the process, and every call with it.
        known = self.voice.vocoder.shape.vocab_size
        if wrong := [code for code in codes.codes if not 0 <= code < known]:
            raise StageError(f"Code2Wav takes codes below {known}, not {wrong[0]}")
        if codes.codes or codes.text:
            self.turn = self.turn or Code2WavTurn(place, start, self._sizes, self._seed)
        text = ""
        if self.turn:
            self.turn.add(codes)
            self.chunk = self.turn.due()
            if self.chunk:
                return False
            if place.ends_turn:
                text, self.turn = self.turn.unspoken(), None
        if self._is_duplex and (place.ends_unit or place.ends_turn):
            self._job.emit(Beat(b"", RATE_HZ, text, place.ends_unit, place.ends_turn))
            return True
        if text:
            self._job.emit(Speech(b"", RATE_HZ, Word.spread(text, 0)))
        return bool(text)

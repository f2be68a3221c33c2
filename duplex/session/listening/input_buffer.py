"""The input buffer holds the caller's audio until it has become a turn, or is not needed."""

import msgspec

from duplex.audio.formats import AudioFormat, to_pcm16
from duplex.audio.resample import Resampler
from duplex.session.events import RefusedError
from duplex.stage.payloads import LISTEN_RATE_HZ

SAMPLES_PER_MS = LISTEN_RATE_HZ // 1000


class InputBuffer:
    """An `InputBuffer` is at a model's rate. A position counts samples since the call began."""

    def __init__(
        self, audio_format: AudioFormat, rate_hz: int = LISTEN_RATE_HZ, *, is_live: bool = True
    ) -> None:
        self.is_live = is_live
        """It holds the call's own audio, and not that of an item which the client has sent."""
        self._own_format = AudioFormat("pcm16", rate_hz)
        self._overflowing = False
        self.start = 0
        self.end = 0
        self._pcm = bytearray()
        self._odd_bytes = b""
        self._load(audio_format)

    def append(self, data: bytes) -> None:
        """Add audio in the client's format. It may stop in the middle of a sample."""
        data = self._odd_bytes + data
        whole = len(data) - len(data) % self._format.sample_bytes
        self._odd_bytes = data[whole:]
        if self._is_own_format:
            self._extend(data[:whole])
        else:
            self._extend(to_pcm16(self._resampler.push(self._format.decode(data[:whole]))))

    def append_within(self, data: bytes, max_s: float) -> None:
        """Drop audio while the buffer is full. Raises `RefusedError` for the first that is."""
        full = self.end - self.start > max_s * self._own_format.rate_hz
        newly_full, self._overflowing = full and not self._overflowing, full
        if newly_full:
            raise RefusedError(
                "input_audio_buffer_full",
                f"over {max_s:g} s of audio is waiting; more is dropped until a commit or a clear",
            )
        if not full:
            self.append(data)

    def flush(self) -> None:
        """Take in the last millisecond, which the resampler holds back."""
        self._extend(to_pcm16(self._resampler.flush()))

    def set_format(self, audio_format: AudioFormat) -> None:
        if audio_format is not self._format and audio_format != self._format:
            self.flush()
            self._load(audio_format)

    def read(self, start: int, end: int) -> bytes:
        assert self.start <= start <= end <= self.end
        return bytes(self._pcm[2 * (start - self.start) : 2 * (end - self.start)])

    def overwrite(self, start: int, pcm: bytes) -> None:
        assert self.start <= start <= self.end - len(pcm) // 2
        at = 2 * (start - self.start)
        self._pcm[at : at + len(pcm)] = pcm

    def forget_before(self, position: int) -> None:
        if position > self.start:
            del self._pcm[: 2 * (position - self.start)]
            self.start = position

    def _extend(self, pcm: bytes) -> None:
        self._pcm += pcm
        self.end += len(pcm) // 2

    def _load(self, audio_format: AudioFormat) -> None:
        self._format, self._is_own_format = audio_format, audio_format == self._own_format
        self._resampler = Resampler(audio_format.rate_hz, self._own_format.rate_hz)
        self._odd_bytes = b""


class Frame(msgspec.Struct, frozen=True, gc=False):
    """A `Frame` is a stretch of the input buffer, with the state of the call when it came."""

    buffer: InputBuffer
    start: int
    end: int
    probability: float
    is_speech: bool
    """The detector takes it for somebody's speech."""
    in_turn: bool
    """A sound is being followed, which may not have taken the floor yet."""
    is_taken: bool
    agent_speaks: bool
    agent_is_busy: bool

    @property
    def pcm(self) -> bytes:
        return self.buffer.read(self.start, self.end)

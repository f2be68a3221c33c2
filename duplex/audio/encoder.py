"""Speech is encoded as a file that can be played while it is still being written."""

from fractions import Fraction
from typing import Literal, NamedTuple, cast

import numpy as np

from duplex.audio.formats import Samples, from_pcm16, to_pcm16
from duplex.audio.resample import Resampler

FileFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]
RATE_HZ = 24000


class Encoding(NamedTuple):
    """An `Encoding` has a format's media type, and FFmpeg's names for its parts."""

    media_type: str
    container: str
    codec: str
    bit_rate: int = 0


ENCODINGS: dict[FileFormat, Encoding] = {
    "mp3": Encoding("audio/mpeg", "mp3", "libmp3lame", 64_000),
    "opus": Encoding("audio/ogg", "ogg", "libopus", 48_000),
    "aac": Encoding("audio/aac", "adts", "aac", 64_000),
    "flac": Encoding("audio/flac", "flac", "flac"),
    "wav": Encoding("audio/wav", "wav", "pcm_s16le"),
    "pcm": Encoding("audio/pcm", "s16le", "pcm_s16le"),
}
# Nothing is held back, and there are no tags: many clients take a WAV's header to be 44 bytes.
_OPTIONS = {
    "flush_packets": "1",
    "fflags": "+bitexact",
    "page_duration": "100000",
    "id3v2_version": "0",
}


class _Sink:
    """A `_Sink` cannot seek, so FFmpeg never goes back to what has been sent."""

    def __init__(self) -> None:
        self._written = bytearray()

    def write(self, data: bytes) -> int:
        self._written += data
        return len(data)

    def take(self) -> bytes:
        written, self._written = self._written, bytearray()
        return bytes(written)


class Encoder:
    """An `Encoder` writes one mono file at `RATE_HZ`. Each call returns the file's next bytes."""

    def __init__(self, file_format: FileFormat) -> None:
        import av  # late, since it takes 0.1 s and 24 MB

        encoding = ENCODINGS[file_format]
        self._sink = _Sink()
        self._container = av.open(self._sink, "w", encoding.container, container_options=_OPTIONS)
        stream = self._container.add_stream(encoding.codec, RATE_HZ, layout="mono")
        self._stream = cast("av.AudioStream", stream)
        self._stream.bit_rate = encoding.bit_rate
        self._from_hz = RATE_HZ
        self._resampler = Resampler(RATE_HZ, RATE_HZ)
        self._samples = 0

    def push(self, pcm: bytes, rate_hz: int) -> bytes:
        if rate_hz != self._from_hz:
            self._encode(self._resampler.flush())
            self._from_hz, self._resampler = rate_hz, Resampler(rate_hz, RATE_HZ)
        self._encode(self._resampler.push(from_pcm16(pcm)))
        return self._sink.take()

    def end(self) -> bytes:
        self._encode(self._resampler.flush())
        if not self._samples:  # players take a file with no audio to be damaged
            self._encode(np.zeros(RATE_HZ // 10, np.float32))
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._sink.take()

    def _encode(self, samples: Samples) -> None:
        import av

        if not len(samples):
            return
        frame = av.AudioFrame("s16", "mono", len(samples))
        frame.planes[0].update(to_pcm16(samples))
        frame.sample_rate, frame.time_base, frame.pts = RATE_HZ, Fraction(1, RATE_HZ), self._samples
        self._samples += len(samples)
        self._container.mux(self._stream.encode(frame))

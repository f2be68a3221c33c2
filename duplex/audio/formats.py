"""All audio is mono. Between one sample format and another, it is float32 from -1 to 1."""

from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from duplex.audio import g711

Samples = NDArray[np.float32]
AUDIBLE = 0.02  # of full scale: -34 dB
BREATH_S = 0.3  # sounds that are closer than this are one stretch of talk
_PCM16 = np.dtype("<i2")
_STEP = np.array(1 / 32768, np.float32)
_MAX_SILENT = 64  # a peak of -54 dB
_SILENT_LOW_BYTES = bytes(level % 256 for level in range(-_MAX_SILENT, _MAX_SILENT + 1))


def from_pcm16(data: bytes | bytearray) -> Samples:
    samples = np.frombuffer(data, _PCM16).astype(np.float32)
    samples *= _STEP
    return samples


def to_pcm16(samples: Samples) -> bytes:
    scaled = np.rint(samples * 32768)
    clipped = np.minimum(np.maximum(scaled, -32768), 32767)  # `clip` is slow to call
    return clipped.astype(_PCM16).tobytes()


def is_louder(pcm: bytes, dbfs: float) -> bool:
    """Whether the mean power of 16-bit audio is over this level."""
    samples = from_pcm16(pcm)
    return bool(samples @ samples > len(samples) * 10 ** (dbfs / 10))


class AudioFormat(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An `AudioFormat` is little-endian 16-bit PCM, or G.711 in its mu-law or A-law form."""

    encoding: Literal["pcm16", "pcmu", "pcma"] = "pcm16"
    # Every usual rate is such a multiple. Any other would need a resampler with a huge filter.
    rate_hz: Annotated[int, msgspec.Meta(ge=8000, le=96000, multiple_of=25)] = 24000

    @property
    def sample_bytes(self) -> int:
        return 2 if self.encoding == "pcm16" else 1

    def decode(self, data: bytes | bytearray) -> Samples:
        """Half a sample at the end is left out."""
        data = bytes(data[: len(data) - len(data) % self.sample_bytes])
        return from_pcm16(data if self.encoding == "pcm16" else g711.expand(data, self.encoding))

    def is_silent(self, data: bytes) -> bool:
        """Whether the audio is far quieter than speech. It is not decoded, which takes longer."""
        if self.encoding != "pcm16":
            return not data.lstrip(g711.codes_within(_MAX_SILENT, self.encoding))
        is_loud = data[1::2].translate(None, b"\x00\xff")
        return not (is_loud or data[::2].translate(None, _SILENT_LOW_BYTES))

    def encode(self, samples: Samples) -> bytes:
        pcm = to_pcm16(samples)
        return pcm if self.encoding == "pcm16" else g711.compress(pcm, self.encoding)


def audible_span(samples: Samples) -> range:
    """From the first audible sample to the last. Empty if there is none."""
    audible = np.flatnonzero(np.abs(samples) > AUDIBLE)
    return range(audible[0], audible[-1] + 1) if len(audible) else range(0)

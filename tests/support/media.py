"""Media files for tests, written as recorders write them, and read back."""

import io
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np

from duplex.audio.formats import from_pcm16, to_pcm16


def recorded(samples, container, codec, *, rate_hz=48000, live=False, gap=None):
    """Return a stereo file of `samples`, which are at 16 kHz and only in the right channel.

    A `live` file is written with no seeking, so its header has no length. A `gap` is a range of
    seconds whose packets are left out.
    """
    file = io.BytesIO()
    with av.open(SimpleNamespace(write=file.write) if live else file, "w", container) as output:
        stream = output.add_stream(codec, rate_hz, layout="stereo")
        frame = av.AudioFrame("s16", "stereo", len(samples))
        frame.planes[0].update(to_pcm16(np.stack([0 * samples, samples], axis=1)))
        frame.sample_rate, frame.time_base, frame.pts = 16000, Fraction(1, 16000), 0
        for packet in [*stream.encode(frame), *stream.encode(None)]:
            if not (gap and gap[0] <= packet.pts * packet.time_base < gap[1]):
                output.mux(packet)
    return file.getvalue()


def played(file):
    """Return a file's codec, and its samples at 24 kHz."""
    resampler = av.AudioResampler("s16", "mono", 24000)
    with av.open(io.BytesIO(file)) as container:
        codec = container.streams.audio[0].codec.canonical_name
        frames = [
            each
            for frame in [*container.decode(audio=0), None]
            for each in resampler.resample(frame)
        ]
    return codec, from_pcm16(b"".join(each.to_ndarray().tobytes() for each in frames))

"""Endpoints take the caller's speech as a WAV file."""

import io
import wave

from duplex.stage.payloads import LISTEN_RATE_HZ


def wav_file(pcm: bytes) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(LISTEN_RATE_HZ)
        writer.writeframes(pcm)
    return file.getvalue()

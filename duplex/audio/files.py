"""Reading and writing audio files."""

import io
from pathlib import Path

import numpy as np
import soundfile

from duplex.audio.formats import Samples
from duplex.audio.resample import resample

_BLOCK_FRAMES = 1 << 16


class AudioFileError(Exception):
    """A file that cannot be read or written. The message names it and says why."""


def read_audio(path: Path, rate_hz: int) -> Samples:
    """Read WAV, FLAC, MP3 or Ogg, with any rate and channel count, as mono at `rate_hz`."""
    try:
        # Into memory and in blocks, for pipes and for files whose header gives no length.
        with soundfile.SoundFile(io.BytesIO(path.read_bytes())) as file:
            blocks, file_rate_hz = [np.empty((0, file.channels), np.float32)], file.samplerate
            while len(block := file.read(_BLOCK_FRAMES, "float32", always_2d=True)):
                blocks.append(block)
        channels = np.concatenate(blocks)
    except OSError as error:
        raise AudioFileError(f"cannot read {path}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        raise AudioFileError(
            f"cannot read {path} as WAV, FLAC, MP3 or Ogg: {error.error_string}"
        ) from error
    if not len(channels):
        raise AudioFileError(f"{path} holds no audio")
    if not np.isfinite(channels).all():
        raise AudioFileError(f"{path} holds samples that are not finite numbers")
    mono, loudest = channels.mean(axis=1), channels[:, channels.std(axis=0).argmax()]
    if mono.std() < loudest.std() / 10:  # channels in opposite phase have cancelled
        mono = loudest
    return resample(mono, file_rate_hz, rate_hz)


def write_wav(path: Path, samples: Samples, rate_hz: int) -> None:
    try:
        with path.open("wb") as file:
            soundfile.write(file, samples, rate_hz, format="WAV", subtype="PCM_16")
    except OSError as error:
        raise AudioFileError(f"cannot write {path}: {error.strerror}") from error

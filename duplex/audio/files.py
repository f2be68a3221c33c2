"""Reading and writing audio files."""

from pathlib import Path

import numpy as np
import soundfile

from duplex.audio.formats import Samples
from duplex.audio.resample import resample


class AudioFileError(Exception):
    """A file that cannot be read or written. The message names it and says why."""


def read_audio(path: Path, rate_hz: int) -> Samples:
    """Read WAV, FLAC, MP3 or Ogg, with any rate and channel count, as mono at `rate_hz`."""
    try:
        with path.open("rb") as file:
            channels, file_rate_hz = soundfile.read(file, dtype="float32", always_2d=True)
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
    return resample(channels.mean(axis=1), file_rate_hz, rate_hz)


def write_wav(path: Path, samples: Samples, rate_hz: int) -> None:
    try:
        with path.open("wb") as file:
            soundfile.write(file, samples, rate_hz, format="WAV", subtype="PCM_16")
    except OSError as error:
        raise AudioFileError(f"cannot write {path}: {error.strerror}") from error

"""A recogniser writes words for any sound, so a detector first finds where a clip has speech."""

from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from duplex.audio.formats import Samples
from duplex.stage.payloads import LISTEN_RATE_HZ

_FRAME, _CONTEXT = 512, 64
# These are far under a session's threshold, so that they act only where there is no doubt.
_MIN_SPEECH, _MAX_PAUSE = 0.3, 0.15
_PAUSE_FRAMES = 16  # half a second


class SpeechPresence:
    """`SpeechPresence` runs Silero's detector over whole clips. Several threads may share it."""

    def __init__(self) -> None:
        from duplex_stages.ort.session import open_session

        path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_op15.onnx")
        self._model = open_session(Path(str(path)), "cpu", 1)

    def has_speech(self, samples: Samples) -> bool:
        """Whether any of it may be speech, either as it is or turned up."""
        if not samples.any():
            return False
        louder = samples * (0.5 / np.abs(samples).max())
        return any(p >= _MIN_SPEECH for each in (samples, louder) for p in self._scores(each))

    def shorten_pauses(self, samples: Samples) -> Samples:
        """Cut the middle out of each long pause, which Whisper would take for the end."""
        voiced = np.flatnonzero(np.fromiter(self._scores(samples), float) > _MAX_PAUSE)
        keep = np.ones(len(samples), bool)
        margin = _PAUSE_FRAMES // 2
        for gap in np.flatnonzero(np.diff(voiced) > _PAUSE_FRAMES):
            start, end = (voiced[gap] + margin) * _FRAME, (voiced[gap + 1] - margin) * _FRAME
            # The detector can miss a word, so nothing goes that is nearly as loud as the speech.
            keep[start:end] = np.abs(samples[start:end]).max() > np.abs(samples).max() / 4
        return samples[keep]

    def _scores(self, samples: Samples) -> Iterator[float]:
        # The detector lags, so a word at the very end needs some frames after it.
        padded = np.pad(samples, (_CONTEXT, 4 * _FRAME))
        inputs = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(LISTEN_RATE_HZ)}
        for start in range(0, len(padded) - _FRAME - _CONTEXT, _FRAME):
            inputs["input"] = padded[None, start : start + _CONTEXT + _FRAME]
            speech, inputs["state"] = self._model.run(None, inputs)
            yield float(speech[0, 0])

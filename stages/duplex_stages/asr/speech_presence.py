"""A recogniser writes words for any sound, so a detector first finds where a clip has speech."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from duplex.audio.formats import Samples, to_pcm16
from duplex_stages.ort.silero import CONTEXT, FRAME, SileroSources

_FRAMES_PER_RUN = 32  # speech is usually found in the first run, and the rest is then not needed
# These are far under a session's threshold, so that they act only where there is no doubt.
_MIN_SPEECH, _MAX_PAUSE = 0.3, 0.15
_PAUSE_FRAMES = 16  # half a second


class SpeechPresence:
    """`SpeechPresence` runs Silero's detector over whole clips. Several threads may share it."""

    def __init__(self) -> None:
        from duplex_stages.ort.session import open_session

        self._model = open_session(SileroSources().graph, "cpu", 1)

    def has_speech(self, samples: Samples, threshold: float = _MIN_SPEECH) -> bool:
        """Whether any of it may be speech, either as it is or turned up."""
        if not samples.any():
            return False
        louder = samples * (0.5 / np.abs(samples).max())
        return any(p >= threshold for each in (samples, louder) for p in self._scores(each))

    def shorten_pauses(self, samples: Samples) -> Samples:
        """Cut the middle out of each long pause, which Whisper would take for the end."""
        voiced = np.flatnonzero(np.fromiter(self._scores(samples), float) > _MAX_PAUSE)
        keep = np.ones(len(samples), bool)
        margin = _PAUSE_FRAMES // 2
        for gap in np.flatnonzero(np.diff(voiced) > _PAUSE_FRAMES):
            start, end = (voiced[gap] + margin) * FRAME, (voiced[gap + 1] - margin) * FRAME
            # The detector can miss a word, so nothing goes that is nearly as loud as the speech.
            keep[start:end] = np.abs(samples[start:end]).max() > np.abs(samples).max() / 4
        return samples[keep]

    def _scores(self, samples: Samples) -> Iterator[float]:
        # The detector lags, so a word at the very end needs some frames after it.
        padded = np.frombuffer(to_pcm16(np.pad(samples, (CONTEXT, 4 * FRAME))), "<i2")
        windows = sliding_window_view(padded, CONTEXT + FRAME)[::FRAME, None]
        h = c = np.zeros((1, 1, 128), np.float32)
        for start in range(0, len(windows), _FRAMES_PER_RUN):
            inputs = {"windows": windows[start : start + _FRAMES_PER_RUN].copy(), "h": h, "c": c}
            speech, h, c = self._model.run(["speech", "next_h", "next_c"], inputs)
            yield from speech.ravel().tolist()

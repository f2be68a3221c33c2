"""Echo detection needs to know what the caller's loudspeaker has played, and when."""

import math
from collections import deque

import numpy as np

from duplex.audio.formats import AudioFormat, Samples

_MEMORY_S = 5
_MAX_SAID_CHARS = 150
# Audio that is due this soon after the last follows it with no gap.
_SEAM_S = 0.005


class Loudspeaker:
    """The `Loudspeaker` lays the audio that was sent on the server's clock, with its pauses."""

    def __init__(self) -> None:
        self.format = AudioFormat()
        self.said = ""
        """These are the latest words that were sent."""
        self.reply_number = 0
        self.silent_from = -math.inf
        self.reply_s = self.previous_reply_s = 0.0
        self._runs: deque[tuple[float, bytearray]] = deque()  # each starts then, and has no gap
        self._held: bytearray | None = None  # what a paused player still has
        self._bytes_per_s = self._bytes_in(1)

    def begin(self, audio_format: AudioFormat) -> None:
        if audio_format != self.format:
            self._runs.clear()
        self.format, self._held = audio_format, None
        self._bytes_per_s = self._bytes_in(1)
        self._note_end()
        self.reply_number += 1
        self.previous_reply_s, self.reply_s = self.reply_s, 0.0

    def add(self, audio: bytes, text: str, now: float, played_by: float) -> None:
        if self._runs and self._runs[0][0] < now - _MEMORY_S - 1:
            self._forget(now)
        if text:
            self.said = (self.said + text)[-_MAX_SAID_CHARS:]
        self.reply_s += (length_s := len(audio) / self._bytes_per_s)
        start = played_by - length_s
        if start < self.silent_from + _SEAM_S:
            self._runs[-1][1].extend(audio)
        else:
            self._runs.append((start, bytearray(audio)))
        self._note_end()

    def pause(self, now: float) -> None:
        if self._held is None and self._runs:
            start, audio = self._runs[-1]
            played = self._bytes_in(now - start)
            self._held = audio[played:]
            del audio[played:]
            self._note_end()

    def resume(self, now: float) -> None:
        if self._held:
            self._runs.append((now, self._held))
            self._note_end()
        self._held = None

    def read(self, start: float, size: int) -> Samples:
        """Return `size` samples from that time on, with silence where nothing was played."""
        samples, width = np.zeros(size, np.float32), self.format.sample_bytes
        for run_start, audio in self._runs:
            at = round((run_start - start) * self.format.rate_hz)
            if part := audio[max(0, -at) * width : max(0, size - at) * width]:
                samples[max(0, at) :][: len(part) // width] = self.format.decode(part)
        return samples

    def _forget(self, now: float) -> None:
        """Drop what is too old to matter, a second or more at a time."""
        while self._runs and self._runs[0][0] < now - _MEMORY_S - 1:
            start, audio = self._runs.popleft()
            del audio[: self._bytes_in(1)]
            if audio:
                self._runs.appendleft((start + 1, audio))
        self._note_end()

    def _bytes_in(self, seconds: float) -> int:
        return max(0, round(seconds * self.format.rate_hz)) * self.format.sample_bytes

    def _note_end(self) -> None:
        start, audio = self._runs[-1] if self._runs else (-math.inf, b"")
        self.silent_from = start + len(audio) / self._bytes_per_s

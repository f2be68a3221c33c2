"""The ledger of one spoken reply: how much has been generated, sent and played."""

from collections import deque

from duplex.audio.formats import AudioFormat, from_pcm16
from duplex.audio.resample import Resampler
from duplex.pipeline.payloads import Speech
from duplex.session.conversation import TimedWord


class Playback:
    """Positions are milliseconds into the reply, and played <= sent <= generated.

    The client is taken to play in real time whenever it has audio.
    """

    def __init__(self, audio_format: AudioFormat) -> None:
        self._format = audio_format
        self._bytes_per_ms = audio_format.rate_hz * audio_format.sample_bytes / 1000
        self._resampler: Resampler | None = None
        self._unsent = bytearray()
        self._unsent_words: deque[TimedWord] = deque()
        self._sent_bytes = 0
        self._source_ms = 0.0
        self._played_ms = 0.0
        self._played_at = 0.0

    @property
    def sent_ms(self) -> float:
        return self._sent_bytes / self._bytes_per_ms

    @property
    def generated_ms(self) -> float:
        return (self._sent_bytes + len(self._unsent)) / self._bytes_per_ms

    def played_ms(self, now: float) -> float:
        return min(self.sent_ms, self._played_ms + (now - self._played_at) * 1000)

    def add(self, speech: Speech) -> None:
        samples = from_pcm16(speech.pcm)
        self._resampler = self._resampler or Resampler(speech.rate_hz, self._format.rate_hz)
        self._unsent += self._format.encode(self._resampler.push(samples))
        ms_per_sample = 1000 / speech.rate_hz
        for word in speech.words:
            start, end = (
                int(self._source_ms + at * ms_per_sample) for at in (word.start, word.end)
            )
            self._unsent_words.append(TimedWord(word.text, start, end))
        self._source_ms += len(samples) * ms_per_sample

    def finish(self) -> None:
        if self._resampler:
            self._unsent += self._format.encode(self._resampler.flush())

    def release(self, now: float, lead_ms: float) -> tuple[bytes, list[TimedWord]]:
        """Take the audio that is due to be sent, and the words that start in it."""
        # A player that ran dry has stood still, and starts again from now.
        self._played_ms, self._played_at = self.played_ms(now), now
        size = max(0, int((self._played_ms + lead_ms - self.sent_ms) * self._bytes_per_ms))
        audio = bytes(self._unsent[: size - size % self._format.sample_bytes])
        del self._unsent[: len(audio)]
        self._sent_bytes += len(audio)
        words = []
        while self._unsent_words and (
            self._unsent_words[0].start_ms < self.sent_ms or not self._unsent
        ):
            words.append(self._unsent_words.popleft())
        return audio, words

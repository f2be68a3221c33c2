"""A reply's audio is sent at the pace at which it is played, and held during a barge-in."""

import math
from collections import deque

import msgspec

from duplex.audio.formats import AudioFormat, from_pcm16
from duplex.audio.resample import Resampler
from duplex.session.context import Context
from duplex.session.history.conversation import TimedWord
from duplex.session.listening.loudspeaker import Loudspeaker
from duplex.stage.payloads import Speech

# A client that acks is not assumed to have played more than this beyond its last ack. So when its
# connection goes dead unnoticed, the reply waits.
_UNACKED_MS = 1000
# A piece may leave this early or late, along with any input. Sessions are then as staggered as
# their callers, and do not all send on the same tick.
LEEWAY_S = 0.008


class Piece(msgspec.Struct, frozen=True):
    """A `Piece` is some audio, with the words that start in it."""

    audio: bytes
    words: list[TimedWord]
    is_filler: bool


class Playback:
    """A `Playback` queues a reply's audio. In milliseconds, played <= sent <= generated.

    The client is taken to play in real time whenever it has audio, counting from its last ack.
    """

    def __init__(self, audio_format: AudioFormat) -> None:
        self._format = audio_format
        self._sample_bytes = audio_format.sample_bytes
        self._bytes_per_ms = audio_format.rate_hz * audio_format.sample_bytes / 1000
        self._resampler: Resampler | None = None
        self._source_rate_hz = 0
        self._unsent = bytearray()
        # Where the stock phrases and the answer take over from each other, in bytes.
        self._switches: deque[int] = deque()
        self._adding_filler = self._sending_filler = False
        self._has_words = self._needs_space = False
        self._unsent_words: deque[TimedWord] = deque()
        self._sent_bytes = 0
        self.generated_ms = self.sent_ms = 0.0
        self._source_ms = 0.0
        self._played_ms = 0.0
        self._played_at = 0.0
        self._frozen = False
        self._ceiling_ms = math.inf
        self._ceiling_until = 0.0

    def played_ms(self, now: float) -> float:
        # This is asked several times for each piece, and a comparison costs far less than `min`.
        played_ms = self._played_ms + (0 if self._frozen else (now - self._played_at) * 1000)
        if played_ms >= self._ceiling_ms and now < self._ceiling_until:
            played_ms = self._ceiling_ms
        return played_ms if played_ms < self.sent_ms else self.sent_ms

    def acknowledge(self, played_ms: float, now: float, expect_more_until: float) -> None:
        self._played_ms, self._played_at = min(played_ms, self.sent_ms), now
        self._ceiling_ms, self._ceiling_until = played_ms + _UNACKED_MS, expect_more_until

    def set_frozen(self, frozen: bool, now: float) -> None:
        self._played_ms, self._played_at = self.played_ms(now), now
        self._frozen = frozen

    def add(self, speech: Speech, *, is_filler: bool) -> None:
        if speech.rate_hz != self._source_rate_hz or not self._resampler:
            self.finish()
            self._source_rate_hz = speech.rate_hz
            self._resampler = Resampler(speech.rate_hz, self._format.rate_hz)
        if is_filler != self._adding_filler:
            self._adding_filler = is_filler
            self._switches.append(self._sent_bytes + len(self._unsent))
        if self._format == AudioFormat("pcm16", speech.rate_hz):
            self._queue(speech.pcm)
        else:
            self._queue(self._format.encode(self._resampler.push(from_pcm16(speech.pcm))))
        ms_per_sample = 1000 / speech.rate_hz
        for word in speech.words:
            start, end = (
                int(self._source_ms + at * ms_per_sample) for at in (word.start, word.end)
            )
            space = " " if self._needs_space and not word.text[:1].isspace() else ""
            self._unsent_words.append(TimedWord(space + word.text, start, end, is_filler))
            self._has_words, self._needs_space = True, False
        self._source_ms += len(speech.pcm) // 2 * ms_per_sample

    def begin_sentence(self) -> None:
        """The next word is from another source than the last, so it has no space of its own."""
        self._needs_space = self._has_words

    def finish(self) -> None:
        if self._resampler:
            self._queue(self._format.encode(self._resampler.flush()))

    def _queue(self, audio: bytes) -> None:
        self._unsent += audio
        self.generated_ms = (self._sent_bytes + len(self._unsent)) / self._bytes_per_ms

    def release(self, now: float, lead_ms: float) -> Piece:
        """Take what is due to be sent, as far as it is all filler or all answer."""
        # A player that ran dry has stood still, and starts again from now.
        self._played_ms, self._played_at = self.played_ms(now), now
        size = max(0, int((self._played_ms + lead_ms - self.sent_ms) * self._bytes_per_ms))
        while self._switches and self._switches[0] <= self._sent_bytes:
            self._switches.popleft()
            self._sending_filler = not self._sending_filler
        if self._switches:
            size = min(size, self._switches[0] - self._sent_bytes)
        size -= size % self._sample_bytes
        audio = bytes(self._unsent[:size])
        del self._unsent[:size]
        self._sent_bytes += len(audio)
        self.sent_ms = self._sent_bytes / self._bytes_per_ms
        words = []
        while self._unsent_words and (
            self._unsent_words[0].start_ms < self.sent_ms or not self._unsent
        ):
            words.append(self._unsent_words.popleft())
        return Piece(audio, words, self._sending_filler)


class Pacer:
    """A `Pacer` decides when the next piece of one response's audio is sent."""

    def __init__(self, context: Context, audio_format: AudioFormat, speaker: Loudspeaker) -> None:
        self._context = context
        self._format = audio_format
        self._speaker = speaker
        self.playback = Playback(audio_format)
        self.earliest_at = self.latest_at = math.inf
        """The next piece is sent between these two times."""
        self.is_held = False
        """Nothing is sent."""
        self.is_paused = False
        """The client is to pause its player too."""

    @property
    def played_ms(self) -> float:
        return self.playback.played_ms(self._context.now)

    @property
    def unplayed_ms(self) -> float:
        return self.playback.generated_ms - self.playback.played_ms(self._context.now)

    def hold(self, contested: bool) -> bool:
        """Hold the audio during a barge-in, or while the link is down. Return True on a change."""
        context = self._context
        held = contested or not context.link_up
        paused = contested and context.client_can_pause and self.playback.sent_ms > 0
        if held == self.is_held and paused == self.is_paused:
            return False
        if paused != self.is_paused:
            (self._speaker.pause if paused else self._speaker.resume)(context.now)
        self.is_held, self.is_paused = held, paused
        self.playback.set_frozen(held and context.client_can_pause, context.now)
        return True

    def release(self) -> Piece:
        """Take the audio that is due, which the response must send."""
        context, playback = self._context, self.playback
        is_first = not playback.sent_ms
        piece = playback.release(context.now, context.config.playback.lead_ms)
        if piece.audio:
            if is_first:
                self._speaker.begin(self._format)
                if context.client_acks:  # so that a link which is already dead holds this one too
                    self.acknowledge(0)
            text = "".join([word.text for word in piece.words]) if piece.words else ""
            played_by = context.now + (playback.sent_ms - playback.played_ms(context.now)) / 1000
            self._speaker.add(piece.audio, text, context.now, played_by)
        return piece

    def acknowledge(self, played_ms: int) -> None:
        now = self._context.now
        self.playback.acknowledge(played_ms, now, now + self._context.config.server.resume_grace_s)
        self.schedule(by=self.latest_at)

    def schedule(self, by: float) -> None:
        """Send the next piece after one frame's time, or `by` then if that is sooner."""
        next_at = self._context.now + self._context.config.playback.frame_ms / 1000
        self.earliest_at = min(self.earliest_at, by, next_at - LEEWAY_S)
        self.latest_at = min(by, next_at + LEEWAY_S)

    def unschedule(self) -> None:
        self.earliest_at = self.latest_at = math.inf

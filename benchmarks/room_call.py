"""A call through the real core in virtual time, with the real detector, in a room or on a line."""

from functools import cache

import numpy as np

from duplex.audio.formats import AudioFormat, from_pcm16, to_pcm16
from duplex.pipeline.chunks import End
from duplex.session import events
from duplex.stage import payloads
from duplex_stages.vad.silero import SileroConfig, SileroStage, SileroState
from tests.session.rig import Rig
from tests.stages.jobs import transcribed

RATE_HZ = payloads.LISTEN_RATE_HZ
STEP = RATE_HZ // 50
NOISE = 10 ** (-60 / 20)
FORMAT = {"encoding": "pcm16", "rate_hz": RATE_HZ}


@cache
def silero():
    return SileroStage(SileroConfig(kind="silero"))


def at_level(samples, dbfs):
    """Scale a clip so that its speech, without the pauses, has this level."""
    powers = np.square(samples[: len(samples) // 512 * 512]).reshape(-1, 512).mean(axis=1)
    active = powers[powers > powers.max() / 300].mean()
    return (samples * np.sqrt(10 ** (dbfs / 10) / active)).astype(np.float32)


def impulse_response(reverb_s, seed=0):
    """A phone's band, after a room whose reverberation is as strong as the direct sound."""
    time = np.arange(max(1, int(reverb_s * RATE_HZ))) / RATE_HZ
    room = np.random.default_rng(seed).normal(size=len(time)) * 1e-3 ** (time / (reverb_s or 1))
    room /= np.linalg.norm(room)
    room[0] = 1
    taps = np.arange(-48, 49) / RATE_HZ
    band = (6800 * np.sinc(6800 * taps) - 600 * np.sinc(600 * taps)) * np.hanning(97) / RATE_HZ
    return np.convolve(room / np.linalg.norm(room), band).astype(np.float32)


class Line:
    """This gives back what is played, later and quieter, through a room and G.711."""

    def __init__(self, delay_s, loss_db, reverb_s):
        self._response = impulse_response(reverb_s) * 10 ** (-loss_db / 20)
        self._random = np.random.default_rng(0)
        self._delay = round(delay_s * RATE_HZ)
        self._coming = np.zeros(self._delay + len(self._response) + STEP, np.float32)
        self._spectrum = np.fft.rfft(self._response, 16384)

    def carry(self, played, near):
        size = len(self._response) + STEP
        if played.any():
            echo = np.fft.irfft(np.fft.rfft(played, 16384) * self._spectrum)
            self._coming[self._delay :] += echo[:size]
        heard, self._coming = self._coming[:STEP], np.pad(self._coming[STEP:], (0, STEP))
        g711 = AudioFormat("pcmu", RATE_HZ)
        return g711.decode(g711.encode(heard + near + self._random.normal(0, NOISE, STEP)))


class RoomCall(Rig):
    """The agent says `replies` in turn.

    Unless a `recogniser` stage is given, one finds words in anything, which is the worst case.
    """

    def __init__(
        self, replies, *, line=None, background=None, process=None, recogniser=None, **options
    ):
        self._recogniser = recogniser
        self._replies, self._line, self._process = replies, line, process
        self.background = np.zeros(STEP, np.float32) if background is None else background
        self._ears, self._sent = {}, 0
        super().__init__(**options)
        self.configure(input_format=FORMAT, output_format=FORMAT, turn_detection="silence")

    def say(self, samples):
        samples = np.pad(samples, (0, -len(samples) % STEP))
        for near in samples.reshape(-1, STEP):
            self.wait(STEP / RATE_HZ)
            played = from_pcm16(self._player.read(2 * STEP))
            heard = near + self.background.take(self._sent + np.arange(STEP), mode="wrap")
            self._sent += STEP
            if self._line:
                heard = self._line.carry(played, heard)
            if self._process:
                heard = self._process(heard, played)
            self.send(events.AppendAudio(to_pcm16(heard)))

    def listen(self, max_s, until=None):
        """Say nothing for so long, or until there is a new event of the kind `until`."""
        seen = len(self.events)
        for _ in range(round(max_s * RATE_HZ / STEP)):
            self.say(np.zeros(STEP, np.float32))
            if until and any(isinstance(event, until) for event in self.events[seen:]):
                return True
            seen = len(self.events)
        return False

    def count(self, kind):
        return len(self.all(kind))

    def _outputs(self, job, payload):
        match payload:
            case payloads.Audio(pcm):
                ear = self._ears.setdefault(job, SileroState())
                ear.pcm += pcm
                [heard] = silero().listen([ear], ear.frames) if ear.frames else [[]]
                return [payloads.Activity(512, heard)] if heard else []
            case payloads.Utterance() if self._recogniser:
                return [transcribed(self._recogniser, payload), End()]
            case payloads.Utterance():
                return [payloads.Transcript("Stop, I have another question."), End()]
            case payloads.Prompt() if payload.max_tokens != 0:
                samples = self._replies[self.count(events.ResponseEnded) % len(self._replies)]
                word = payloads.Word("Well.", 0, len(samples))
                speech = payloads.Speech(to_pcm16(samples), RATE_HZ, [word])
                return [speech, payloads.Usage(), End()]
        return super()._outputs(job, payload)

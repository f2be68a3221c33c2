"""A model that leads, and speaks the language of `tones`: it answers whatever ends in a pause."""

from collections import deque

import numpy as np

from duplex import BatchStage
from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.stage import payloads
from duplex.stage.contract import Lead
from tests.support import tones
from tests.support.pictures import colour_of

LEAD = Lead(rate_hz=24000, tick_ms=80)
_FRAME = 1920
_WORD_TICKS = 3
_PAUSE_TICKS = 3


class Parrot:
    """It begins by saying its instructions, if they are in its language. "crash" makes it raise."""

    def __init__(self):
        self._heard, self._pause = [], 0
        self._to_say = deque()

    def answer(self, payload):
        match payload:
            case payloads.Briefing(instructions, voice):
                if set(instructions.split()) <= set(tones.WORDS):
                    self._say(instructions)
                if voice.clip:
                    self._say(tones.hear(from_pcm16(voice.clip)))
                return [payloads.Briefed()]
            case payloads.Picture(image):
                self._say(colour_of(image))
                return []
            case payloads.Hush():
                self._to_say.clear()
                return []
            case payloads.Sound(pcm):
                assert len(pcm) == 2 * _FRAME
                self._listen(from_pcm16(pcm))
                pcm, text = self._to_say.popleft() if self._to_say else (bytes(2 * _FRAME), "")
                return [payloads.Beat(pcm, LEAD.rate_hz, text)]

    def _listen(self, samples):
        if np.abs(samples).max() > 0.01:
            self._heard.append(samples)
            self._pause = 0
        elif self._heard and (pause := self._pause + 1) < _PAUSE_TICKS:
            self._pause = pause
        elif self._heard:
            asked, self._heard = tones.hear(np.concatenate(self._heard)), []
            if asked == "crash":
                raise RuntimeError("as asked")
            if not self._to_say:
                self._say(tones.answer([payloads.Message("user", asked)]))

    def _say(self, text):
        for word in text.split():
            frames = tones.speak(word, word_ms=_WORD_TICKS * LEAD.tick_ms).reshape(-1, _FRAME)
            self._to_say += [(to_pcm16(f), "" if i else f" {word}") for i, f in enumerate(frames)]


class Leader(BatchStage):
    takes = (payloads.Briefing, payloads.Sound, payloads.Hush)
    gives = (payloads.Briefed, payloads.Beat)
    lead = LEAD
    clones = True

    def open(self, job):
        return Parrot()

    def step(self, jobs):
        for job in jobs:
            try:
                for output in job.state.answer(job.inbox.popleft()):
                    job.emit(output)
            except RuntimeError as error:
                job.fail(str(error))


class SeeingLeader(Leader):
    takes = (*Leader.takes, payloads.Picture)
    sees = True

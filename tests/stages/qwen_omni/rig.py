"""This steps Qwen3-Omni's three stages by hand, with no pipeline between them."""

from collections import deque

import numpy as np
from PIL import Image

from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.stage.payloads import AudioPart, Speech
from duplex.stage.pictures import read_picture
from duplex_stages.qwen_omni.code2wav import Code2WavStage
from duplex_stages.qwen_omni.talker.stage import TalkerStage
from duplex_stages.qwen_omni.thinker.stage import ThinkerStage
from duplex_stages.qwen_speech.payloads import Frame
from tests.support.pictures import saved


def load(kind, model=None, **keys):
    source = {"model": str(model)} if model else {"random_weights_seed": 0}
    return kind(kind.Config(kind="", threads=1, **source | keys))


def load_all(model=None, thinker=(), talker=(), **shared):
    own = {ThinkerStage: thinker, TalkerStage: talker, Code2WavStage: ()}
    return [load(kind, model, **shared | dict(keys)) for kind, keys in own.items()]


def clip(seconds, seed=0, quiet_end=0):
    """Noise that swells and fades, so that no two frames are alike."""
    at = np.arange(round(seconds * 16000))
    samples = np.random.default_rng(seed).normal(0, 0.1, len(at)) * np.sin(at / 700 + seed) ** 4
    samples[len(at) - quiet_end :] = 0
    return AudioPart.of(to_pcm16(samples.astype(np.float32)))


def picture(width, height, seed=0, detail="auto"):
    pixels = np.random.default_rng(seed).integers(256, size=(6, 9, 3), dtype=np.uint8)
    return read_picture(saved(Image.fromarray(pixels).resize((width, height)), "PNG"), detail)


class Call:
    """A `Call` is one job, on its way through the stages."""

    def __init__(self, stages, payload, seed=0, session=0):
        self.given, self.error = [], None
        self.jobs = [_Job(self, stage, seed, session) for stage in stages]
        self.jobs[0].receive(payload)
        self.jobs[0].input_ended = True

    def of(self, kind):
        return [payload for payload in self.given if isinstance(payload, kind)]

    @property
    def codes(self):
        return [frame.codes for frame in self.of(Frame) if frame.codes]

    @property
    def sound(self):
        return from_pcm16(b"".join(speech.pcm for speech in self.of(Speech)))

    @property
    def words(self):
        return [word for speech in self.of(Speech) for word in speech.words]

    @property
    def reason(self):
        """Why the last stage that it reached has ended."""
        return [job.reason for job in self.jobs if job.reason][-1]

    def cancel(self):
        for job in self.jobs:
            job.close()


class _Job:
    def __init__(self, call, stage, seed, session):
        self.call, self.stage, self.seed, self.session = call, stage, seed, session
        self.inbox, self.input_ended, self.input_reason = deque(), False, "complete"
        self.is_open, self.reason = False, None

    def receive(self, payload):
        self.inbox.append(payload)
        if not self.is_open:
            self.state, self.is_open = self.stage.open(self), True

    def emit(self, payload):
        self.call.given.append(payload)
        for later in self._next:
            if isinstance(payload, later.stage.takes):
                later.receive(payload)

    def finish(self, reason=None):
        self.reason = reason or self.input_reason
        for later in self._next:
            later.input_ended, later.input_reason = True, self.reason

    def fail(self, message):
        self.call.error = message

    def close(self):
        if self.is_open:
            self.is_open = False
            self.stage.close(self)

    @property
    def _next(self):
        return self.call.jobs[self.call.jobs.index(self) + 1 :][:1]


def step(calls, only=None):
    """Step each stage once, or only the one at an index. Return whether any had work."""
    had_work = False
    for index, jobs in enumerate(zip(*(call.jobs for call in calls), strict=True)):
        ready = [job for job in jobs if job.is_open and job.stage.is_ready(job)]
        if ready and only in (None, index):
            had_work = True
            ready[0].stage.step(ready)
        for job in ready:
            if job.call.error:
                job.call.cancel()
            elif job.reason:
                job.close()
    return had_work


def finish(*calls):
    while step(calls):
        pass
    assert not any(job.is_open for call in calls for job in call.jobs)
    return calls


def answer(stages, payload, **options):
    [call] = finish(Call(stages, payload, **options))
    assert call.error is None
    return call

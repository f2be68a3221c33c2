"""Running the Thinker's stages without a pipeline."""

from collections import deque

import numpy as np

from duplex.audio.formats import to_pcm16
from stages.minicpmo.payloads import Thought
from stages.minicpmo.thinker.config import ThinkerConfig, TurnThinkerConfig
from stages.minicpmo.thinker_stage import ThinkerStage
from stages.minicpmo.turn_stage import TurnThinkerStage

DUMMY = {"kind": "thinker", "random_seed": 0, "threads": 1}


class Job:
    def __init__(self, stage, *payloads, session=0, seed=0):
        self.session, self.seed, self.inbox = session, seed, deque(payloads)
        self.input_ended, self.given, self.outcome = False, [], None
        self.state = stage.open(self)

    def emit(self, payload):
        self.given.append(payload)

    def finish(self, reason=None):
        self.outcome = reason or "complete"

    def fail(self, message):
        self.outcome = message

    def of(self, kind):
        return [payload for payload in self.given if isinstance(payload, kind)]

    @property
    def thoughts(self):
        return self.of(Thought)


def thinker(**keys):
    return ThinkerStage(ThinkerConfig(**DUMMY | keys))


def turn_thinker(**keys):
    return TurnThinkerStage(TurnThinkerConfig(**DUMMY | keys))


def run(stage, *jobs, until=lambda: False):
    while not until() and (ready := [j for j in jobs if not j.outcome and stage.is_ready(j)]):
        stage.step(ready)
        for job in ready:
            if job.outcome:
                stage.close(job)


def noise(seconds, seed=0, rate_hz=16000):
    samples = np.random.default_rng(seed).normal(0, 0.1, round(seconds * rate_hz))
    return to_pcm16(samples.astype(np.float32))


def hidden(thought):
    return np.frombuffer(thought.hidden, thought.dtype).reshape(thought.shape)


def assert_same_thoughts(ours, theirs, atol=1e-4):
    for one, other in zip(ours, theirs, strict=True):
        assert (one.place, one.tokens, one.text) == (other.place, other.tokens, other.text)
        np.testing.assert_allclose(hidden(one), hidden(other), atol=atol)


def record_reading(stage):
    """Returns a list that gets, for each pass, what each row read."""
    passes, embed = [], stage._mind._embed

    def recording(chunks):
        passes.append([list(chunk) for chunk in chunks.values()])
        return embed(chunks)

    stage._mind._embed = recording
    return passes

"""Driving any stage by hand, and what a `TalkerStage` takes."""

import math
import time
from collections import deque

import torch

from duplex.stage.payloads import Sampling, Voice
from duplex_stages.minicpmo.payloads import Cast, Codes, Place, Thought
from duplex_stages.minicpmo.talker.config import TalkerConfig
from duplex_stages.minicpmo.talker.stage import TalkerStage


class HandJob:
    """Implements `Job`. Its `outcome` is the reason for its end, or else its error."""

    def __init__(self, stage, *payloads, seed=0, session=0):
        self.session, self.seed = session, seed
        self.inbox, self.input_ended = deque(payloads), False
        self.given, self.outcome, self.error = [], None, None
        self.state = stage.open(self)

    def emit(self, payload):
        self.given.append(payload)

    def finish(self, reason=None):
        self.outcome = reason or "complete"

    def fail(self, message):
        self.outcome = self.error = message

    def of(self, kind):
        return [payload for payload in self.given if isinstance(payload, kind)]

    @property
    def done(self):
        return self.outcome is not None

    @property
    def pieces(self):
        return self.of(Codes)

    @property
    def codes(self):
        return [code for piece in self.pieces for code in piece.codes]


def talker(model=None, **keys):
    source = {"model": str(model)} if model else {"random_weights_seed": 0}
    return TalkerStage(TalkerConfig(kind="minicpmo-talker", threads=1, **source | keys))


def cast(*, is_duplex=True, **sampling):
    return Cast(Voice(), Sampling(**sampling), is_duplex)


def thought(count, *, seed=0, width=64, epoch=0, turn=0, unit=True, last=False):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(256, (count,), generator=generator).tolist()
    hidden = torch.randn(count, width, generator=generator).numpy().tobytes()
    place = Place(epoch, turn, unit, last)
    return Thought(place, f"text {seed}" * bool(count), tokens, "float32", (count, width), hidden)


def run(stage, *jobs, until=lambda: False):
    while not until():
        if not (ready := [job for job in jobs if not job.done and stage.is_ready(job)]):
            if (wake_at := stage.wake_at()) == math.inf:
                break
            time.sleep(max(0, wake_at - time.monotonic()))
            continue
        stage.step(ready)
        for job in ready:
            if job.done:
                stage.close(job)
    return jobs

"""A user's own stages, one of which has whatever fault its config names."""

import os
import random
import signal

import numpy as np
from msgspec.structs import replace

from duplex import (
    BatchStage,
    BatchStageConfig,
    Footprint,
    StageError,
    StreamStage,
    is_eager,
    payloads,
)
from duplex.audio.formats import to_pcm16


class Pitch(payloads.Payload, frozen=True):
    hz: float


class Composer(StreamStage):
    takes, gives = (payloads.Say,), (Pitch,)

    async def serve(self, inputs, seed):
        async for say in inputs:
            yield Pitch(100.0 + sum(say.text.encode()) % 500)


class SingerConfig(BatchStageConfig, frozen=True, kw_only=True):
    fault: str = ""
    size_bytes: int = 0
    password: str = ""

    def with_random_weights(self, folder):
        return replace(self, size_bytes=10**15 if self.fault == "size" else 1)

    def footprint(self):
        return Footprint("cpu", self.size_bytes)

    def captures_graphs(self):
        return self.fault in ("", "graphs")

    def tolerance(self):
        return 0.25

    def has_fixed_shapes(self):
        return self.fault != "rounding"


class Singer(BatchStage):
    Config = SingerConfig
    takes, gives = (Pitch,), (payloads.Speech,)

    def __init__(self, config):
        self.fault = config.fault
        print("logging in with", config.password)
        match self.fault:
            case "library":
                import a_library_that_is_absent  # noqa: F401
            case "gated":
                raise StageError(f"the model is gated, and {config.password} does not open it")

    def open(self, job):
        return None

    def step(self, jobs):
        if self.fault == "crash" and len(jobs) > 1:
            os.kill(os.getpid(), signal.SIGKILL)
        hz = 0
        for job in jobs:
            if not job.inbox:
                job.finish()
                continue
            level = 0.3 + hz / 20_000 * (self.fault in ("faint-leak", "rounding"))
            hz = job.inbox.popleft().hz + hz * (self.fault == "leak")
            hz += 50 * (self.fault == "graphs" and not is_eager())
            hz += 500 * random.random() * (self.fault == "unseeded")
            sound = level * np.sin(np.arange(8000, dtype=np.float32) * 2 * np.pi * hz / 16000)
            job.emit(payloads.Speech(to_pcm16(sound), 16000, []))

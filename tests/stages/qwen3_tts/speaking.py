"""These run Qwen3-TTS's two stages without a pipeline."""

import numpy as np

from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.config.errors import convert
from duplex.stage.payloads import Say, Voice
from duplex_stages.qwen_speech.payloads import Frame
from duplex_stages.tts.qwen3.codec_stage import Qwen3CodecStage
from duplex_stages.tts.qwen3.config import Qwen3CodecConfig, Qwen3TalkerConfig
from duplex_stages.tts.qwen3.stage import Qwen3TalkerStage
from tests.stages.jobs import FakeJob
from tests.support import tones

GREEDY = {"sampling": {"temperature": 0}, "subtalker_sampling": {"temperature": 0}}
CLIP = to_pcm16(tones.speak("red green blue please"))
TRANSCRIPT = "Red, green, blue, please."


def talker_config(**keys):
    weights = {} if "model" in keys else {"random_weights_seed": 0}
    table = {"kind": "qwen3-tts-talker", "threads": 1} | weights | keys
    return convert(table, Qwen3TalkerConfig, "stages.tts")


def talker(**keys):
    return Qwen3TalkerStage(talker_config(**keys))


def codec(**keys):
    weights = {} if "model" in keys else {"random_weights_seed": 0}
    table = {"kind": "qwen3-tts-codec", "threads": 1} | weights | keys
    return Qwen3CodecStage(convert(table, Qwen3CodecConfig, "stages.codec"))


class Job(FakeJob):
    """It is opened at once, and notes how it ended."""

    def __init__(self, stage, *payloads, seed=0, is_whole=True):
        super().__init__(payloads, seed)
        self.input_ended, self.reason, self.failure = is_whole, None, None
        self.state = stage.open(self)

    def finish(self, reason=None):
        self.done, self.reason = True, reason

    def fail(self, message):
        self.done, self.failure = True, message

    @property
    def codes(self):
        return [each.codes for each in self.outputs if isinstance(each, Frame) and each.codes]

    @property
    def text(self):
        return "".join(word.text for each in self.outputs for word in getattr(each, "words", ()))

    @property
    def sound(self):
        return from_pcm16(b"".join(each.pcm for each in self.outputs))


def advance(stage, *jobs, steps=np.inf):
    """Step the jobs until none can go on, or for that many steps."""
    while steps > 0:
        if ready := [job for job in jobs if not job.done and stage.is_ready(job)]:
            stage.step(ready)
            for job in (job for job in ready if job.done):
                stage.close(job)
            steps -= 1
        elif cloning := [
            j for j in jobs if not j.done and stage.wake_at() < np.inf and j.state.cloned
        ]:
            cloning[0].state.cloned.features.exception(timeout=60)
        elif not any(not job.done and stage.is_ready(job) for job in jobs):
            return


def said(stage, text, voice=None, seed=0):
    advance(stage, job := Job(stage, Say(text, voice or Voice()), seed=seed))
    assert job.done
    return job


def voiced(stage, payloads):
    advance(stage, job := Job(stage, *payloads))
    assert job.done
    return job

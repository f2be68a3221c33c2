"""Running the Thinker's stages without a pipeline."""

import numpy as np
from PIL import Image

from duplex.audio.formats import to_pcm16
from duplex.stage.pictures import read_picture
from duplex_stages.minicpmo.payloads import Thought
from duplex_stages.minicpmo.thinker.config import ThinkerConfig, TurnThinkerConfig
from duplex_stages.minicpmo.thinker.stage import ThinkerStage
from duplex_stages.minicpmo.thinker.turn_stage import TurnThinkerStage
from tests.stages.minicpmo.talking import HandJob
from tests.support.pictures import saved

DUMMY = {"kind": "thinker", "random_weights_seed": 0, "threads": 1}


class Job(HandJob):
    @property
    def thoughts(self):
        return self.of(Thought)


def thinker(**keys):
    return ThinkerStage(ThinkerConfig(**DUMMY | keys))


def turn_thinker(**keys):
    return TurnThinkerStage(TurnThinkerConfig(**DUMMY | keys))


def noise(seconds, seed=0, rate_hz=16000):
    samples = np.random.default_rng(seed).normal(0, 0.1, round(seconds * rate_hz))
    return to_pcm16(samples.astype(np.float32))


def photo(width, height, seed=0, detail="auto"):
    """Random patches of colour, so that no two parts of it are alike."""
    patches = np.random.default_rng(seed).integers(256, size=(24, 24, 3), dtype=np.uint8)
    return read_picture(saved(Image.fromarray(patches).resize((width, height))), detail)


def hidden(thought):
    return np.frombuffer(thought.hidden, thought.dtype).reshape(thought.shape)


def assert_same_thoughts(ours, theirs, atol=1e-4):
    for one, other in zip(ours, theirs, strict=True):
        assert (one.place, one.tokens, one.text) == (other.place, other.tokens, other.text)
        np.testing.assert_allclose(hidden(one), hidden(other), atol=atol)


def record_reading(stage):
    """Returns a list that gets, for each pass, what each row read."""
    passes, embed = [], stage._thinker._embed

    def recording(chunks):
        passes.append([list(chunk) for chunk in chunks.values()])
        return embed(chunks)

    stage._thinker._embed = recording
    return passes

"""The tests of the `whisper` stage share its config and their ways to make an utterance."""

import numpy as np
import pytest

from duplex import load_config
from duplex.audio.files import read_audio
from duplex.audio.formats import to_pcm16
from duplex.stage.payloads import Utterance
from tests.support import people


def config(**keys):
    keys = {f"stages.asr.{key}": value for key, value in ({"threads": 1} | keys).items()}
    return load_config("cpu", keys).stages["asr"]


def utterance(samples, **fields):
    return Utterance(to_pcm16(np.pad(samples, (4800, 1024))), **fields)


def recorded(folder, kind):
    if not (rows := [row for row in people.rows(folder) if row["kind"] == kind]):
        pytest.skip("needs the recordings of real people")
    return [(read_audio(row["path"], 16000), row["transcript"]) for row in rows]

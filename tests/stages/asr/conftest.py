import pytest

from duplex_stages.asr.whisper.stage import WhisperStage
from tests.stages.asr.whisper_stage import config


@pytest.fixture(scope="package")
def asr():
    return WhisperStage(config())

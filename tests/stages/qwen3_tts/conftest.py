import pytest

from duplex.audio.files import write_wav
from duplex.audio.formats import from_pcm16
from tests.stages.qwen3_tts import speaking


@pytest.fixture(scope="session")
def clip_file(tmp_path_factory):
    write_wav(
        path := tmp_path_factory.mktemp("voice") / "clip.wav", from_pcm16(speaking.CLIP), 24000
    )
    return str(path)


@pytest.fixture(scope="session")
def talker():
    return speaking.talker()


@pytest.fixture(scope="session")
def cloner(clip_file):
    return speaking.talker(task_type="Base", voices={"ada": {"clip": clip_file}}, max_voices=2)


@pytest.fixture(scope="session")
def codec():
    return speaking.codec()

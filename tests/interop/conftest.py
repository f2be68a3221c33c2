"""These tests run in the clients' environment, and start the server from the project's."""

import logging
import subprocess
from pathlib import Path

import pytest

from tests.interop.offline import offline
from tests.interop.relay import relaying
from tests.support.serving import ROOT, SCRIPTED, serving

SERVER_PYTHON = ROOT / ".venv" / "bin" / "python"
DUPLEX = (SERVER_PYTHON, "-m", "duplex")


def pytest_ignore_collect(config):
    """The project's own pytest, which has none of the clients, passes this folder by."""
    return config.rootpath != Path(__file__).parent or None


@pytest.fixture(scope="session")
def real_server():
    with serving("--set=server.seed=1", command=DUPLEX) as server:
        yield server


@pytest.fixture(scope="session")
def scripted_server():
    with serving(*SCRIPTED, command=DUPLEX) as server:
        yield server


@pytest.fixture(scope="session")
def seeing_server():
    seeing = "--set=stages.llm.kind=tests.support.scripted:SeeingLlm"
    with serving(*SCRIPTED, seeing, "--set=turns.max_new_pictures=1", command=DUPLEX) as server:
        yield server


@pytest.fixture(scope="session")
def leading_server():
    with serving("--config=personaplex-dummy", command=DUPLEX) as server:
        yield server


@pytest.fixture(scope="session")
def question(tmp_path_factory):
    """Synthesised speech that asks for the capital of Japan."""
    path = tmp_path_factory.mktemp("speech") / "question.pcm"
    command = [SERVER_PYTHON, "-m", "tests.interop.synthesise", "What is the capital of Japan?"]
    subprocess.run([*command, path], cwd=ROOT, check=True)
    return path.read_bytes()


@pytest.fixture
async def real(real_server):
    """The way to the default config, with real models."""
    with offline():
        async with relaying(real_server.address) as relay:
            yield relay


@pytest.fixture
async def scripted(scripted_server):
    """The way to stages that speak in tones and call tools on cue."""
    with offline():
        async with relaying(scripted_server.address) as relay:
            yield relay


@pytest.fixture(autouse=True)
def _no_client_logs_an_error(caplog):
    yield
    records = [record for when in ("call", "teardown") for record in caplog.get_records(when)]
    assert not [record.getMessage() for record in records if record.levelno >= logging.ERROR]

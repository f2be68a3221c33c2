import pytest

from tests.support.serving import ROOT, serving
from tests.support.webrtc import require_loopback_only


@pytest.fixture(scope="session", autouse=True)
def _loopback_only():
    require_loopback_only()


@pytest.fixture(scope="session")
def server():
    with serving("--config", ROOT / "tests/webrtc/server.toml") as server:
        yield server
        assert [line for line in server.log if line["level"] == "error"] == []

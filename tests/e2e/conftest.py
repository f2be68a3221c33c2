import pytest

from tests.support.serving import serving


@pytest.fixture(scope="session")
def server():
    """The default config, with real models."""
    with serving("--set", "server.seed=1", "--set", "server.min_headroom=0") as server:
        yield server

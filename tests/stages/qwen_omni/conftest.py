import pytest

from tests.stages.qwen_omni import rig


@pytest.fixture(scope="session")
def stages():
    return rig.load_all()

import pytest

from duplex.config.schema import ServerConfig
from duplex.gateway.processes.count import count_gateways


@pytest.mark.parametrize(
    ("cores", "keys", "gateways"),
    [
        (0.5, {"max_sessions": 1000}, 1),
        (2, {"max_sessions": 1000}, 1),
        (8, {"max_sessions": 1000}, 4),
        (64, {"max_sessions": 16}, 1),
        (64, {"max_sessions": 100}, 4),
        (256, {"max_sessions": 10_000}, 16),
        (2, {"gateways": 3}, 3),
    ],
)
def test_the_default_follows_the_cores_and_the_places(cores, keys, gateways):
    assert count_gateways(ServerConfig(**keys), cores) == gateways

"""By default the number of gateways follows from the cores that the server may really use."""

import math

from duplex.config.schema import ServerConfig

_CORES_PER_GATEWAY = 2  # the stages need the rest
_PLACES_PER_GATEWAY = 32  # fewer are not worth the memory of another process
_MAX_BY_DEFAULT = 16


def count_gateways(server: ServerConfig, cores: float) -> int:
    by_places = math.ceil(server.max_sessions / _PLACES_PER_GATEWAY)
    by_default = max(1, min(int(cores / _CORES_PER_GATEWAY), by_places, _MAX_BY_DEFAULT))
    return server.gateways or by_default

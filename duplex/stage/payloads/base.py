"""Every payload is a frozen struct that travels under the name of its class."""

import msgspec


class Payload(msgspec.Struct, tag=True, array_like=True, frozen=True):
    """A `Payload` is anything that a stage takes or gives. Names must differ in a pipeline."""

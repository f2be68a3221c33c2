"""What a stage takes and gives."""

from duplex.pipeline.payloads import *  # noqa: F403

"""A self-hosted server for spoken conversation in which both sides can talk at once.

What this module exports is the public API. Everything else may change.
"""

from duplex.client import Call, CallError, connect
from duplex.gateway.app import create_app
from duplex.pipeline import payloads
from duplex.pipeline.config import Config
from duplex.pipeline.config_file import load_config
from duplex.pipeline.schema import ConfigError
from duplex.pipeline.stage import (
    BatchStage,
    BatchStageConfig,
    Job,
    Lead,
    StageConfig,
    StageError,
    StreamStage,
)
from duplex.session import events

__all__ = [
    "BatchStage",
    "BatchStageConfig",
    "Call",
    "CallError",
    "Config",
    "ConfigError",
    "Job",
    "Lead",
    "StageConfig",
    "StageError",
    "StreamStage",
    "connect",
    "create_app",
    "events",
    "load_config",
    "payloads",
]

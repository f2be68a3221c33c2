"""Duplex is a self-hosted server for spoken conversation in which both sides can talk at once.

What this module exports is the public API. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from duplex import events, payloads
from duplex.config.errors import ConfigError
from duplex.config.loading import load_config
from duplex.config.schema import Config
from duplex.stage.checking import Footprint, Sample
from duplex.stage.contract import (
    BatchStage,
    BatchStageConfig,
    ContextError,
    InputError,
    Job,
    Lead,
    StageConfig,
    StageError,
    StreamStage,
)
from duplex.stage.eager import is_eager
from duplex.tools.handler import ToolError

if TYPE_CHECKING:
    from duplex.client.call import Call, CallError, connect
    from duplex.cluster.application import create_ray_app
    from duplex.gateway.app import create_app
    from duplex.stage.pictures import decode_picture
else:
    # Every stage's process imports this package, and starts sooner without these.
    _LATE = {
        "Call": "client.call",
        "CallError": "client.call",
        "connect": "client.call",
        "create_app": "gateway.app",
        "create_ray_app": "cluster.application",
        "decode_picture": "stage.pictures",
    }

    def __getattr__(name):
        if name not in _LATE:
            raise AttributeError(f"module 'duplex' has no attribute {name!r}")
        return getattr(import_module(f"duplex.{_LATE[name]}"), name)


__all__ = [
    "BatchStage",
    "BatchStageConfig",
    "Call",
    "CallError",
    "Config",
    "ConfigError",
    "ContextError",
    "Footprint",
    "InputError",
    "Job",
    "Lead",
    "Sample",
    "StageConfig",
    "StageError",
    "StreamStage",
    "ToolError",
    "connect",
    "create_app",
    "create_ray_app",
    "decode_picture",
    "events",
    "is_eager",
    "load_config",
    "payloads",
]

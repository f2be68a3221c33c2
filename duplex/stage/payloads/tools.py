"""These types offer a tool to a model, and carry its call and its result."""

from typing import Annotated, Any

import msgspec

from duplex.stage.payloads.base import Payload


class Tool(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `Tool` is a function that the client offers. `parameters` is a JSON Schema."""

    name: Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
    description: str = ""
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            msgspec.msgpack.encode(self.parameters)
        except (OverflowError, RecursionError) as error:
            raise ValueError(f"the parameters cannot be passed to a model: {error}") from None


class ToolCall(Payload, frozen=True):
    """A `ToolCall` is a whole call, with its arguments as one JSON object.

    Later prompts bring it back as it was given, with an `id` from the session if it had none.
    """

    name: str
    arguments: str
    id: str = ""
    extra: str = ""
    """Whatever else the model wants to see again with the call, such as a signature."""


class ToolRequest(Payload, frozen=True):
    """A `ToolRequest` asks for one run of an agent's tool, with the values of its call."""

    agent: str
    name: str
    arguments: str
    values: dict[str, str]


class ToolResult(Payload, frozen=True):
    """A `ToolResult` is what the model is told of a tool's run."""

    text: str
    failed: bool = False

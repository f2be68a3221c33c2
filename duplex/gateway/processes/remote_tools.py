"""Tools run in the supervisor, so that each MCP server is started once and has one client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import Any

from duplex.ipc.streams import Door, Stream
from duplex.pipeline.chunks import Failed
from duplex.pipeline.host.local import serve_locally
from duplex.stage.contract import StageError, StreamStage
from duplex.stage.payloads import ToolRequest, ToolResult

_ANSWER_S = 10


class RemoteTools(StreamStage):
    """`RemoteTools` is the tool stage as a gateway sees it. Closing a stream cancels its tool."""

    takes = (ToolRequest,)
    gives = (ToolResult,)

    def __init__(self, door: Door) -> None:
        self._door = door

    async def serve(self, inputs: AsyncIterator[Any], seed: int) -> AsyncGenerator[ToolResult]:
        async with self._door.knock(_ANSWER_S) as stream:
            await stream.send(await anext(inputs))
            outcome = await stream.receive()
        if isinstance(outcome, Failed):
            raise StageError(outcome.message)
        yield outcome


async def serve_tool(stage: StreamStage, stream: Stream) -> None:
    """Run the tool that a gateway asks for, for as long as that gateway wants its result."""
    request = await stream.receive()
    running = asyncio.create_task(serve_locally(stage, request, stream.send_now))
    try:
        with suppress(OSError):
            await stream.receive()
    finally:
        running.cancel()

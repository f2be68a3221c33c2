"""The tool stage runs in the server's own process, where a mounted app's functions are."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import httpx
import msgspec
import structlog

from duplex.config.agents import HANG_UP, TRANSFER
from duplex.config.errors import ConfigError
from duplex.config.schema import Agent, Config, check_tools
from duplex.stage.contract import StreamStage
from duplex.stage.extras import install_advice
from duplex.stage.payloads import Tool, ToolRequest, ToolResult
from duplex.tools.functions import Functions, function_handler
from duplex.tools.handler import MAX_RESULT_BYTES, ServedTool, ToolError, headers_from_env
from duplex.tools.http import http_handler, open_client


class ToolStage(StreamStage):
    """The `ToolStage` runs a tool once for each request, and gives its failure as a result."""

    takes = (ToolRequest,)
    gives = (ToolResult,)

    def __init__(self, tools: Mapping[str, Mapping[str, ServedTool]]) -> None:
        """`tools` has each agent's, by their names."""
        self._tools = tools

    def definitions(self, agent: str) -> tuple[Tool, ...]:
        return tuple(tool.definition for tool in self._tools[agent].values())

    async def serve(self, inputs: AsyncIterator[Any], seed: int) -> AsyncGenerator[ToolResult]:
        request: ToolRequest = await anext(inputs)
        tool = self._tools[request.agent][request.name]
        log = structlog.get_logger(session=request.values["session"], tool=request.name)
        try:
            async with asyncio.timeout(tool.timeout_s):
                text = await tool.handler(_arguments(request, tool.definition), request.values)
            result = ToolResult(_shortened(text or "Done."))
        except TimeoutError:
            log.warning("tool timed out", timeout_s=tool.timeout_s)
            cause = f"It gave no answer in {tool.timeout_s:g} s, so it is not known if it worked."
            result = ToolResult(cause, failed=True)
        except ToolError as error:
            # What a service says may quote the caller, and so stays out of the log.
            log.warning("tool failed", cause=repr(error.__cause__ or str(error).partition(":")[0]))
            result = ToolResult(_shortened(str(error)), failed=True)
        except Exception:
            log.exception("tool crashed")
            result = ToolResult("It met an error, so it is not known if it worked.", failed=True)
        yield result


@asynccontextmanager
async def open_tools(config: Config, functions: Functions) -> AsyncIterator[ToolStage]:
    """Get every agent's tools ready. Raises `ConfigError`."""
    declared = {
        tool.name for agent in config.agents.values() for tool in agent.tools if not tool.url
    }
    for name in functions.keys() - declared:
        raise ConfigError(f'tools: no agent declares a tool "{name}" that has no url')
    async with AsyncExitStack() as stack:
        tools: dict[str, dict[str, ServedTool]] = {}
        for name, agent in config.agents.items():
            client = await stack.enter_async_context(open_client())
            tools[name] = _declared(f"agents.{name}", agent, client, functions)
            if agent.mcp:
                await _add_mcp(f"agents.{name}", agent, tools[name], stack)
        yield ToolStage(tools)


def _declared(
    path: str, agent: Agent, client: httpx.AsyncClient, functions: Functions
) -> dict[str, ServedTool]:
    tools = {}
    for index, tool in enumerate(agent.tools):
        key = f"{path}.tools[{index}]"
        if tool.url:
            credentials = headers_from_env(tool.api_key_env, tool.headers_env, key)
            handler = http_handler(client, tool.url, credentials)
        elif tool.name in functions:
            handler = function_handler(functions[tool.name])
        else:
            raise ConfigError(f'{key}: "{tool.name}" needs a url, or a function in create_app')
        tools[tool.name] = ServedTool(tool.definition, handler, tool.timeout_s)
    return tools


async def _add_mcp(
    path: str, agent: Agent, tools: dict[str, ServedTool], stack: AsyncExitStack
) -> None:
    try:
        from duplex.tools.mcp import open_mcp
    except ImportError as error:
        advice = install_advice("mcp")
        raise ConfigError(f"{path}.mcp: needs the `mcp` extra: {advice} ({error})") from None
    built_in = [HANG_UP] * agent.hang_up + [TRANSFER] * bool(agent.transfer_to)
    for index, server in enumerate(agent.mcp):
        key = f"{path}.mcp[{index}]"
        for tool in await stack.enter_async_context(open_mcp(server, key)):
            if (name := tool.definition.name) in tools or name in built_in:
                advice = "rename one, or leave this one out of allowed_tools"
                raise ConfigError(f'{key}: the agent already has a tool "{name}": {advice}')
            tools[name] = tool
    try:
        check_tools(tuple(tool.definition for tool in tools.values()))
    except ValueError as error:
        raise ConfigError(f"{path}.mcp: {error}; choose some with allowed_tools") from None


def _arguments(request: ToolRequest, tool: Tool) -> dict[str, Any]:
    try:
        arguments = msgspec.json.decode(request.arguments or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        raise ToolError("It was not run, since its arguments must be one JSON object.") from None
    if missing := [name for name in tool.parameters.get("required", ()) if name not in arguments]:
        raise ToolError(f"It was not run, since it needs: {', '.join(missing)}")
    return arguments


def _shortened(text: str) -> str:
    if len(encoded := text.encode(errors="replace")) <= MAX_RESULT_BYTES:
        return text
    return f"{encoded[:MAX_RESULT_BYTES].decode(errors='ignore')} (The rest was too long to show.)"

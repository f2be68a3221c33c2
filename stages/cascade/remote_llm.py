"""The `openai-chat` stage: any server with OpenAI's streaming chat completions."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from typing import Annotated, Any

import httpx
import msgspec
from msgspec import Meta

from duplex.pipeline.payloads import Message, Payload, Prompt, Say, Text, ToolCall, Usage
from duplex.pipeline.stage import Count, EndReason, StageError, StreamStage
from stages.cascade.history import latest_turns
from stages.cascade.remote_calls import CallDelta, Calls, describe_call, offer_tools
from stages.cascade.remote_endpoint import Endpoint, EndpointConfig, PassingError

_DRAIN_S = 0.05


class RemoteSampling(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What is not set is left to the endpoint."""

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_tokens: Count | None = None


class OpenAIChatConfig(EndpointConfig, frozen=True, kw_only=True):
    model: str
    api_key_env: str = "DUPLEX_LLM_API_KEY"
    sampling: RemoteSampling = RemoteSampling()
    # Older turns drop out beyond this: about 3,000 tokens, which small local servers still take.
    context_chars: Count = 12_000
    # Off for a server that refuses `stream_options`.
    include_usage: bool = True

    def max_reply_tokens(self) -> int | None:
        return self.sampling.max_tokens


class _Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[CallDelta] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None

    def counted(self) -> Usage:
        cached = (self.prompt_tokens_details or _PromptDetails()).cached_tokens
        return Usage(self.prompt_tokens or 0, self.completion_tokens or 0, cached or 0)


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class OpenAIChatStage(StreamStage):
    Config = OpenAIChatConfig
    takes = (Prompt,)
    gives = (Say, Text, ToolCall, Usage)
    remote = True

    def __init__(self, config: OpenAIChatConfig) -> None:
        self._config = config
        self._endpoint = Endpoint(config, "/chat/completions", "language model")

    async def serve(
        self, inputs: AsyncIterator[Prompt], seed: int
    ) -> AsyncGenerator[Payload | EndReason]:
        prompt = await anext(inputs)
        if prompt.max_tokens == 0:
            return
        reply = self._endpoint.post(partial(self._read, prompt), json=self._body(prompt))
        async with contextlib.aclosing(reply):
            async for output in reply:
                yield output

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        config = self._config
        messages = latest_turns(prompt.messages, config.context_chars, len)
        return {
            "model": config.model,
            "messages": [_describe(message) for message in messages],
            "stream": True,
            **({"stream_options": {"include_usage": True}} if config.include_usage else {}),
            **msgspec.to_builtins(config.sampling),
            **config.extra_body,
            **offer_tools(prompt),
            **({"max_tokens": prompt.max_tokens} if prompt.max_tokens else {}),
        }

    async def _read(
        self, prompt: Prompt, response: httpx.Response
    ) -> AsyncGenerator[Payload | EndReason]:
        """Only text is passed on as it comes, so that until there is some a retry is unseen."""
        calls, usage, cut_short = Calls(prompt, self._endpoint.name), Usage(), False
        async for event in self._events(response):
            if event.usage:
                usage = event.usage.counted()
            for choice in (event.choices or [])[:1]:
                delta = choice.delta or _Delta()
                if delta.content and not prompt.must_call:
                    yield prompt.answer(delta.content)
                for piece in delta.tool_calls or ():
                    calls.add(piece)
                if choice.finish_reason == "content_filter":
                    raise StageError("the language model's content filter ended the reply")
                cut_short = cut_short or choice.finish_reason == "length"
        for call in calls.whole(cut_short=cut_short):
            yield call
        if usage != Usage():
            yield usage
        if cut_short:
            yield "length"

    async def _events(self, response: httpx.Response) -> AsyncIterator[_Event]:
        who, finished = self._endpoint.name, False
        async for data in (stream := _server_sent_data(response)):
            if data == b"[DONE]":
                # Reading on to the end keeps the connection, if the end comes at once.
                with contextlib.suppress(TimeoutError, httpx.TransportError):
                    await asyncio.wait_for(anext(stream, None), _DRAIN_S)
                return
            try:
                event = msgspec.json.decode(data, type=_Event)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise StageError(f"{who} sent what is not a chat chunk: {error}") from error
            if event.error:
                self._endpoint.log_error(str(event.error))
                raise PassingError(f"{who} reported an error")
            finished = finished or any(choice.finish_reason for choice in event.choices or ())
            yield event
        if not finished:
            raise PassingError(f"{who} ended its stream before the reply was complete")


def _describe(message: Message) -> dict[str, Any]:
    described: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.role == "tool":
        described["tool_call_id"] = message.call_id
    if message.calls:
        described["content"] = message.text or None
        described["tool_calls"] = [describe_call(call) for call in message.calls]
    return described


async def _server_sent_data(response: httpx.Response) -> AsyncIterator[bytes]:
    """Split at newlines only: `aiter_lines` also splits at characters found in JSON strings."""
    rest = b""
    async for piece in response.aiter_bytes():
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                yield data

"""The `openai-chat` stage calls any server that has OpenAI's streaming chat completions."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from typing import Annotated, Any

import httpx
import msgspec
from msgspec import Meta
from msgspec.structs import replace

from duplex.stage.contract import ContextError, Count, EndReason, StageError, StreamStage
from duplex.stage.payloads import ImagePart, Payload, Prompt, Say, Text, ToolCall, Usage
from duplex_stages.endpoint.client import Client
from duplex_stages.endpoint.config import EndpointConfig, Fallback
from duplex_stages.endpoint.errors import EndpointError, ReplyError
from duplex_stages.endpoint.failover import Failover
from duplex_stages.endpoint.http import Endpoint
from duplex_stages.llm.chat.media import MAX_SIDE, PictureSide, fewer_pictures
from duplex_stages.llm.openai import context
from duplex_stages.llm.openai.content import probe_question
from duplex_stages.llm.openai.reply import CompletionReader, NoCallError
from duplex_stages.llm.openai.request import ChatDialect, chat_alternatives, chat_body
from duplex_stages.llm.openai.stream import chat_events

# The first probe reads on, within these bounds, to see whether the reply closes a thought.
_PROBE_TOKENS, _PROBE_REPLY_S = 400, 8.0
_LATER_PROBE_TOKENS = 16
_ABOUT_PICTURES = r"image|picture|\bvision"
_OLLAMA_IDLE_S = 240.0  # it unloads a model after 300
_OLLAMA_TEMPERATURE = 0.7  # with none it uses 1, whatever the model's own is


class RemoteSampling(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """`RemoteSampling` holds the sampling keys. What is not set is left to the endpoint."""

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_tokens: Count | None = None


class OpenAIChatConfig(EndpointConfig, frozen=True, kw_only=True):
    """An `OpenAIChatConfig` holds the keys of an `openai-chat` stage."""

    api_key_env: str = "DUPLEX_LLM_API_KEY"
    sampling: RemoteSampling = RemoteSampling()
    # A limit on the history, to bound cost or for a server that truncates without saying so.
    context_chars: Count | None = None
    include_usage: bool = True
    # Whether the model is given the caller's turns as audio, and whether their pictures.
    hears: bool = False
    sees: bool = False
    # A picture with a longer side is shrunk to this many pixels.
    max_picture_side: PictureSide = MAX_SIDE

    def allows_audio(self) -> bool:
        return self.hears

    def allows_pictures(self) -> bool:
        return self.sees

    def max_reply_tokens(self) -> int | None:
        return self.sampling.max_tokens


class _ChatClient(Client[ChatDialect, Prompt, Payload | EndReason]):
    """A `_ChatClient` calls one chat endpoint, and remembers what it has found out about it."""

    alternatives = staticmethod(chat_alternatives)

    def __init__(self, config: OpenAIChatConfig, fallback: Fallback | None = None) -> None:
        endpoint = Endpoint(config, "/chat/completions", "language model", fallback)
        super().__init__(endpoint, ChatDialect())
        self._config = config
        self.server = context.Server()
        self._is_warm = False
        self._in_reasoning = self._always_in_reasoning = False

    async def probe(self, opening: Prompt) -> None:
        if not self._is_warm:
            # A caller cannot wait for a model to think. An endpoint that objects will say so.
            self.dialect = replace(self.dialect, reasoning_effort="none")
        limit = _LATER_PROBE_TOKENS if self._is_warm else _PROBE_TOKENS
        question = probe_question(hears=self._config.hears, sees=self._config.sees)
        prompt = replace(opening, messages=[*opening.messages, question], max_tokens=limit)
        try:
            try:
                await self._try_prompt(prompt)
            except ContextError:  # some servers count the room that is asked for the reply
                await self._try_prompt(replace(prompt, max_tokens=_LATER_PROBE_TOKENS))
            await self._identify()
            context.check_tokens(opening, self.server)
        except ContextError as error:
            raise StageError(
                f"the session's instructions and tools do not fit {self.endpoint.label}: {error}. "
                "Shorten them, or give the model a longer context"
            ) from None
        self._is_warm = True

    async def ask(
        self, request: Prompt, *, is_probe: bool = False
    ) -> AsyncGenerator[Payload | EndReason | None]:
        """A picture that is refused in every dialect must go, or it would fail later replies."""
        try:
            async with contextlib.aclosing(super().ask(request, is_probe=is_probe)) as outputs:
                async for output in outputs:
                    yield output
        except EndpointError as refusal:
            has_pictures = not is_probe and any(type(part) is ImagePart for part in request.media)
            if not (has_pictures and refusal.is_about_request and refusal.says(_ABOUT_PICTURES)):
                raise
            self.endpoint.log.warning("pictures were refused", cause=refusal.detail)
            raise fewer_pictures(f"{self.endpoint.name} refused a picture") from None

    async def send(
        self, request: Prompt, dialect: ChatDialect, *, is_probe: bool
    ) -> AsyncGenerator[Payload | EndReason | None]:
        context.check_tokens(request, self.server)
        settings, max_side = self._settings(request), self._config.max_picture_side
        write = partial(chat_body, request, dialect, settings, max_side)
        body = await asyncio.to_thread(write) if request.media else write()
        read = partial(self._read, request)
        try:
            outputs = self.endpoint.post(read, is_probe=is_probe, json=body)
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    yield output
        except NoCallError:  # Ollama takes `tool_choice`, and ignores it
            self.dialect = replace(self.dialect, forcing="instruction")
            raise
        except EndpointError as refusal:
            if overflow := context.overflow_in(refusal):
                self.endpoint.log.info("the prompt is too long", cause=refusal.detail)
                raise overflow from None
            raise

    async def _try_prompt(self, prompt: Prompt) -> None:
        """An endpoint that has begun to reply works, whatever its model makes of the probe."""
        with contextlib.suppress(ReplyError, TimeoutError):
            async with contextlib.aclosing(self.ask(prompt, is_probe=True)) as outputs:
                await anext(outputs, None)
                async with asyncio.timeout(_PROBE_REPLY_S):
                    async for _ in outputs:
                        pass

    async def _identify(self) -> None:
        server = await context.identify(self.endpoint)
        if server.software and server != self.server:
            self.endpoint.log.info("identified the endpoint", **msgspec.structs.asdict(server))
            self.server = server
        if self.server.software == "ollama":
            self.idle_probe_s = _OLLAMA_IDLE_S

    def _settings(self, prompt: Prompt) -> dict[str, Any]:
        settings: dict[str, Any] = {"model": self.endpoint.model}
        if self._config.include_usage:
            settings["stream_options"] = {"include_usage": True}
        if self.server.software == "ollama":
            settings["temperature"] = _OLLAMA_TEMPERATURE
        if self.server.software == "vllm" and prompt.session:
            settings["cache_salt"] = prompt.session
        settings |= msgspec.to_builtins(self._config.sampling)
        return settings | self.endpoint.extra_body

    async def _read(
        self, prompt: Prompt, response: httpx.Response
    ) -> AsyncGenerator[Payload | EndReason | None]:
        reply = CompletionReader(prompt, self.endpoint.name, in_reasoning=self._in_reasoning)
        is_first = True
        async with contextlib.aclosing(chat_events(response, self.endpoint)) as events:
            async for event in events:
                is_ollama = event.system_fingerprint == "fp_ollama"
                if is_first and is_ollama and not self.server.software:
                    self.server = context.Server("ollama")
                if is_first or event.delta.tool_calls:
                    yield None
                is_first = False
                for output in reply.read(event):
                    yield output
        # What the first probe showed is kept. A stray mark in a later reply delays only the next.
        self._always_in_reasoning |= reply.began_in_reasoning and not self._is_warm
        self._in_reasoning = self._always_in_reasoning or reply.began_in_reasoning
        yield None
        for last in reply.finish():
            yield last


class OpenAIChatStage(StreamStage):
    """An `OpenAIChatStage` answers each prompt with one streamed chat completion."""

    Config = OpenAIChatConfig
    takes = (Prompt,)
    gives = (Say, Text, ToolCall, Usage)
    remote = hears = sees = True

    def __init__(self, config: OpenAIChatConfig) -> None:
        self._config = config
        self._primary = _ChatClient(config)
        fallbacks = [_ChatClient(config, config.fallback)] if config.fallback else []
        self._failover = Failover(config, [self._primary, *fallbacks])

    async def warm(self, opening: Prompt) -> None:
        await self._failover.warm(opening)

    def expect(self) -> None:
        self._failover.preferred.endpoint.connect_ahead()

    async def serve(
        self, inputs: AsyncIterator[Prompt], seed: int
    ) -> AsyncGenerator[Payload | EndReason]:
        prompt = await anext(inputs)
        context.check_chars(prompt, self._config.context_chars)
        if prompt.max_tokens == 0:
            context.check_tokens(prompt, self._primary.server)
            if self._config.free:
                await self._read_ahead(prompt)
            return
        async with contextlib.aclosing(self._failover.ask(prompt)) as outputs:
            async for output in outputs:
                yield output

    async def _read_ahead(self, prompt: Prompt) -> None:
        """Ask for one token, so that the server caches the prompt. Only its length may fail it."""
        client = self._failover.preferred
        if time.monotonic() < client.endpoint.not_before:
            return
        with contextlib.suppress(EndpointError, TimeoutError):
            async with asyncio.timeout(self._config.budget_s):
                async for _ in client.ask(replace(prompt, max_tokens=1, must_call=False)):
                    pass

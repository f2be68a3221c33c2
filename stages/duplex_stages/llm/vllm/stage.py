"""The `vllm` stage runs a language model on vLLM's engine, which does its own batching."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self

import msgspec

from duplex.stage.contract import Count, EndReason, StageConfig, StreamStage
from duplex.stage.payloads import Payload, Prompt, Say, Text, ToolCall, Usage
from duplex_stages.hub import ModelFiles
from duplex_stages.llm.chat.call_grammar import LEAD, call_grammar
from duplex_stages.llm.chat.template import Chat
from duplex_stages.llm.chat.tool_calls import CallSplitter
from duplex_stages.llm.vllm.engine import Engine
from duplex_stages.options import ChatSampling, dtype_tolerance

_OWN_KEYS = {"model": "model", "max_model_len": "context_tokens"}
_OTHER_WEIGHTS = (".bin", ".gguf", ".h5", ".msgpack", ".onnx", ".ot", ".pt", ".pth", ".tflite")


class VllmConfig(StageConfig, frozen=True, kw_only=True):
    """A `VllmConfig` holds the keys of a `vllm` stage."""

    model: str
    sampling: ChatSampling = ChatSampling()
    # One conversation's share, reply included. By default it is as much of the model's own
    # context as the engine has memory for.
    context_tokens: Count | None = None
    # vLLM's engine arguments, by their names in Python.
    engine: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.context_tokens and self.context_tokens < 2 * self.sampling.max_tokens:
            raise ValueError("context_tokens must be at least twice sampling.max_tokens")
        for theirs, ours in _OWN_KEYS.items():
            if theirs in self.engine:
                raise ValueError(f"engine.{theirs} is set by the stage's own key, {ours}")
        if "revision" in self.engine:
            raise ValueError("engine.revision: set model to a folder that holds that revision")

    def max_reply_tokens(self) -> int | None:
        return self.sampling.max_tokens

    def with_random_weights(self, folder: Path) -> Self | None:
        from duplex_stages.llm.chat.stand_in import PUBLISHED, write_random

        if self.model not in PUBLISHED:
            return None
        write_random(PUBLISHED[self.model], folder, weights=False)
        engine = self.engine | {"load_format": "dummy"}
        return msgspec.structs.replace(self, model=str(folder), engine=engine)

    def has_random_weights(self) -> bool:
        return self.engine.get("load_format") == "dummy"

    def captures_graphs(self) -> bool:
        return not self.engine.get("enforce_eager")

    def tolerance(self) -> float:
        return dtype_tolerance("bfloat16")


class VllmStage(StreamStage):
    """A `VllmStage` applies the chat template, and reads speech and calls from vLLM's tokens."""

    Config = VllmConfig
    takes = (Prompt,)
    gives = (Say, Text, ToolCall, Usage)

    @classmethod
    def pull(cls, config: VllmConfig) -> Sequence[Path]:
        Chat(files := ModelFiles(config.model))
        _fetch(files)
        return files.used

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        Engine.require()
        self._chat = Chat(files := ModelFiles(config.model))
        own = {"model": str(_fetch(files)), "max_model_len": config.context_tokens or -1}
        self._engine = Engine(own | config.engine)

    async def warm(self, opening: Prompt) -> None:
        if opening.messages or opening.tools:
            self._encode(opening)

    async def sleep(self) -> None:
        await self._engine.sleep()

    async def wake(self) -> None:
        await self._engine.wake()

    async def serve(
        self, inputs: AsyncIterator[Prompt], seed: int
    ) -> AsyncGenerator[Payload | EndReason]:
        prompt = await anext(inputs)
        tokens = self._encode(prompt)
        if prompt.max_tokens == 0:
            yield Usage(len(tokens))  # the session learns at once that the prompt fits
            await self._engine.read(tokens, prompt.session)
            return
        sampling = msgspec.structs.asdict(self._config.sampling)
        room = self._engine.context_tokens - len(tokens)
        sampling["max_tokens"] = min(prompt.max_tokens or sampling["max_tokens"], room)
        sampling["seed"] = seed
        sampling["stop_token_ids"] = self._chat.stop_tokens
        in_reasoning = self._chat.opens_thought and not _is_forced(prompt)
        splitter, grammar = CallSplitter(prompt.tools, in_reasoning=in_reasoning), None
        if _is_forced(prompt):
            grammar = call_grammar(prompt.tools, self._chat.call_syntax.key, lenient=False)
            splitter.feed(LEAD)
            sampling["temperature"] = 0  # arguments gain nothing from variety

        counted, spell = False, self._chat.detokenizer()
        async with aclosing(self._engine.write(tokens, prompt.session, sampling, grammar)) as steps:
            async for written, usage, ended in steps:
                pieces = splitter.feed("".join(map(spell, written)))
                for piece in pieces + (splitter.finish() if ended else []):
                    yield prompt.answer(piece) if isinstance(piece, str) else piece
                if ended or not counted:  # early too, for a reply that gets interrupted
                    counted = True
                    yield usage
                if ended:
                    yield ended

    def _encode(self, prompt: Prompt) -> list[int]:
        chat, room = self._chat, self._engine.context_tokens - self._config.sampling.max_tokens
        tokens = chat.encode_within(prompt, room)
        return tokens + chat.call_opening if _is_forced(prompt) else tokens


def _fetch(files: ModelFiles) -> Path:
    """Return the folder to give the engine. Given a name, it would ask the hub at every start."""
    names = files.names()
    has_safetensors = any(name.endswith(".safetensors") for name in names)
    for name in names:
        if not (has_safetensors and name.endswith(_OTHER_WEIGHTS)):
            files.find(name)
    return files.get("config.json").parent


def _is_forced(prompt: Prompt) -> bool:
    return prompt.must_call and bool(prompt.tools) and prompt.max_tokens != 0

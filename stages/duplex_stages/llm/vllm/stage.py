"""The `vllm` stage runs a language model on vLLM's engine, which does its own batching."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self

import msgspec
from cachetools import LRUCache, cached

from duplex.audio.formats import from_pcm16
from duplex.stage.contract import (
    ContextError,
    Count,
    EndReason,
    StageConfig,
    StageError,
    StreamStage,
)
from duplex.stage.payloads import (
    LISTEN_RATE_HZ,
    AudioPart,
    ImagePart,
    Media,
    Payload,
    Prompt,
    Say,
    Text,
    ToolCall,
    Usage,
)
from duplex_stages.hub import ModelFiles
from duplex_stages.llm.chat.call_grammar import LEAD, call_grammar
from duplex_stages.llm.chat.media import MAX_SIDE, PictureSide, fewer_pictures, fitted, padded
from duplex_stages.llm.chat.template import Chat, check_length
from duplex_stages.llm.chat.tool_calls import CallSplitter
from duplex_stages.llm.usage import USAGE_EVERY_TOKENS
from duplex_stages.llm.vllm.engine import Engine, Input
from duplex_stages.options import ChatSampling, dtype_tolerance

_SENSES = {"audio": ("hears", AudioPart), "image": ("sees", ImagePart)}
_OWN_KEYS = {"model": "model", "max_model_len": "context_tokens"}
_OTHER_WEIGHTS = (".bin", ".gguf", ".h5", ".msgpack", ".onnx", ".ot", ".pt", ".pth", ".tflite")
_KEPT_PIXELS = 64 << 20
# Each prompt has all of its conversation's pictures, and a photo is slow to decode.
_fitted_once = cached(
    LRUCache(_KEPT_PIXELS, getsizeof=lambda picture: picture.width * picture.height),
    key=lambda image, max_side: (image.digest, image.detail, max_side),
    lock=threading.Lock(),
)(fitted)


class VllmConfig(StageConfig, frozen=True, kw_only=True):
    """A `VllmConfig` holds the keys of a `vllm` stage."""

    model: str
    sampling: ChatSampling = ChatSampling()
    # One conversation's share, reply included. By default it is as much of the model's own
    # context as the engine has memory for.
    context_tokens: Count | None = None
    # Whether the model is given the caller's turns as audio, and whether their pictures.
    hears: bool = False
    sees: bool = False
    # A picture with a longer side is shrunk to this many pixels.
    max_picture_side: PictureSide = MAX_SIDE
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

    def allows_audio(self) -> bool:
        return self.hears

    def allows_pictures(self) -> bool:
        return self.sees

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
    hears = sees = True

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
        self._engine = Engine(own | _media_limits(config) | config.engine)
        for modality, (key, kind) in _SENSES.items():
            if getattr(config, key):
                self._chat.placeholders[kind] = self._placeholder_for(modality, key)

    def _placeholder_for(self, modality: str, key: str) -> str:
        """Raises `StageError`."""
        model = self._config.model
        if not self._engine.max_items(modality):
            raise StageError(f"{key} is set, but vLLM gives {model} no {modality}")
        if text := self._chat.placeholder_for(modality) or self._engine.placeholder_for(modality):
            return text
        raise StageError(
            f"{key} is set, but the chat template of {model} has no place for {modality}: "
            "run the model with `vllm serve`, and use an openai-chat stage"
        )

    async def warm(self, opening: Prompt) -> None:
        if opening.messages or opening.tools:
            await self._render(opening)

    async def sleep(self) -> None:
        await self._engine.sleep()

    async def wake(self) -> None:
        await self._engine.wake()

    async def serve(
        self, inputs: AsyncIterator[Prompt], seed: int
    ) -> AsyncGenerator[Payload | EndReason]:
        prompt = await anext(inputs)
        given = await self._render(prompt)
        if prompt.max_tokens == 0:
            yield given.usage  # the session learns at once that the prompt fits
            await self._engine.read(given)
            return
        sampling = msgspec.structs.asdict(self._config.sampling)
        room = self._engine.context_tokens - given.usage.input_tokens
        sampling["max_tokens"] = min(prompt.max_tokens or sampling["max_tokens"], room)
        sampling["seed"] = seed
        sampling["stop_token_ids"] = self._chat.stop_tokens
        in_reasoning = self._chat.opens_thought and not _is_forced(prompt)
        splitter, grammar = CallSplitter(prompt.tools, in_reasoning=in_reasoning), None
        if _is_forced(prompt):
            grammar = call_grammar(prompt.tools, self._chat.call_syntax.key, lenient=False)
            splitter.feed(LEAD)
            sampling["temperature"] = 0  # arguments gain nothing from variety

        usage_due, spell = 0, self._chat.detokenizer()
        async with aclosing(self._engine.write(given, sampling, grammar)) as steps:
            async for written, usage, ended in steps:
                pieces = splitter.feed("".join(map(spell, written)))
                for piece in pieces + (splitter.finish() if ended else []):
                    yield prompt.answer(piece) if isinstance(piece, str) else piece
                if ended or usage.output_tokens >= usage_due:
                    usage_due = usage.output_tokens + USAGE_EVERY_TOKENS
                    yield usage
                if ended:
                    yield ended

    async def _render(self, prompt: Prompt) -> Input:
        chat, room = self._chat, self._engine.context_tokens - self._config.sampling.max_tokens
        tokens = chat.encode_within(prompt, room)
        tokens += chat.call_opening * _is_forced(prompt)
        if not (media := prompt.media):
            return await self._engine.render(tokens, prompt.session, {})
        items = await asyncio.to_thread(self._decoded, media)
        given = await self._engine.render(tokens, prompt.session, items)
        check_length(prompt, given.usage.input_tokens, room)
        return given

    def _decoded(self, media: list[Media]) -> dict[str, list[tuple[str, Any]]]:
        """Raises `ContextError` if the model takes fewer parts of a kind."""
        heard = [part for part in media if isinstance(part, AudioPart)]
        seen = [part for part in media if isinstance(part, ImagePart)]
        if len(seen) > (limit := self._engine.max_items("image")):
            raise fewer_pictures(f"the model takes {limit} pictures in a prompt")
        if len(heard) > (limit := self._engine.max_items("audio")):
            raise ContextError(f"the model hears {limit} turns in a prompt", len(heard), limit)
        side = self._config.max_picture_side
        items: dict[str, list[tuple[str, Any]]] = {
            "audio": [(part.digest, (from_pcm16(padded(part)), LISTEN_RATE_HZ)) for part in heard],
            "image": [(part.digest + part.detail, _fitted_once(part, side)) for part in seen],
        }
        return {modality: each for modality, each in items.items() if each}


def _media_limits(config: VllmConfig) -> dict[str, Any]:
    """vLLM sets memory aside for each modality that a model has, unless it is turned off."""
    if not (config.hears or config.sees):
        return {}
    unused = [modality for modality, (key, _) in _SENSES.items() if not getattr(config, key)]
    return {"limit_mm_per_prompt": dict.fromkeys([*unused, "video"], 0)}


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

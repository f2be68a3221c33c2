"""Only an `Engine` talks to vLLM, and vLLM is not imported until one is built."""

import asyncio
import dataclasses
import importlib.util
import itertools
import os
import subprocess
import sys
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from multiprocessing import resource_tracker
from typing import Any, NamedTuple

from msgspec.structs import replace

from duplex.stage.contract import EndReason, StageError
from duplex.stage.eager import is_eager
from duplex.stage.extras import install_advice
from duplex.stage.payloads import Usage

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_END_REASONS: dict[Any, EndReason | None] = {None: None, "stop": "complete", "length": "length"}
ENVIRONMENT = {
    # Left alone, the engine's processes meet at the machine's outward address, with no key.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    # A fork would copy a process that has threads, and the ends of the stage's rings.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # FlashInfer's sampler is compiled at the start, which needs the CUDA toolkit on the path.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
"""What vLLM runs with, unless the variable is already set."""


class Input(NamedTuple):
    """An `Input` is a prompt as the engine takes it, with the count of its tokens."""

    rendered: Any
    usage: Usage


class Engine:
    """An `Engine` gives tokens to vLLM, and streams back the tokens that it writes."""

    @staticmethod
    def require() -> None:
        """Raise `StageError` if vLLM is missing, which is better known before any download."""
        if not importlib.util.find_spec("vllm"):
            raise StageError(f"vLLM is not installed: {install_advice('vllm')}")

    def __init__(self, options: Mapping[str, Any]) -> None:
        """Start the engine's processes. It needs the event loop that it will be used on."""
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        track_from_outside()
        from vllm import AsyncEngineArgs
        from vllm.config import StructuredOutputsConfig
        from vllm.v1.engine.async_llm import AsyncLLM

        known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
        if unknown := sorted(options.keys() - known):
            raise StageError(f"engine.{unknown[0]} is not one of vLLM's engine arguments")
        arguments = {"enable_prefix_caching": True, "use_tqdm_on_load": False, **options}
        if is_eager():
            arguments["enforce_eager"] = True
        try:
            # Grammars are written for llguidance, which the `decoder` stage uses too.
            arguments["structured_outputs_config"] = StructuredOutputsConfig(
                **{**options.get("structured_outputs_config", {}), "backend": "guidance"}
            )
            self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
        except (OSError, RuntimeError, ValueError) as error:
            raise StageError(f"vLLM cannot start: {error}") from error
        self._llm.output_handler.add_done_callback(_die_with_engine)
        self.context_tokens: int = self._llm.model_config.max_model_len
        self._request_ids = map(str, itertools.count())

    async def sleep(self) -> None:
        """Move the weights to host memory, and drop the KV. Raises `StageError`."""
        if not self._llm.model_config.enable_sleep_mode:
            raise StageError("vLLM can keep its weights only with engine.enable_sleep_mode = true")
        await self._llm.sleep(level=1)

    async def wake(self) -> None:
        await self._llm.wake_up()

    def max_items(self, modality: str) -> int:
        """How many parts of "audio" or "image" a prompt may have. It is 0 for most models."""
        processor = self._llm.renderer.mm_processor
        return int(processor.info.allowed_mm_limits.get(modality, 0)) if processor else 0

    def placeholder_for(self, modality: str) -> str | None:
        """Return vLLM's text for a part, unless it numbers the parts, which we do not."""
        from vllm.model_executor.model_loader import get_model_cls

        model = get_model_cls(self._llm.model_config)
        first, second = (model.get_placeholder_str(modality, number) for number in (1, 2))
        return str(first) if first and first == second else None

    async def render(
        self, tokens: list[int], session: str, media: Mapping[str, Sequence[tuple[str, Any]]]
    ) -> Input:
        """Have the media take the places of their placeholders. Raises `StageError`.

        `media` has each modality's items in order, each with a key for vLLM's caches. Each
        `session` has caches of its own, or its usage would show what others had sent.
        """
        from vllm.exceptions import VLLMClientError
        from vllm.inputs import tokens_input

        if not media:
            return Input(tokens_input(tokens, cache_salt=session or None), Usage(len(tokens)))
        prompt = {
            "prompt_token_ids": tokens,
            "cache_salt": session,
            "multi_modal_data": {kind: [item for _, item in media[kind]] for kind in media},
            "multi_modal_uuids": {
                kind: [session + key for key, _ in media[kind]] for kind in media
            },
        }
        try:
            # Its usual cache takes whatever was rendered to have reached the engine, which a prompt
            # that is too long or is cancelled never does. This way it still processes each once.
            [rendered] = await self._llm.renderer.render_cmpl_async([prompt], skip_mm_cache=True)
        except (ValueError, VLLMClientError) as error:
            raise _refusal(error) from error
        spans = rendered["mm_placeholders"]
        counts = (sum(span.length for span in spans.get(kind, ())) for kind in ("audio", "image"))
        return Input(rendered, Usage(len(rendered["prompt_token_ids"]), 0, 0, *counts))

    async def read(self, given: Input) -> None:
        """Put a prompt in the prefix cache. vLLM has no request that writes nothing."""
        async for _ in self.write(given, {"max_tokens": 1}, None):
            pass

    async def write(
        self, given: Input, sampling: Mapping[str, Any], grammar: str | None
    ) -> AsyncGenerator[tuple[list[int], Usage, EndReason | None]]:
        """Yield new tokens, the usage and any end. Closing this aborts. Raises `StageError`."""
        from vllm.exceptions import GracefulHTTPError, VLLMClientError
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        written = 0
        try:
            params = SamplingParams(
                **sampling,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
                structured_outputs=StructuredOutputsParams(grammar=grammar) if grammar else None,
            )
            outputs = self._llm.generate(given.rendered, params, next(self._request_ids))
            async with aclosing(outputs):
                async for output in outputs:
                    [delta] = output.outputs
                    written += len(delta.token_ids)
                    cached = output.num_cached_tokens or 0
                    usage = replace(given.usage, output_tokens=written, cached_tokens=cached)
                    if (reason := delta.finish_reason) not in _END_REASONS:
                        raise StageError(f"vLLM ended the reply: {reason}")
                    yield [*delta.token_ids], usage, _END_REASONS[reason]
        except (GracefulHTTPError, VLLMClientError) as error:
            raise _refusal(error) from error


def _refusal(error: Exception) -> StageError:
    cause = str(error).strip().partition("\n")[0]
    return StageError(f"vLLM refused the request: {cause}")


def _die_with_engine(output_handler: asyncio.Task[None]) -> None:
    """A dead engine stays dead. An error outside a job ends the process, which is started anew."""
    if not output_handler.cancelled():
        raise RuntimeError("vLLM's engine has died")


def track_from_outside() -> None:
    """Start multiprocessing's resource tracker in a process group of its own.

    The tracker unlinks what is left when the last of its users has gone, and then exits. Started
    the usual way it is killed with the stage's group, and hundreds of megabytes stay in /dev/shm.
    """
    tracker: Any = resource_tracker._resource_tracker
    if tracker._fd is None:
        reading, tracker._fd = os.pipe()
        program = f"from multiprocessing.resource_tracker import main; main({reading})"
        subprocess.Popen(
            [sys.executable, "-I", "-W", "ignore", "-c", program],
            pass_fds=[reading],
            process_group=0,
        )
        os.close(reading)

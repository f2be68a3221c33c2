"""The `decoder` stage has these config keys."""

from pathlib import Path
from typing import Annotated, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from duplex.stage.contract import Count
from duplex_stages.options import ChatSampling, DType, ModelConfig, Ranks, dtype_tolerance


class DecoderConfig(ModelConfig, frozen=True, kw_only=True):
    """A `DecoderConfig` names the model, and says where it runs and how much KV it keeps."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    dtype: DType = "float32"
    # "auto" is "int8" on one rank of a CPU, or "fp16" if that cannot run. Elsewhere it is "none".
    quantization: Literal["none", "fp16", "int8", "auto"] = "none"
    sampling: ChatSampling = ChatSampling()
    # An empty reply would be silence. A load test can ask for more, to give replies one length.
    min_tokens: Count = 1
    # One conversation's share, reply included. By default it is all that the model can read.
    context_tokens: Count | None = None
    # Turns drop out beyond this too. On a CPU every token of context slows every step.
    history_tokens: Count | None = None
    # The KV of all conversations. When it is full, those that have been idle longest lose theirs.
    cache_tokens: Count = 16384
    # Prompt tokens read in one step. Running replies wait that long for their next token.
    prefill_tokens: Count = 64
    # Tokens guessed from the conversation and checked in one step. A right guess saves a step.
    lookup_tokens: Annotated[int, Meta(ge=0, le=16)] | None = None
    context_parallel: Ranks = 1
    # Set by `duplex check --random`: `model` has random weights, and the sizes of this one.
    stands_in_for: str = ""

    def __post_init__(self) -> None:
        if self.quantization in ("fp16", "int8") and not self._is_on_cpu:
            raise ValueError(
                f'quantization "{self.quantization}" is for float32 on the cpu; set it to "none"'
            )
        if self.quantization == "int8" and self.context_parallel > 1:
            raise ValueError('quantization "int8" runs on one rank; set it to "fp16" or "none"')
        context_tokens = self.context_tokens or self.cache_tokens
        if context_tokens < 2 * self.sampling.max_tokens:
            raise ValueError("context_tokens must be at least twice sampling.max_tokens")
        if self.cache_tokens < context_tokens:
            raise ValueError("cache_tokens must be at least context_tokens")

    @property
    def is_int8(self) -> bool:
        can_run = self._is_on_cpu and self.context_parallel == 1
        return can_run and self.quantization in ("int8", "auto")

    @property
    def max_guesses(self) -> int:
        """By default only the 8-bit engine guesses. A GPU's captured graphs take one token."""
        return 3 * self.is_int8 if self.lookup_tokens is None else self.lookup_tokens

    @property
    def _is_on_cpu(self) -> bool:
        return (self.device, self.dtype) == ("cpu", "float32")

    def max_reply_tokens(self) -> int | None:
        return self.sampling.max_tokens

    def with_random_weights(self, folder: Path) -> Self | None:
        from duplex_stages.llm.chat.stand_in import PUBLISHED, write_random

        if self.model not in PUBLISHED:
            return None
        write_random(PUBLISHED[self.model], folder, weights=True)
        return replace(self, model=str(folder), stands_in_for=self.model)

    def has_random_weights(self) -> bool:
        return bool(self.stands_in_for)

    def captures_graphs(self) -> bool:
        return self.device != "cpu" and self.context_parallel == 1

    def tolerance(self) -> float:
        return dtype_tolerance("float16" if self.is_int8 else self.dtype)

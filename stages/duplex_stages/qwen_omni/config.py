"""Qwen3-Omni's three stages have these config keys."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from duplex.stage.checking import Footprint
from duplex.stage.contract import Count
from duplex_stages.llm.local.config import DecoderConfig
from duplex_stages.options import ChatSampling
from duplex_stages.qwen_speech.config import CodeSampling, FrameBudget, QwenConfig, TalkerSampling


class OmniConfig(QwenConfig, frozen=True, kw_only=True):
    """An `OmniConfig` names the checkpoint, and says where the stage runs."""

    model: str = "Qwen/Qwen3-Omni-30B-A3B-Instruct"


class ThinkerConfig(OmniConfig, frozen=True, kw_only=True):
    """A `ThinkerConfig` sets the context, the size of pictures, and the voices on offer."""

    sampling: ChatSampling = ChatSampling()
    # The first is the default.
    voices: Annotated[tuple[str, ...], Meta(min_length=1)] = ("ethan", "chelsie", "aiden")
    # One conversation's share, reply included. A second of speech takes 13.
    context_tokens: Count = 8192
    # The KV of all conversations. When it is full, those that have been idle longest lose theirs.
    cache_tokens: Count = 65536
    # Prompt tokens read in one step. So many tokens meet every expert, and more cost little more.
    prefill_tokens: Count = 512
    # Without it, the image encoder is not loaded.
    sees: bool = True
    # A picture that would take more is scaled down. A token covers 32 by 32 pixels.
    picture_tokens: Annotated[int, Meta(ge=32, le=16384)] = 768
    # How much of the caller's latest turns the Talker hears. Each reply sends it 4 kB a token.
    talker_prompt_tokens: Annotated[int, Meta(ge=16, le=4096)] = 1024

    def __post_init__(self) -> None:
        super().__post_init__()
        self.for_writer()  # which checks the keys that it is given

    def for_writer(self) -> DecoderConfig:
        return DecoderConfig(
            kind=self.kind,
            model=self.model,
            sampling=self.sampling,
            context_tokens=self.context_tokens,
            cache_tokens=self.cache_tokens,
            prefill_tokens=self.prefill_tokens,
        )

    def voice_names(self) -> Sequence[str]:
        return self.voices

    def allows_pictures(self) -> bool:
        return self.sees

    def max_reply_tokens(self) -> int:
        return self.sampling.max_tokens

    def footprint(self) -> Footprint | None:
        parameters = 31_180_600_000 + 538_600_000 * self.sees
        return self._footprint(parameters, shared=self.cache_tokens * (48 * 2 * 512 + 2048))


class TalkerConfig(OmniConfig, frozen=True, kw_only=True):
    """A `TalkerConfig` sets how codes are drawn. Its `batch_size` is how many replies it holds."""

    is_talker = True
    sampling: TalkerSampling = TalkerSampling()
    predictor_sampling: CodeSampling = CodeSampling(temperature=1.0, top_p=0.8)
    budget: FrameBudget = FrameBudget()
    # A reply's prompt and its frames, of which a second has 12.5.
    context_tokens: Annotated[int, Meta(ge=64, le=65536)] = 6144

    def footprint(self) -> Footprint | None:
        return self._footprint(3_324_600_000, each=self.context_tokens * 20 * 2 * 256)


class Code2WavConfig(OmniConfig, frozen=True, kw_only=True):
    """A `Code2WavConfig` adds no keys. Its `batch_size` is how many replies it holds."""

    def footprint(self) -> Footprint | None:
        return self._footprint(216_000_000, each=1_400_000)

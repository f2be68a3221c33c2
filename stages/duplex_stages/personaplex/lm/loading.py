"""`load` builds the `moshi` stage's model, warms it up, and times its reading of prompts."""

import time

import structlog

from duplex_stages.hub import ModelFiles
from duplex_stages.nn.layers.linear import place
from duplex_stages.nn.streaming.rows import Rows
from duplex_stages.nn.weights import Checkpoint, RandomWeights
from duplex_stages.personaplex.lm.agents import Agents
from duplex_stages.personaplex.lm.config import MoshiConfig
from duplex_stages.personaplex.lm.model import TINY, LanguageModel, MoshiShape
from duplex_stages.personaplex.lm.prompt import (
    PersonaPrompt,
    PromptBuilder,
    from_codes,
    load_presets,
    stand_in_preset,
)
from duplex_stages.personaplex.lm.vocabulary import MoshiVocabulary
from duplex_stages.personaplex.payloads import FRAME_S, PADDING
from duplex_stages.threads import use_torch_threads


class MoshiSources:
    """`MoshiSources` opens every file that the stage reads, for loading and for `pull`."""

    def __init__(self, config: MoshiConfig) -> None:
        self.files = files = ModelFiles(config.model)
        self.weights = Checkpoint(files)
        shape, voices = MoshiShape.read(self.weights), config.voice_names()
        self.vocabulary = MoshiVocabulary.load(files, shape.text_tokens)
        self.presets = load_presets(files, voices, shape) if voices else {}


Loaded = tuple[Agents, MoshiVocabulary, PromptBuilder | None, dict[int, float]]
"""The last part gives the seconds that it takes to read so many frames of a prompt."""


def load(config: MoshiConfig) -> Loaded:
    use_torch_threads(config)
    placement = place(config.device, config.dtype, blocked=True)
    if config.random_weights_seed is None:
        sources = MoshiSources(config)
        model = LanguageModel.of_checkpoint(sources.weights, placement)
        vocabulary, presets = sources.vocabulary, sources.presets
    else:
        structlog.get_logger().warning("the language model has random weights: its output is noise")
        shape = MoshiShape() if config.random_size == "full" else TINY
        weights = RandomWeights(config.random_weights_seed, placement.device)
        model = LanguageModel(shape, weights, placement)
        vocabulary = MoshiVocabulary.stand_in(shape.text_tokens)
        presets = {name: stand_in_preset(name) for name in config.voice_names()}
    rows = Rows(config.batch_size, placement.device, config.context_frames)
    agents = Agents(
        model,
        rows,
        config.prompt_cache_frames,
        pin_prompt=config.pin_prompt,
        kv_in_8_bits=config.kv_quantization == "int8",
    )
    if not config.takes_prompt:
        return agents, vocabulary, None, {}
    build_prompt = PromptBuilder(vocabulary, presets, config.max_prompt_frames)
    return agents, vocabulary, build_prompt, _time_slices(agents, config)


def _time_slices(agents: Agents, config: MoshiConfig) -> dict[int, float]:
    """What reading 2, 4, 8... frames of a prompt costs here, up to more than a tick."""
    costs_s: dict[int, float] = {}
    size = 2
    while 2 * size <= config.context_frames and size <= config.max_prompt_frames:
        prompt = PersonaPrompt(from_codes([]), [PADDING] * 2 * size)
        agent = agents.join(prompt, config.sampling, seed=0)
        for _ in range(2):  # a first call with a new shape is slow
            began_at = time.monotonic()
            agents.read(agent, size)
            costs_s[size] = time.monotonic() - began_at
        agents.leave(agent)
        if costs_s[size] > FRAME_S:
            break
        size *= 2
    return costs_s

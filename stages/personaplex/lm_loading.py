"""From a `moshi` stage's config to a model that is warm, and timed."""

import time
from typing import NamedTuple

import structlog
import torch

from duplex.pipeline.stage import StageError
from stages.hub import ModelFiles
from stages.nn.checkpoint import Checkpoint
from stages.nn.linear import place
from stages.nn.random_weights import RandomWeights
from stages.nn.rows import Rows
from stages.personaplex.agents import Agents
from stages.personaplex.lm import LanguageModel
from stages.personaplex.lm_config import MoshiConfig
from stages.personaplex.lm_shape import TINY, Shape
from stages.personaplex.prompt import Prompt, Prompter
from stages.personaplex.streams import FRAME_S, PADDING
from stages.personaplex.vocabulary import Vocabulary
from stages.personaplex.voices import from_codes, load_presets, stand_in_preset
from stages.threads import use_torch_threads


class MoshiSources:
    """All that the stage reads of a model."""

    def __init__(self, config: MoshiConfig) -> None:
        self.files = files = ModelFiles(config.model)
        self.weights = Checkpoint(files)
        shape, voices = Shape.read(self.weights), config.voice_names()
        self.vocabulary = Vocabulary.load(files, shape.text_tokens)
        self.presets = load_presets(files, voices, shape) if voices else {}


class Loaded(NamedTuple):
    agents: Agents
    vocabulary: Vocabulary
    prompter: Prompter | None
    slice_costs_s: dict[int, float]


def load(config: MoshiConfig) -> Loaded:
    use_torch_threads(config)
    try:
        return _load(config)
    except torch.OutOfMemoryError as error:
        raise StageError(
            f"{config.device} has no room for the model and {config.batch_size} calls: lower "
            "batch_size or context_frames"
        ) from error


def _load(config: MoshiConfig) -> Loaded:
    placement = place(config.device, config.dtype, blocked=True)
    if config.random_weights_seed is None:
        sources = MoshiSources(config)
        model = LanguageModel.of_checkpoint(sources.weights, placement)
        vocabulary, presets = sources.vocabulary, sources.presets
    else:
        structlog.get_logger().warning("the language model has random weights: its output is noise")
        model = LanguageModel(TINY, RandomWeights(config.random_weights_seed), placement)
        vocabulary = Vocabulary.stand_in(TINY.text_tokens)
        presets = {name: stand_in_preset(name) for name in config.voice_names()}
    rows = Rows(config.batch_size, placement.device, config.context_frames)
    agents = Agents(
        model, rows, cache_frames=config.prompt_cache_frames, pin_prompt=config.pin_prompt
    )
    if not config.takes_prompt:
        return Loaded(agents, vocabulary, None, {})
    prompter = Prompter(vocabulary, presets, config.max_prompt_frames)
    return Loaded(agents, vocabulary, prompter, _time_slices(agents, config))


def _time_slices(agents: Agents, config: MoshiConfig) -> dict[int, float]:
    """What reading 2, 4, 8... frames of a prompt costs here, up to more than a tick."""
    costs_s: dict[int, float] = {}
    size = 2
    while 2 * size <= config.context_frames and size <= config.max_prompt_frames:
        agent = agents.join(Prompt(from_codes([]), [PADDING] * 2 * size), config.sampling, seed=0)
        for _ in range(2):  # a first call with a new shape is slow
            began_at = time.monotonic()
            agents.read(agent, size)
            costs_s[size] = time.monotonic() - began_at
        agents.leave(agent)
        if costs_s[size] > FRAME_S:
            break
        size *= 2
    return costs_s

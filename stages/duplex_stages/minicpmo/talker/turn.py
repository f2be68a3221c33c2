"""A turn of the Talker is blocks of text, each followed by its codes, in one row of KV."""

import random
from collections import deque
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from duplex.stage.contract import StageError
from duplex_stages.minicpmo.checkpoint import TALKER, CheckpointPart
from duplex_stages.minicpmo.payloads import Cast, Thought
from duplex_stages.minicpmo.talker.config import TalkerConfig
from duplex_stages.minicpmo.talker.model import Talker
from duplex_stages.minicpmo.talker.sampler import NOT_FINITE, CodeSampler, Draw
from duplex_stages.nn.graphs import can_capture
from duplex_stages.nn.layers.linear import fitting, place
from duplex_stages.nn.paged.batcher import Batcher
from duplex_stages.nn.paged.slots import Row
from duplex_stages.options import with_overrides
from duplex_stages.threads import use_torch_threads

# The model is used to stopping as a unit is full, which in a turn's last would clip a word.
_CODES_PAST_A_UNIT = 5
# A graph takes one position a row, and is several times as fast as a step that takes more. So
# text of up to this length is read a position at a time, beside the rows that are drawing.
_MAX_STEPPED = 16


class TalkerTurn:
    """A `TalkerTurn` draws the codes of one turn, and decides when each block is over."""

    def __init__(
        self, talker: Talker, row: Row, config: TalkerConfig, cast: Cast, seed: str, context: int
    ) -> None:
        asked = cast.sampling
        sampling = with_overrides(
            config.sampling, temperature=asked.audio_temperature, top_k=asked.audio_top_k
        )
        self.row = row
        self.unread: Tensor = talker.embed([])  # what the row has yet to be fed: [new, width]
        self.codes: list[int] = []  # of the current block
        self._talker, self._config, self._sampling = talker, config, sampling
        self._context, self._is_duplex = context, cast.is_duplex
        self._random = random.Random(seed)
        self._recent: deque[int] = deque(maxlen=sampling.repetition_window)
        self._condition = self.unread
        self._blocks = self._total_codes = self._max_codes = 0
        self._is_closing = False

    def begin_block(self, thought: Thought) -> None:
        talker, config, closing = self._talker, self._config, thought.place.ends_turn
        condition = talker.condition(thought, ends_text=closing and not self._is_duplex)
        limit = talker.rate_hz
        if closing or not self._is_duplex:
            limit = config.catch_up_codes + config.max_codes_per_token * len(thought.tokens)
            limit = max(limit, config.min_codes - self._total_codes, 1)
        if len(condition) > self._context // 2:
            raise StageError(f"{len(thought.tokens)} tokens at once overfill the Talker's context")
        limit = min(limit, self._context - len(condition))
        room = self._context - len(condition) - limit
        if len(self.row) + len(self.unread) > room:
            self.row.truncate(0)
            last_block = torch.cat([self._condition, talker.embed(self.codes)])
            self.unread = last_block if len(last_block) <= room else last_block[:0]
        self.unread = torch.cat([self.unread, condition])
        self._condition, self.codes = condition, []
        self._max_codes, self._is_closing = limit, closing
        self._blocks += 1
        if self._is_duplex:
            self._recent.clear()

    def next_draw(self) -> Draw:
        sampling, chance = self._sampling, self._random.random()
        return Draw(sampling.temperature, sampling.top_k, chance, self._may_end(), self._recent)

    def advance(self, code: int) -> bool:
        """Take the code that followed `unread`, and return whether the block is over."""
        if code == NOT_FINITE:
            raise StageError("the Talker's logits are not finite: is its dtype too narrow?")
        if code == self._talker.end_code:
            return True
        self.codes.append(code)
        self._recent.append(code)
        self._total_codes += 1
        self.unread = self._talker.embed([code])
        return len(self.codes) == self._max_codes

    def _may_end(self) -> bool:
        if not self._is_duplex:
            return not self._is_closing or self._total_codes >= self._config.min_codes
        if self._is_closing:
            units, past = divmod(len(self.codes), self._talker.rate_hz)
            return units == 0 or past >= _CODES_PAST_A_UNIT
        return self._blocks == 1


class TalkerBatch:
    """A `TalkerBatch` advances its turns together. It has a whole context of KV for each."""

    def __init__(self, config: TalkerConfig) -> None:
        use_torch_threads(config)
        self._turns: set[TalkerTurn] = set()
        with fitting(config, "the Talker", "turns", "context_tokens"):
            placement = place(config.device, config.dtype, blocked=True)
            self.talker = Talker(CheckpointPart(config, TALKER), placement)
            trained = self.talker.backbone.shape.max_position_embeddings
            self._context = min(config.context_tokens or trained, trained)
            self.batcher = Batcher(self.talker.backbone, config.batch_size * self._context)
            # A graph has room for the whole window, so it cannot be endless.
            window = min(config.sampling.repetition_window, self._context)
            sampling = replace(config.sampling, repetition_window=window)
            self._config = replace(config, sampling=sampling)
            self.sampler = CodeSampler(self.talker, sampling)
            self._has_graphs = config.cuda_graphs and can_capture(placement.device)
            if self._has_graphs:
                self.batcher.capture_graphs(config.batch_size, self._context)
                self.sampler.capture_graphs(config.batch_size)
        row = Row(self.batcher.pool)
        for codes in ([0, 1], [2]):  # to warm up
            (hidden,) = self.batcher.step([row], [self.talker.embed(codes)])
            self.sampler([hidden[-1]], [Draw(1, sampling.top_k, 0, True, codes[:1])])
        row.truncate(0)

    @property
    def has_room(self) -> bool:
        return len(self._turns) < self._config.batch_size

    def join(self, cast: Cast, seed: int, number: int) -> TalkerTurn:
        """Each turn has its own generator, so where the last was cut off cannot change it."""
        own_seed = f"{seed if cast.sampling.seed is None else cast.sampling.seed} {number}"
        row = Row(self.batcher.pool)
        turn = TalkerTurn(self.talker, row, self._config, cast, own_seed, self._context)
        self._turns.add(turn)
        return turn

    def leave(self, turn: TalkerTurn) -> None:
        turn.row.truncate(0)
        self._turns.remove(turn)

    @torch.inference_mode()
    def step(self, turns: Sequence[TalkerTurn]) -> dict[TalkerTurn, int]:
        """Feed the turns, and return the next code of each that has then read all that it had."""
        counts = [len(turn.unread) for turn in turns]
        if self._has_graphs and max(counts) <= _MAX_STEPPED:
            counts = [1] * len(turns)
        fed = [turn.unread[:count] for turn, count in zip(turns, counts, strict=True)]
        hidden, drawing = self.batcher.step([turn.row for turn in turns], fed), {}
        for turn, states in zip(turns, hidden, strict=True):
            turn.unread = turn.unread[len(states) :]
            if not len(turn.unread):
                drawing[turn] = states[-1]
        if not drawing:
            return {}
        codes = self.sampler([*drawing.values()], [turn.next_draw() for turn in drawing])
        return dict(zip(drawing, codes, strict=True))

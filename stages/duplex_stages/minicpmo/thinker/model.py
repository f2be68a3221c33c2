"""The Thinker advances many sequences in one pass, each by a token or a part of its prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Annotated, Literal

import msgspec
import numpy as np
import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from duplex.audio.formats import to_pcm16
from duplex.stage.contract import InputError, StageError
from duplex.stage.payloads import LISTEN_RATE_HZ, Sampling
from duplex_stages.minicpmo.checkpoint import SEEING_THINKER, THINKER, CheckpointPart, default_clip
from duplex_stages.minicpmo.payloads import Place, Thought
from duplex_stages.minicpmo.thinker.config import BaseThinkerConfig
from duplex_stages.minicpmo.thinker.encoder import AudioEncoder, AudioEncoderShape
from duplex_stages.minicpmo.thinker.entries import AudioClip, Entry, MediaEntry, Source, heard
from duplex_stages.minicpmo.thinker.sampling import Sampler, SamplingState
from duplex_stages.minicpmo.thinker.script import Passage, Script
from duplex_stages.minicpmo.thinker.slicer import Slicer
from duplex_stages.minicpmo.vision.encoder import MAX_BATCH_TILES, VisionEncoder, VisionShape
from duplex_stages.minicpmo.vision.slicing import Tile
from duplex_stages.minicpmo.vocabulary import MiniCPMVocabulary
from duplex_stages.nn.layers.linear import Placement, place
from duplex_stages.nn.paged.batcher import Batcher
from duplex_stages.nn.paged.decoder import Backbone, Decoder
from duplex_stages.nn.paged.ranks import Recipe
from duplex_stages.nn.paged.slots import Row
from duplex_stages.nn.prefix_cache import PrefixCache
from duplex_stages.options import with_overrides
from duplex_stages.threads import use_torch_threads

_new_detokenizer = partial(DecodeStream, skip_special_tokens=True)


class _Pace(msgspec.Struct):
    """A `_Pace` checks that the checkpoint has ten embeddings to a unit of one second."""

    audio_pool_step: Literal[5] = 5
    audio_chunk_length: Annotated[float, msgspec.Meta(ge=1, le=1)] = 1.0


def open_files(config: BaseThinkerConfig) -> tuple[CheckpointPart, MiniCPMVocabulary, bytes]:
    """Open every file that the Thinker reads. The last result is the default voice's clip."""
    part = CheckpointPart(config, SEEING_THINKER if config.allows_pictures() else THINKER)
    return part, part.vocabulary(), to_pcm16(default_clip(part.files)) if part.files else b""


def _load_backbone(config: BaseThinkerConfig, placement: Placement) -> Backbone:
    """All that a further rank needs."""
    part = CheckpointPart(config, THINKER)
    return Backbone(part.decoder_shape(), part.weights, placement, "llm.")


@dataclass(eq=False)
class ThinkerSequence:
    """A `ThinkerSequence` is one job's tokens. Its row holds the KV of those that it has read."""

    session: int
    preamble: Passage
    prompt_length: int
    """So many positions are read in chunks. What is added later is read at once."""
    row: Row
    unread: list[Entry]
    cached: int  # the positions that it did not have to read
    sampling_state: SamplingState
    embeddings: dict[Source, Tensor] = field(default_factory=dict)
    states: list[Tensor] = field(default_factory=list)
    """The hidden state at each time that it had read everything, since the last thought."""
    detokenizer: DecodeStream = field(default_factory=_new_detokenizer)

    def lacks(self, entry: Entry) -> Source | None:
        """The clip or picture that must be encoded before `entry` can be read, if there is one."""
        if isinstance(entry, MediaEntry) and entry.source not in self.embeddings:
            return entry.source
        return None


class Thinker:
    """A `Thinker` holds the weights, the KV and the prefix cache, for either of its stages."""

    def __init__(self, config: BaseThinkerConfig) -> None:
        self._config = config
        use_torch_threads(config)
        placement = place(config.device, config.dtype, blocked=True)
        part, self.vocabulary, clip = open_files(config)
        part.read(_Pace)
        shape, encoder_shape = part.decoder_shape(), part.read(AudioEncoderShape, "audio_config")
        if config.context_tokens > (longest := shape.max_position_embeddings):
            raise StageError(f'context_tokens is more than the {longest} of "{config.model}"')
        self.script = Script(self.vocabulary, clip, config.max_slices)
        self.sampler = Sampler(self.vocabulary, placement.device)
        self.encoder = AudioEncoder(encoder_shape, shape.hidden_size, part.weights, placement)
        self._vision = None
        if config.allows_pictures():
            self._vision = VisionEncoder(part.read(VisionShape), part.weights, placement)
        self.slicer = Slicer()
        self._decoder = Decoder(shape, part.weights, placement, "llm.")
        part.weights.finish()
        recipe = Recipe(partial(_load_backbone, config), config.context_parallel)
        self.batcher = Batcher(self._decoder, config.slots, recipe)
        self.batcher.capture_graphs(config.batch_size, config.context_tokens)
        self.prefix_cache = PrefixCache(self.batcher.pool)
        self._warm_up()

    def check_room(self, preamble: Passage) -> None:
        """Raises `InputError` if a preamble leaves too little room for the conversation."""
        if len(preamble) > self._config.context_tokens // 2:
            raise InputError(
                f"the instructions and the voice take {len(preamble)} tokens, which is more than "
                f"half of the Thinker's context_tokens, {self._config.context_tokens}"
            )

    def begin(
        self, session: int, preamble: Passage, rest: Sequence[Entry], asked: Sampling, seed: int
    ) -> ThinkerSequence:
        """Start on the longest prefix whose KV is at hand."""
        entries = [*preamble, *rest]
        # The last is read again in any case, for the logits that follow it.
        row = self.prefix_cache.fork(session, entries[:-1] if rest else entries)
        own, unread = self._config.sampling, entries[len(row) :]
        sampling = with_overrides(own, temperature=asked.text_temperature, top_k=asked.text_top_k)
        state = SamplingState(sampling, seed if asked.seed is None else asked.seed)
        return ThinkerSequence(session, preamble, len(entries), row, unread, len(row), state)

    @torch.inference_mode()
    def read(self, sequences: Sequence[ThinkerSequence]) -> list[ThinkerSequence]:
        """Read on, the earlier ones first if not all can. Return those that found no room."""
        chunks, crowded_out = self._plan(sequences)
        if chunks:
            hidden = self.batcher.step([each.row for each in chunks], self._embed(chunks))
            for (sequence, chunk), states in zip(chunks.items(), hidden, strict=True):
                del sequence.unread[: len(chunk)]
                if len(sequence.row) - len(chunk) < len(sequence.preamble):
                    self.prefix_cache.share(sequence.preamble, sequence.row)
                if not sequence.unread:
                    sequence.states.append(states[-1])
        return crowded_out

    def see(self, pictures: Sequence[Sequence[Tile]]) -> list[Tensor]:
        """Encode any callers' sliced pictures together. Each gives [embeddings, width]."""
        if not pictures:
            return []
        assert self._vision, "a stage that cannot see is sent no pictures"
        encoded = iter(self._vision.encode([*chain(*pictures)]))
        return [torch.cat([*islice(encoded, len(tiles))]) for tiles in pictures]

    def logits(self, sequences: Sequence[ThinkerSequence]) -> Tensor:
        """For what follows each: [sequences, vocabulary], in fp32."""
        return self._decoder.logits(torch.stack([each.states[-1] for each in sequences])).float()

    def spell(self, sequence: ThinkerSequence, tokens: Sequence[int]) -> str:
        """A character that is split over tokens comes with the last of them."""
        tokenizer = self.vocabulary.tokenizer
        return "".join(sequence.detokenizer.step(tokenizer, token) or "" for token in tokens)

    def thought(self, sequence: ThinkerSequence, where: Place, tokens: list[int]) -> Thought:
        """Hand on the `tokens` that were read last, one at a time."""
        states, sequence.states = sequence.states, []
        hidden = b""
        if tokens:
            hidden = torch.stack(states[-len(tokens) :]).cpu().view(torch.uint8).numpy().tobytes()
        else:  # an interruption may have left half a character
            sequence.detokenizer = _new_detokenizer()
        shape = len(tokens), self._decoder.shape.hidden_size
        text = self.spell(sequence, tokens)
        return Thought(where, text, tokens, self._config.dtype, shape, hidden)

    def _plan(
        self, sequences: Sequence[ThinkerSequence]
    ) -> tuple[dict[ThinkerSequence, list[Entry]], list[ThinkerSequence]]:
        """Prompts share `prefill_tokens`, and end the step's share by needing a clip encoded."""
        chunks, crowded_out = {}, []
        budget, slots = self._config.prefill_tokens, 0
        self._see_ahead(sequences)
        for sequence in sequences:
            self._catch_up(sequence)
            chunk = sequence.unread[:]
            if len(sequence.row) < sequence.prompt_length:
                del chunk[budget:]
                clips = {each for each in map(sequence.lacks, chunk) if isinstance(each, AudioClip)}
                sequence.embeddings |= {clip: self.encoder.encode(clip) for clip in clips}
                del chunk[next((at for at, e in enumerate(chunk) if sequence.lacks(e)), budget) :]
                budget = 0 if clips else budget - len(chunk)
            if not self.prefix_cache.make_room(slots + len(chunk)):
                crowded_out.append(sequence)
            elif chunk:
                chunks[sequence] = chunk
                slots += len(chunk)
        return chunks, crowded_out

    def _see_ahead(self, sequences: Sequence[ThinkerSequence]) -> None:
        """Encode the next picture of each prompt, for as many as fill one batch."""
        wanted, tiles = {}, 0
        for sequence in sequences:
            picture = self.slicer.first(sequence)
            if picture and tiles + picture.grid.tiles <= MAX_BATCH_TILES:
                wanted[sequence], tiles = picture, tiles + picture.grid.tiles
        seen = self.see([*map(self.slicer.take, wanted)])
        for (sequence, picture), embeddings in zip(wanted.items(), seen, strict=True):
            sequence.embeddings[picture] = embeddings

    def _catch_up(self, sequence: ThinkerSequence) -> None:
        """Of callers who arrive together with one preamble, only the first reads it."""
        if len(sequence.row) < len(sequence.preamble):
            row = self.prefix_cache.fork(sequence.session, sequence.preamble)
            if (gained := len(row) - len(sequence.row)) > 0:
                row, sequence.row = sequence.row, row
                del sequence.unread[:gained]
                sequence.cached += gained
            row.truncate(0)

    def _embed(self, chunks: dict[ThinkerSequence, list[Entry]]) -> Sequence[Tensor]:
        flat = [(sequence, entry) for sequence, chunk in chunks.items() for entry in chunk]
        tokens = [0 if isinstance(entry, MediaEntry) else entry for _, entry in flat]
        embeddings = self._decoder.embed(torch.tensor(tokens).to(self._decoder.placement.device))
        media = {
            at: sequence.embeddings[entry.source][entry.at]
            for at, (sequence, entry) in enumerate(flat)
            if isinstance(entry, MediaEntry)
        }
        if media:
            embeddings[list(media)] = torch.stack(list(media.values()))
        pieces: Sequence[Tensor] = embeddings.split([*map(len, chunks.values())])
        return pieces

    def _warm_up(self) -> None:
        second = np.zeros(LISTEN_RATE_HZ, np.float32)
        self.encoder.hear([self.encoder.new_cache()], [second])
        if self._vision:
            self._vision.encode([np.zeros((28, 28, 3), np.uint8)])
        sequence = self.begin(0, (), heard(to_pcm16(second), LISTEN_RATE_HZ), Sampling(), 0)
        while sequence.unread:
            self.read([sequence])
        self.sampler.in_units(self.logits([sequence]), [sequence.sampling_state], 1.1)
        sequence.row.truncate(0)

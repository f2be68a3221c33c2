"""The vocoder runs the encoder, the solver and HiFT on one chunk of each stream in a batch."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from duplex.audio.formats import Samples
from duplex_stages.minicpmo.code2wav.config import (
    FRAME_SAMPLES,
    MEL_BINS,
    OVERLAP_FRAMES,
    RECENT_FRAMES,
    SILENCE,
    FlowShape,
)
from duplex_stages.minicpmo.code2wav.encoder import Encoder, EncoderInputs, EncoderPast
from duplex_stages.minicpmo.code2wav.features import Features
from duplex_stages.minicpmo.code2wav.hift import Hift
from duplex_stages.minicpmo.code2wav.padding import Extent, finish, padded, within
from duplex_stages.minicpmo.code2wav.solver import DitInputs, Solver, SolverPast
from duplex_stages.nn.graphs import RowGraphs, can_capture, upload
from duplex_stages.nn.layers.biased import Layers

Seed = tuple[int, ...]
_OVERLAP = OVERLAP_FRAMES * FRAME_SAMPLES
VOICE_SEED = (0,)
"""A primed voice is shared, so its noise is no session's."""


class Overlap(NamedTuple):
    """An `Overlap` is the end of the chunk before. It is empty at the start of a turn."""

    mel: Tensor
    source: Tensor
    sound: Tensor


@dataclass(frozen=True)
class VocoderState:
    """A `VocoderState` is a voice and how far it has spoken. Each chunk gives a new one."""

    speaker: Tensor
    voice_frames: int
    encoder: EncoderPast
    solver: SolverPast
    overlap: Overlap

    @property
    def shape(self) -> tuple[int, ...]:
        return self.voice_frames, self.solver.frames, len(self.overlap.mel)


class _HiftInputs(NamedTuple):
    """`_HiftInputs` are padded rows, each of which begins with its overlap."""

    mel: Tensor
    hiss: Tensor
    source: Tensor  # of the overlap
    counts: Tensor  # [rows, 2]: the frames of the overlap, and all the frames


class Vocoder:
    """A `Vocoder` primes voices, and turns chunks of codes into sound."""

    def __init__(self, flow: Layers, shape: FlowShape, hift: Hift, steps: int) -> None:
        self.shape = shape
        self._device = flow.placement.device
        self._speaker = flow.linear("spk_embed_affine_layer", MEL_BINS, shape.spk_embed_dim)
        self._encoder = Encoder(flow, shape)
        self._solver = Solver(flow, shape.decoder, steps)
        self._hift = hift
        window = torch.hamming_window(2 * _OVERLAP, periodic=False, device=self._device)
        self._fade_in, self._fade_out = window.chunk(2)
        self._encoder_graphs: RowGraphs[EncoderInputs] | None = None
        self._solver_graphs: RowGraphs[DitInputs] | None = None
        self._hift_graphs: RowGraphs[_HiftInputs] | None = None

    @property
    def pads(self) -> bool:
        """Whether unlike chunks should share a batch. A CPU pays for padding, a GPU for calls."""
        return can_capture(self._device)

    @torch.inference_mode()
    def capture_graphs(self, rows: int, codes: int, voice_frames: int) -> None:
        """On CUDA, prepare for up to `rows` chunks of up to `codes` codes. No more then fit."""
        if can_capture(self._device):
            frames = codes * self.shape.encoder.up_stride
            extent = Extent(rows, frames, voice_frames + RECENT_FRAMES)
            self._encoder_graphs = self._encoder.capture(extent)
            self._solver_graphs = self._solver.capture(extent)
            self._hift_graphs = RowGraphs(self._hift_step, self._hift_inputs(rows, frames))

    @torch.inference_mode()
    def prime(self, voice: Features) -> Generator[None, None, VocoderState]:
        """The stream with which each turn in this voice begins. The work can be paused."""
        frames, mel = len(voice.mel), torch.tensor(voice.mel, device=self._device)[None]
        speaker = self._speaker(normalize(torch.tensor(voice.speaker, device=self._device)[None]))
        codes = [*voice.codes, *[SILENCE] * self.shape.encoder.pre_lookahead_len]
        rough, (encoder,) = self._encoder([codes], [frames], [self._encoder.blank()], frames)
        yield
        conditions = torch.cat((rough, speaker.expand_as(rough), mel), -1)
        upload(noise := torch.empty_like(mel), draw_noise(VOICE_SEED, frames, 0)[0][None])
        blank = self._solver.blank
        _, (solver,) = yield from self._solver(noise, conditions, [frames], [blank], frames)
        nothing = Overlap(mel.new_empty(0, MEL_BINS), mel.new_empty(0), mel.new_empty(0))
        return VocoderState(speaker, frames, encoder, solver, nothing)

    @torch.inference_mode()
    def __call__(
        self,
        streams: Sequence[VocoderState],
        codes: Sequence[Sequence[int]],
        seeds: Sequence[Seed],
        is_last: Sequence[bool],
    ) -> tuple[list[Samples], list[VocoderState]]:
        """Each row's next samples, and its stream after them. It waits once, for those samples.

        Unless a chunk is the last, its final codes are only looked ahead to, and must come again.
        """
        shape, voice_frames = self.shape.encoder, streams[0].voice_frames
        frames = [
            (len(own) - (0 if last else shape.pre_lookahead_len)) * shape.up_stride
            for own, last in zip(codes, is_last, strict=True)
        ]
        encoders = [stream.encoder for stream in streams]
        rough, encoders = self._encoder(codes, frames, encoders, voice_frames, self._encoder_graphs)
        overlaps = [stream.overlap for stream in streams]
        samples = [
            len(overlap.sound) + count * FRAME_SAMPLES
            for overlap, count in zip(overlaps, frames, strict=True)
        ]
        noises, hisses = zip(*map(draw_noise, seeds, frames, samples), strict=True)
        upload(noise := rough.new_empty(rough.shape), padded(noises, rough.shape[1]))
        speakers = torch.stack([stream.speaker for stream in streams]).expand_as(rough)
        conditions = torch.cat((rough, speakers, torch.zeros_like(rough)), -1)
        pasts = [stream.solver for stream in streams]
        mel, solvers = finish(
            self._solver(noise, conditions, frames, pasts, voice_frames, self._solver_graphs)
        )
        sounds, overlaps = self._voice(mel, frames, hisses, overlaps)
        parts = zip(encoders, solvers, overlaps, strict=True)
        after = [
            VocoderState(stream.speaker, voice_frames, *own)
            for stream, own in zip(streams, parts, strict=True)
        ]
        rows = zip(sounds.to("cpu", copy=True).numpy(), samples, is_last, strict=True)
        return [sound[: count if last else count - _OVERLAP] for sound, count, last in rows], after

    def _voice(
        self, mel: Tensor, frames: Sequence[int], hiss: Sequence[Samples], before: Sequence[Overlap]
    ) -> tuple[Tensor, list[Overlap]]:
        """Each row's padded sound, which begins by fading in from its overlap, and its next one."""
        graphs, rows = self._hift_graphs, len(mel)
        inputs = graphs.inputs if graphs else self._hift_inputs(rows, mel.shape[1])
        counts = [(len(b.mel), len(b.mel) + new) for b, new in zip(before, frames, strict=True)]
        upload(inputs.counts, counts)
        upload(inputs.hiss, padded(hiss, inputs.hiss.shape[1]))
        inputs.mel[:rows].zero_()
        for row, (overlap, (held, end)) in enumerate(zip(before, counts, strict=True)):
            torch.cat((overlap.mel, mel[row, : end - held]), out=inputs.mel[row, :end])
            inputs.source[row, : len(overlap.source)] = overlap.source
        sources, sounds = (graphs(rows) if graphs else self._hift_step(inputs)).unbind(1)
        after = []
        for row, (overlap, (held, end)) in enumerate(zip(before, counts, strict=True)):
            if held:
                sounds[row, :_OVERLAP].mul_(self._fade_in).addcmul_(overlap.sound, self._fade_out)
            last = slice(end * FRAME_SAMPLES - _OVERLAP, end * FRAME_SAMPLES)
            ends = inputs.mel[row, :end][-OVERLAP_FRAMES:], sources[row, last], sounds[row, last]
            after.append(Overlap(*map(torch.clone, ends)))
        return sounds, after

    def _hift_inputs(self, rows: int, frames: int) -> _HiftInputs:
        zeros, frames = self._fade_in.new_zeros, OVERLAP_FRAMES + frames
        return _HiftInputs(
            zeros(rows, frames, MEL_BINS),
            zeros(rows, frames * FRAME_SAMPLES),
            zeros(rows, _OVERLAP),
            zeros(rows, 2, dtype=torch.int64),
        )

    def _hift_step(self, inputs: _HiftInputs) -> Tensor:
        """-> [rows, 2, samples]: the source, and the sound"""
        held, frames = inputs.counts.unbind(1)
        source = self._hift.excite(inputs.mel, inputs.hiss, frames)
        is_held = within(held * FRAME_SAMPLES, _OVERLAP)
        source[:, :_OVERLAP] = torch.where(is_held, inputs.source, source[:, :_OVERLAP])
        return torch.stack((source, self._hift.filter(inputs.mel, source, frames)), 1)


def draw_noise(seed: Seed, frames: int, samples: int) -> tuple[Samples, Samples]:
    """For the solver and for HiFT. It is the same on any device, and in any company."""
    normal = np.random.default_rng(seed).standard_normal
    return normal((frames, MEL_BINS), np.float32), normal(samples, np.float32)

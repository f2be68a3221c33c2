"""Code2Wav is described by its stage's config keys, and by the sizes in the checkpoint."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from duplex.stage.checking import Footprint
from duplex.stage.contract import Count
from duplex_stages.minicpmo.stage_config import MiniCPMConfig

RATE_HZ = 24000
MEL_BINS = 80
FRAME_SAMPLES = 480  # of a mel frame
SILENCE = 4218  # the code that stands for silence
OVERLAP_FRAMES = 8
"""The end of each chunk is held back, and made again with the next to be faded into it."""
RECENT_FRAMES = 100
"""Attention looks back over as many frames as the voice's clip has, and this many more."""
_WEIGHTS_BYTES, _CACHE_BYTES_PER_S = 700_000_000, 66_000_000
_CODES_PER_S = 25
ChunkCodes = Annotated[int, Meta(ge=5, le=250)]


class FlowEncoderShape(msgspec.Struct, frozen=True, kw_only=True):
    """A `FlowEncoderShape` is the `encoder` table of flow.yaml."""

    output_size: Count
    attention_heads: Count
    linear_units: Count
    num_blocks: Count
    num_up_blocks: Count
    pre_lookahead_len: Count = 3
    up_stride: Count = 2
    # Choices that leave no trace in the tensors, and of which only one is implemented.
    input_layer: Literal["linear"] = "linear"
    pos_enc_layer_type: Literal["rel_pos_espnet"] = "rel_pos_espnet"
    activation_type: Literal["swish"] = "swish"
    normalize_before: bool = True

    def __post_init__(self) -> None:
        if not self.normalize_before:
            raise ValueError("normalize_before must be true")


class DitShape(msgspec.Struct, frozen=True, kw_only=True):
    """A `DitShape` is the `estimator` table of flow.yaml."""

    hidden_size: Count
    depth: Count
    num_heads: Count
    head_dim: Count
    mlp_ratio: float = 4.0


class SolverShape(msgspec.Struct, frozen=True, kw_only=True):
    """A `SolverShape` is the `decoder` table of flow.yaml."""

    estimator: DitShape
    inference_cfg_rate: float = 0.7


class FlowShape(msgspec.Struct, frozen=True, kw_only=True):
    """A `FlowShape` is the `flow` table of flow.yaml."""

    input_size: Count
    vocab_size: Count
    spk_embed_dim: Count
    encoder: FlowEncoderShape
    decoder: SolverShape

    @property
    def code_rate_hz(self) -> float:
        return RATE_HZ / FRAME_SAMPLES / self.encoder.up_stride


class HiftShape(msgspec.Struct, frozen=True):
    """A `HiftShape` is read off the tensors, since hift.pt comes with no config."""

    width: int
    pitch_width: int


class Code2WavConfig(MiniCPMConfig, frozen=True, kw_only=True):
    """A `Code2WavConfig` sets the solver's steps, the chunk sizes and the room for voices."""

    # Off, a GPU runs each step as it is written, which is slower but starts sooner.
    cuda_graphs: bool = True
    # Each step of the solver is a pass of the DiT, and those are most of the stage's work.
    solver_steps: Annotated[int, Meta(ge=1, le=50)] = 10
    chunk_codes: ChunkCodes = 25
    # A turn-based reply starts with this. Its sound, four codes less, must last until the next.
    first_chunk_codes: ChunkCodes = 10
    # Every clip is cut or padded to this length, so that any voices can share a batch.
    voice_s: Annotated[int, Meta(ge=2, le=30)] = 6
    # The default is not counted. At the published size, each takes 66 MB a second of `voice_s`.
    max_voices: Count = 8
    # A new clip's features are taken beside the running calls, on threads of their own.
    voice_threads: Count = 1

    def footprint(self) -> Footprint | None:
        """The default voice is counted with the weights. Each further voice takes as much."""
        if not self.has_published_size():
            return None
        seconds = self.voice_s + RECENT_FRAMES * FRAME_SAMPLES // RATE_HZ
        voice_bytes = self.voice_s * _CACHE_BYTES_PER_S
        # A row of the DiT's inputs holds one of the ten steps' keys, for the past and the chunk.
        padded_s = seconds + self.chunk_codes / _CODES_PER_S
        caller_bytes = round((seconds + padded_s / 10) * _CACHE_BYTES_PER_S)
        return Footprint(self.device, _WEIGHTS_BYTES + voice_bytes, caller_bytes)

    def captures_graphs(self) -> bool:
        return self.cuda_graphs and self.device != "cpu"

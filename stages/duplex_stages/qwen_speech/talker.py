"""A Talker draws a whole frame from its backbone's last state, on CUDA as one graph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import silu

from duplex_stages.nn.graphs import RowGraphs, can_capture, upload
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import Linear
from duplex_stages.nn.paged.decoder import Backbone
from duplex_stages.nn.sampling import SteadySampler
from duplex_stages.nn.shape import DecoderShape
from duplex_stages.options import ModelConfig
from duplex_stages.qwen_speech.config import CodeSampling, TalkerSampling
from duplex_stages.qwen_speech.predictor import CodePredictor

NOT_FINITE = -1
"""This stands for the first code of a row whose logits were not finite."""


class Controls:
    """`Controls` hold all that decides one row's next frame, in a line that is copied at once."""

    def __init__(self, talker: "Talker", first: TalkerSampling, rest: CodeSampling) -> None:
        self.line = np.zeros(sum(talker.control_sizes), np.float32)
        ends = np.cumsum(talker.control_sizes[:-1])
        settings, self.may_end, self.draws, self.drawn = np.split(self.line, ends)
        settings[:4] = first.temperature, first.top_k, first.top_p, first.repetition_penalty
        settings[4:] = rest.temperature, rest.top_k, rest.top_p


class _FrameInputs(NamedTuple):
    """`_FrameInputs` hold each row's last state, and the line of its `Controls`."""

    hidden: Tensor
    controls: Tensor


class Talker:
    """A `Talker` holds the weights of the code side. Each model makes its own rows of text."""

    @torch.inference_mode()
    def __init__(
        self,
        backbone: Backbone,
        predictor: DecoderShape,
        layers: Layers,
        *,
        codebooks: int,
        end_code: int,
        config: ModelConfig,
    ) -> None:
        """`layers` are those under "talker.", and up to `batch_size` rows draw at once."""
        self.backbone, self.codebooks, self.end_code = backbone, codebooks, end_code
        self.rows = rows = config.batch_size
        size, width = backbone.shape.vocab_size, backbone.shape.hidden_size
        self.control_sizes = 7, 1, codebooks, size
        self._table = layers.tensor("model.codec_embedding.weight", size, width)
        self._head = layers.placement.linear(layers.tensor("codec_head.weight", size, width))
        under = layers.under("code_predictor")
        self._predictor = CodePredictor(predictor, under, width, codebooks, config)
        codes = torch.arange(size, device=self._table.device)
        self._is_mark, self._is_end = codes >= predictor.vocab_size, codes == end_code
        self.sample = SteadySampler(size, codes.device)
        self._graphs: RowGraphs[_FrameInputs] | None = None
        if can_capture(codes.device):
            controls = torch.ones(rows, sum(self.control_sizes), device=codes.device)
            inputs = _FrameInputs(self._table.new_zeros(rows, width), controls)
            self._graphs = RowGraphs(lambda own: self.step(*own), inputs)

    def embed(self, codes: Sequence[int]) -> Tensor:
        """First codes, marks or speakers -> [len(codes), width]"""
        return self._table[list(codes)]

    def embed_frames(self, frames: Tensor) -> Tensor:
        """[frames, codebooks] -> the sum of each one's embeddings [frames, width]"""
        return self._predictor.embed(frames[:, 1:]).add_(self._table[frames[:, 0]])

    def draw(self, hidden: Tensor, controls: NDArray[np.float32]) -> Tensor:
        """[rows, width] and the rows' lines -> [rows, codebooks], good until the next call."""
        if not self._graphs:
            return self.step(hidden, torch.from_numpy(controls))
        self._graphs.inputs.hidden[: len(hidden)] = hidden
        upload(self._graphs.inputs.controls, controls)
        return self._graphs(len(hidden))

    def step(self, hidden: Tensor, controls: Tensor) -> Tensor:
        """This is what a graph holds, so it neither waits for the device nor branches on data."""
        settings, may_end, draws, drawn = controls.split(self.control_sizes, dim=1)
        logits, penalty = self._head(hidden).float(), settings[:, 3:4]
        checked = [logits]
        logits = torch.where(drawn > 0, torch.minimum(logits / penalty, logits * penalty), logits)
        logits.masked_fill_(self._is_mark & ~(self._is_end & (may_end > 0)), -torch.inf)
        temperature, top_k, top_p = settings[:, :3].unbind(1)
        first = self.sample(logits, temperature, top_k.long(), draws[:, 0], top_p)
        temperature, top_k, top_p = settings[:, 4:].unbind(1)
        top_k = top_k.long()

        def draw(book: int, scores: Tensor) -> Tensor:
            checked.append(scores[:, :1])  # a state that has overflowed spoils every score
            return self.sample(scores, temperature, top_k, draws[:, book], top_p)

        rest = self._predictor(hidden, torch.embedding(self._table, first), draw)
        is_finite = torch.cat(checked, dim=1).isfinite().all(dim=1)
        return torch.stack([first.masked_fill(~is_finite, NOT_FINITE), *rest], dim=1)


def text_projection(layers: Layers, inputs: int, inner: int, width: int) -> Linear:
    """Return the two layers that bring a row of text to the Talker's width."""
    up, down = layers.linear("linear_fc1", inner, inputs), layers.linear("linear_fc2", width, inner)
    return lambda x: down(silu(up(x)))

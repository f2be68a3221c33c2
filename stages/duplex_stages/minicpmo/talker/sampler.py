"""Codes are drawn on the Talker's device, for all rows at once, so that only they are read back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from duplex_stages.minicpmo.talker.config import CodeSampling
from duplex_stages.minicpmo.talker.model import Talker
from duplex_stages.nn.graphs import RowGraphs, upload

NOT_FINITE = -1
"""A row gets this in place of a code if its logits are not finite."""
_MIN_CANDIDATES = 3


class Draw(NamedTuple):
    """A `Draw` is all that decides one row's next code, beside its hidden state."""

    temperature: float
    top_k: int  # 0 keeps all
    chance: float  # from the row's own generator, below 1
    may_end: bool
    recent: Sequence[int]


class _SamplerInputs(NamedTuple):
    """`_SamplerInputs` hold each row's state, and its `Draw` with `recent` padded by -1."""

    hidden: Tensor
    draws: Tensor


class CodeSampler:
    """A `CodeSampler` is the Talker's head, the repetition penalty and the draw, as one step."""

    def __init__(self, talker: Talker, sampling: CodeSampling) -> None:
        self._talker, self._sampling = talker, sampling
        self._codes = talker.shape.num_audio_tokens
        self._graphs: RowGraphs[_SamplerInputs] | None = None

    @torch.inference_mode()
    def capture_graphs(self, rows: int) -> None:
        """The graphs rank all the codes, since any row may ask for any `top_k`."""
        inputs = self._inputs(rows, self._sampling.repetition_window)
        self._graphs = RowGraphs(lambda own: self._step(own, self._codes), inputs)

    @torch.inference_mode()
    def __call__(self, hidden: Sequence[Tensor], draws: Sequence[Draw]) -> list[int]:
        """Each row's code, given its last hidden state [width]."""
        graphs, rows = self._graphs, len(draws)
        inputs = graphs.inputs if graphs else self._inputs(rows, max(len(d.recent) for d in draws))
        table = np.full((rows, inputs.draws.shape[1]), -1.0)
        for line, (temperature, top_k, chance, may_end, recent) in zip(table, draws, strict=True):
            top_k = min(top_k or self._codes, self._codes) if temperature else 1
            line[: 4 + len(recent)] = temperature or 1, top_k, chance, may_end, *recent
        upload(inputs.draws, table)
        torch.stack(list(hidden), out=inputs.hidden[:rows])
        if graphs:
            return graphs(rows).tolist()
        # Ranking is most of the work, so a CPU does no more of it than these rows need.
        keeps_all = self._sampling.top_p == 1 and table[:, 1].min() == self._codes
        return self._step(inputs, 0 if keeps_all else int(table[:, 1].max())).tolist()

    def _inputs(self, rows: int, window: int) -> _SamplerInputs:
        backbone = self._talker.backbone
        hidden = backbone.placement.tensor(torch.zeros(rows, backbone.shape.hidden_size))
        return _SamplerInputs(hidden, hidden.new_ones(rows, 4 + window, dtype=torch.float64))

    def _step(self, inputs: _SamplerInputs, ranked: int) -> Tensor:
        """The nucleus is measured on all codes, before the cut to `top_k`, as the makers do."""
        temperature, top_k, chance, may_end = inputs.draws[:, :4].split(1, dim=1)
        logits, recent = self._talker.logits(inputs.hidden).double(), inputs.draws[:, 4:].long()
        logits[:, self._talker.end_code, None].masked_fill_(may_end == 0, -torch.inf)
        repeats = torch.zeros_like(logits)
        repeats.scatter_add_(1, recent.clamp(min=0), (recent >= 0).double())
        penalty = torch.pow(self._sampling.repetition_penalty, repeats)
        logits = torch.minimum(logits / penalty, logits * penalty)
        best = logits.amax(1, keepdim=True)
        odds = ((logits - best) / temperature).exp_()
        if ranked:
            likeliest, codes = odds.topk(ranked)
            nucleus = self._sampling.top_p * odds.sum(1, keepdim=True)
            size = 1 + (likeliest.cumsum(1) < nucleus).sum(1, keepdim=True)
            is_kept = torch.arange(ranked, device=odds.device) < top_k.minimum(
                size.clamp(min=_MIN_CANDIDATES)
            )
            odds = torch.zeros_like(odds).scatter_(1, codes, likeliest * is_kept)
        # In the order of the codes, so that rounding, which differs with the batch, cannot
        # reorder near ties.
        cumulative = odds.cumsum(1)
        drawn = (cumulative[:, :-1] <= chance * cumulative[:, -1:]).sum(1)
        return torch.where(best[:, 0].isfinite(), drawn, NOT_FINITE)

"""Each row samples from its own generator, so its neighbours cannot change its tokens."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from duplex_stages.options import TokenSampling

DRAW_BITS = 24
_MAX_CANDIDATES = 512  # a step has one shape, whatever its rows ask for
_NOISE_STARTS = 2**20


def penalise_(logits: Tensor, histories: Sequence[Sequence[int]], penalty: float) -> None:
    """Make each row's earlier tokens less likely. logits [rows, vocabulary]"""
    rows = [row for row, history in enumerate(histories) for _ in history]
    if penalty != 1 and rows:
        tokens = [token for history in histories for token in history]
        at = tuple(torch.tensor([rows, tokens], device=logits.device))
        logits[at] = torch.minimum(logits[at] / penalty, logits[at] * penalty)


def sample(logits: Tensor, generators: Sequence[random.Random], settings: TokenSampling) -> Tensor:
    """logits [rows, vocabulary] -> tokens [rows]. Temperature 0 is greedy; top_k 0 keeps all."""
    if settings.temperature == 0:
        return logits.argmax(dim=1)
    best, tokens = logits.topk(min(settings.top_k or logits.shape[1], logits.shape[1]))
    cumulative = (best.float() / settings.temperature).softmax(dim=1).cumsum(dim=1)
    # The nucleus ends with the token that takes the running total to top_p.
    last = (cumulative < settings.top_p).sum(dim=1, keepdim=True).clamp(max=tokens.shape[1] - 1)
    draws = torch.tensor([[generator.random()] for generator in generators], device=logits.device)
    chosen = (cumulative < draws * cumulative.gather(1, last)).sum(dim=1, keepdim=True)
    return tokens.gather(1, chosen).squeeze(1)


def sample_each(
    logits: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    draws: Tensor,
    top_ps: Tensor | None = None,
) -> Tensor:
    """As `sample`, but with settings for each row, and with nothing that a graph cannot hold.

    The others are [rows]. A draw is `DRAW_BITS` random bits from the row's own generator.
    """
    tokens, _, cumulative, last = _candidates(logits, temperatures, top_ks, top_ps)
    drawn = cumulative.gather(1, last) * (draws[:, None] / 2**DRAW_BITS)
    return tokens.gather(1, (cumulative < drawn).sum(dim=1, keepdim=True)).squeeze(1)


class SteadySampler:
    """A `SteadySampler` draws with the chances of `sample_each`, but rounding seldom moves a draw.

    Among many likely tokens, the least rounding reorders them, and so changes which one a draw
    lands on. Here each token has Gumbel noise of its own, and the highest sum wins.
    """

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        noise = np.random.default_rng(0).gumbel(size=_NOISE_STARTS + vocabulary)
        self._noise = torch.tensor(noise, dtype=torch.float32, device=device)
        self._ranks = torch.arange(_MAX_CANDIDATES, device=device)

    def __call__(
        self, logits: Tensor, temperatures: Tensor, top_ks: Tensor, draws: Tensor, top_ps: Tensor
    ) -> Tensor:
        tokens, scaled, _, last = _candidates(logits, temperatures, top_ks, top_ps)
        scaled += self._noise[draws[:, None].long() % _NOISE_STARTS + tokens]
        scaled.masked_fill_(self._ranks[: tokens.shape[1]] > last, -torch.inf)
        return tokens.gather(1, scaled.argmax(dim=1, keepdim=True)).squeeze(1)


def _candidates(
    logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The best tokens, their scaled logits and running weights, and the last rank that may win."""
    best, tokens = logits.topk(min(_MAX_CANDIDATES, logits.shape[1]))
    scaled = (best.float() - best[:, :1]) / temperatures[:, None].clamp(min=1e-6)
    cumulative = scaled.exp().cumsum(dim=1)
    last = torch.where(temperatures > 0, top_ks, 1).clamp(1, tokens.shape[1])[:, None] - 1
    if top_ps is not None:
        nucleus = cumulative.gather(1, last) * top_ps[:, None]
        last = (cumulative < nucleus).sum(dim=1, keepdim=True)
    return tokens, scaled, cumulative, last

"""Choosing tokens. Each row draws from its own generator, so its neighbours cannot change it."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor


def penalise_(logits: Tensor, histories: Sequence[Sequence[int]], penalty: float) -> None:
    """Make each row's earlier tokens less likely. logits [rows, vocabulary]"""
    rows = [row for row, history in enumerate(histories) for _ in history]
    if penalty != 1 and rows:
        tokens = [token for history in histories for token in history]
        at = tuple(torch.tensor([rows, tokens], device=logits.device))
        logits[at] = torch.minimum(logits[at] / penalty, logits[at] * penalty)


def sample(
    logits: Tensor,
    generators: Sequence[random.Random],
    *,
    temperature: float,
    top_k: int,
    top_p: float,
) -> Tensor:
    """logits [rows, vocabulary] -> tokens [rows]. Temperature 0 is greedy; top_k 0 keeps all."""
    if temperature == 0:
        return logits.argmax(dim=1)
    best, tokens = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
    cumulative = (best.float() / temperature).softmax(dim=1).cumsum(dim=1)
    # The nucleus ends with the token that takes the running total to top_p.
    last = (cumulative < top_p).sum(dim=1, keepdim=True).clamp(max=tokens.shape[1] - 1)
    draws = torch.tensor([[generator.random()] for generator in generators], device=logits.device)
    chosen = (cumulative < draws * cumulative.gather(1, last)).sum(dim=1, keepdim=True)
    return tokens.gather(1, chosen).squeeze(1)

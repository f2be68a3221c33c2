"""Mimi's split quantizer has one semantic codebook, and beside it a chain of acoustic ones."""

from collections.abc import Mapping

import torch
from torch import Tensor

from duplex_stages.codecs.mimi.format import CODEBOOKS
from duplex_stages.nn.layers.linear import Placement

_BRANCHES = ("quantizer.rvq_first", "quantizer.rvq_rest")


class Quantizer:
    """A `Quantizer` finds a latent's nearest centroid in each codebook."""

    def __init__(
        self, tensors: Mapping[str, Tensor], placement: Placement, codebooks: int = CODEBOOKS
    ) -> None:
        both = torch.cat([tensors[f"{branch}.input_proj.weight"] for branch in _BRANCHES])
        self._project = placement.linear(both[:, :, 0])
        books = _centroids(tensors, codebooks)
        self._books = placement.tensor(books).unbind()
        # The nearest centroid c to x has the greatest x.c - c.c / 2.
        self._scores = [placement.linear(book, book.square().sum(1) / -2) for book in books]

    def __call__(self, latents: Tensor) -> Tensor:
        """[rows, width] -> codes [rows, codebooks]"""
        semantic, residual = self._project(latents).chunk(2, dim=1)
        codes = [self._scores[0](semantic).argmax(1), self._scores[1](residual).argmax(1)]
        for book, score in zip(self._books[1:-1], self._scores[2:], strict=True):
            residual = residual - book.index_select(0, codes[-1])
            codes.append(score(residual).argmax(1))
        return torch.stack(codes, dim=1)


class Dequantizer:
    """A `Dequantizer` rebuilds a latent from the centroids that its codes name."""

    def __init__(
        self, tensors: Mapping[str, Tensor], placement: Placement, codebooks: int = CODEBOOKS
    ) -> None:
        both = torch.cat([tensors[f"{branch}.output_proj.weight"] for branch in _BRANCHES], dim=1)
        self._project = placement.linear(both[:, :, 0])
        books = _centroids(tensors, codebooks)
        self._centroids = placement.tensor(books.flatten(0, 1))
        self._starts = torch.arange(codebooks, device=placement.device) * books.shape[1]

    def __call__(self, codes: Tensor) -> Tensor:
        """[rows, codebooks] -> latents [rows, width]"""
        chosen = torch.embedding(self._centroids, codes + self._starts)
        return self._project(torch.cat([chosen[:, 0], chosen[:, 1:].sum(1)], dim=1))


def _centroids(tensors: Mapping[str, Tensor], codebooks: int) -> Tensor:
    """[codebooks, size, dim]. The file has more codebooks than the models speak in."""
    semantic, acoustic = _BRANCHES
    levels = [f"{semantic}.vq.layers.0"]
    levels += [f"{acoustic}.vq.layers.{level}" for level in range(codebooks - 1)]
    sums = torch.stack([tensors[f"{at}._codebook.embedding_sum"] for at in levels])
    usage = torch.stack([tensors[f"{at}._codebook.cluster_usage"] for at in levels])
    return sums.float() / usage.float().clamp(min=1e-5)[:, :, None]

"""This Triton kernel attends over 8-bit rings where they lie, for one new position a row.

With torch's operators, a GPU would first write out each ring in 16 bits, and so move five bytes for
each that this reads. Triton comes with torch's CUDA builds for Linux.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 32


def attend(
    queries: Tensor, store: Tensor, scales: Tensor, starts: Tensor, filled: Tensor
) -> Tensor:
    """queries [rows * heads, dim] and one layer's store and scales -> [rows * heads, dim]

    Each query's keys begin at its entry of `starts`, counted in columns, and `filled` are in use.
    """
    _, both_heads, columns, dim = store.shape
    out, values_at = torch.empty_like(queries), both_heads // 2 * columns
    with torch.cuda.device_of(store):
        kernel[(len(queries),)](queries, store, scales, starts, filled, out, values_at, dim, _BLOCK)
    return out


@triton.jit  # type: ignore[untyped-decorator]
def kernel(  # type: ignore[no-untyped-def]
    queries, store, scales, starts, filled, out, values_at, dim: tl.constexpr, block: tl.constexpr
):
    """Each of `block` lanes keeps a running softmax of its own, and they are merged at the end."""
    head, lanes, channels = tl.program_id(0), tl.arange(0, block), tl.arange(0, dim)
    query = tl.load(queries + head * dim + channels).to(tl.float32) * dim**-0.5
    start, count = tl.load(starts + head).to(tl.int64), tl.load(filled + head)
    best = tl.full((block,), -1e30, tl.float32)
    total, mixed = tl.zeros((block,), tl.float32), tl.zeros((block, dim), tl.float32)
    for first in tl.range(0, count, block, num_stages=3):
        is_filled, at = first + lanes < count, start + first + lanes
        numbers = store + at[:, None] * dim + channels[None, :]
        keys = tl.load(numbers, is_filled[:, None], 0).to(tl.float32)
        values = tl.load(numbers + values_at * dim, is_filled[:, None], 0).to(tl.float32)
        key_scales = tl.load(scales + at, is_filled, 0).to(tl.float32)
        value_scales = tl.load(scales + at + values_at, is_filled, 0).to(tl.float32)
        scores = tl.where(is_filled, tl.sum(keys * query[None, :], 1) * key_scales, -float("inf"))
        new_best = tl.maximum(best, scores)
        kept, odds = tl.exp(best - new_best), tl.exp(scores - new_best)
        best, total = new_best, total * kept + odds
        mixed = mixed * kept[:, None] + values * (odds * value_scales)[:, None]
    shares = tl.exp(best - tl.max(best, 0))
    result = tl.sum(mixed * shares[:, None], 0) / tl.sum(total * shares, 0)
    tl.store(out + head * dim + channels, result.to(out.dtype.element_ty))

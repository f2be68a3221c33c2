"""A mixture of experts sends each token through the few gated MLPs that its router chooses."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

from duplex_stages.nn.layers.linear import Linear, Placement
from duplex_stages.nn.shape import DecoderShape
from duplex_stages.nn.weights import Weights

_GROUPED_KERNELS = (9, 10)  # the CUDA generations that have one: Hopper and Blackwell


def gated_mlp(gate_up: Linear, down: Linear) -> Linear:
    """The first half of what `gate_up` gives is the gate."""

    def run(x: Tensor) -> Tensor:
        gate, up = gate_up(x).chunk(2, dim=1)
        return down(silu(gate).mul_(up))

    return run


def experts_fit_a_graph(placement: Placement) -> bool:
    """Where torch has no kernel for a grouped product, it reads the groups' sizes on the host."""
    if placement.device.type != "cuda":
        return not (placement.packed_fp16 or placement.int8)
    generation, _ = torch.cuda.get_device_capability(placement.device)
    return placement.dtype == torch.bfloat16 and generation in _GROUPED_KERNELS


class Experts:
    """`Experts` sorts its tokens by expert, so no shape depends on what the router chooses."""

    def __init__(
        self, shape: DecoderShape, weights: Weights, at: str, placement: Placement
    ) -> None:
        width, count = shape.hidden_size, shape.experts
        self._chosen, self._renormalises = shape.num_experts_per_tok, shape.norm_topk_prob
        self._router = placement.linear(weights.take(f"{at}.gate.weight", count, width))
        self._numbers = torch.arange(count, device=placement.device)
        matrices = _matrices(shape, weights, f"{at}.experts")
        self._run: Callable[[Tensor, Tensor], Tensor]
        if placement.int8:
            self._run = _in_8_bits(matrices)
        elif placement.packed_fp16:
            self._run = _one_by_one(matrices, placement)
        else:
            self._run = _grouped(matrices, shape, placement)
        self._shared: tuple[Linear, Linear] | None = None
        if inner := shape.shared_expert_intermediate_size:
            mlp = map(placement.linear, _mlp_matrices(weights, f"{at}.shared_expert", width, inner))
            gate = weights.take(f"{at}.shared_expert_gate.weight", 1, width)
            self._shared = gated_mlp(*mlp), placement.linear(gate)

    def __call__(self, x: Tensor) -> Tensor:
        """x [tokens, width] -> [tokens, width]"""
        shares, experts = self._router(x).softmax(1, torch.float32).topk(self._chosen)
        if self._renormalises:
            shares /= shares.sum(1, keepdim=True)
        experts, order = experts.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, self._numbers, right=True, out_int32=True)
        by_expert = self._run(x[order // self._chosen], ends)
        # Adding into each token's row instead would leave the order of the sum to chance on a GPU.
        by_token = torch.empty_like(by_expert).index_copy_(0, order, by_expert)
        mixed = (shares.to(x.dtype)[:, None] @ by_token.view(len(x), self._chosen, -1))[:, 0]
        if self._shared:
            mlp, gate = self._shared
            mixed.addcmul_(mlp(x), gate(x).sigmoid_())
        return mixed


def _grouped(
    matrices: Iterator[tuple[Tensor, Tensor]], shape: DecoderShape, placement: Placement
) -> Callable[[Tensor, Tensor], Tensor]:
    """Two products serve all experts. Expert e takes the rows from `ends[e - 1]` to `ends[e]`."""
    count, width, inner = shape.experts, shape.hidden_size, shape.moe_intermediate_size
    gate_ups = torch.empty(count, 2 * inner, width, device=placement.device, dtype=placement.dtype)
    downs = gate_ups.new_empty(count, width, inner)
    for expert, pair in enumerate(matrices):
        gate_ups[expert], downs[expert] = pair

    def run(x: Tensor, ends: Tensor) -> Tensor:
        gate, up = grouped_mm(x, gate_ups.mT, offs=ends).chunk(2, dim=1)
        return grouped_mm(silu(gate).mul_(up), downs.mT, offs=ends)

    return run


def _one_by_one(
    matrices: Iterator[tuple[Tensor, Tensor]], placement: Placement
) -> Callable[[Tensor, Tensor], Tensor]:
    """A CPU's packed weights have no grouped product."""
    mlps = [gated_mlp(*map(placement.linear, pair)) for pair in matrices]

    def run(x: Tensor, ends: Tensor) -> Tensor:
        stops = ends.tolist()
        groups = zip(mlps, [0, *stops], stops, strict=False)
        return torch.cat([mlp(x[start:stop]) for mlp, start, stop in groups if start < stop])

    return run


def _in_8_bits(matrices: Iterator[tuple[Tensor, Tensor]]) -> Callable[[Tensor, Tensor], Tensor]:
    """A product is a weighted sum of a matrix's columns, so an embedding bag can serve all experts.

    That is two calls for a layer, where most experts have one token and too little work for a call
    of their own. Each column has its own scale, and the inputs are not rounded.
    """
    pack = torch.ops.quantized.embedding_bag_byte_prepack
    add_up = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
    packed = [[pack(matrix.float().T.contiguous()) for matrix in pair] for pair in matrices]
    gate_ups, downs = map(torch.cat, zip(*packed, strict=True))

    def product(table: Tensor, x: Tensor, experts: Tensor) -> Tensor:
        width = x.shape[1]
        columns = (experts[:, None] * width + torch.arange(width)).flatten()
        starts = torch.arange(len(x)) * width
        out: Tensor = add_up(table, columns, starts, per_sample_weights=x.flatten())
        return out

    def run(x: Tensor, ends: Tensor) -> Tensor:
        experts = torch.searchsorted(ends, torch.arange(len(x)), right=True)
        gate, up = product(gate_ups, x, experts).chunk(2, dim=1)
        return product(downs, silu(gate).mul_(up), experts)

    return run


def _matrices(shape: DecoderShape, weights: Weights, at: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Published files have a tensor for each expert, and transformers can save them stacked."""
    count, width, inner = shape.experts, shape.hidden_size, shape.moe_intermediate_size
    if f"{at}.gate_up_proj" not in weights:
        return (_mlp_matrices(weights, f"{at}.{each}", width, inner) for each in range(count))
    gate_ups = weights.take(f"{at}.gate_up_proj", count, 2 * inner, width)
    return zip(gate_ups, weights.take(f"{at}.down_proj", count, width, inner), strict=True)


def _mlp_matrices(weights: Weights, at: str, width: int, inner: int) -> tuple[Tensor, Tensor]:
    gate_up = [weights.take(f"{at}.{name}_proj.weight", inner, width) for name in ("gate", "up")]
    return torch.cat(gate_up), weights.take(f"{at}.down_proj.weight", width, inner)

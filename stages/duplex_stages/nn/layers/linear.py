"""Weights are placed on a device here, and only here are torch's packed formats known."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import structlog
import torch
from torch import Tensor

from duplex.stage.contract import StageError
from duplex_stages.options import ModelConfig

Linear = Callable[[Tensor], Tensor]
_MIN_BLOCKED = 2**20  # for a smaller matrix, calling oneDNN costs more than it saves


@dataclass(frozen=True)
class Placement:
    """A `Placement` says on which device, and in which form, a model keeps its weights."""

    device: torch.device
    dtype: torch.dtype
    # Decoding on a CPU waits on memory, so weights kept in fp16 halve its time. The arithmetic
    # stays fp32, and bf16 weights, as most checkpoints have, fit fp16 almost exactly.
    packed_fp16: bool = False
    # A CPU's BLAS lays the matrix out afresh in each product of a few rows, which can double its
    # time. oneDNN lets us do that once, and keeps fp32.
    blocked: bool = False
    # Large matrices and their inputs are rounded to 8 bits, which changes a product by about 1%.
    int8: bool = False

    def tensor(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype, copy=True)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Return x [tokens, in] -> [tokens, out] for `weight` [out, in]."""
        weight, bias = self.tensor(weight), None if bias is None else self.tensor(bias)
        if self.int8 and weight.numel() >= _MIN_BLOCKED:
            return _in_8_bits(weight, bias)
        if self.packed_fp16 and can_pack_fp16():
            packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
            multiply = torch.ops.quantized.linear_dynamic_fp16.default
            return lambda x: multiply(x, packed)
        if self.blocked and weight.numel() >= _MIN_BLOCKED and _can_block():
            blocks = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
            product = torch.ops.mkldnn._linear_pointwise.default
            return lambda x: product(x, blocks, bias, "none", [], "")
        return partial(torch.nn.functional.linear, weight=weight, bias=bias)

    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> Linear:
        weight, bias = self.tensor(weight), self.tensor(bias)
        return lambda x: torch.layer_norm(x, weight.shape, weight, bias, eps)

    def rms_norm(self, weight: Tensor, eps: float) -> Linear:
        """Normalise the last dimension, and scale by `weight`, which may have several."""
        weight, width = self.tensor(weight), weight.shape[-1]
        if not (weight.is_cpu and weight.dtype == torch.float32):
            return lambda x: torch.rms_norm(x, (width,), None, eps).mul_(weight)
        # On a CPU, torch composes this of a dozen operations. By the vector's length it is four.
        scale, floor = weight * math.sqrt(width), torch.tensor(math.sqrt(eps * width))
        return lambda x: x.div(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor)).mul_(scale)


def place(
    device: str, dtype: str, quantization: str = "none", *, blocked: bool = False
) -> Placement:
    """Return the placement that a stage's config names, if this machine has that device."""
    where = torch.device(device)
    if where.type == "cuda":
        # A bare "cuda" would move whenever another stage in the process chose its own device.
        where = torch.device("cuda", where.index or 0)
        if where.index >= (found := torch.cuda.device_count()):
            raise StageError(f'device is "{device}", but torch finds {found} CUDA devices')
        torch.cuda.set_device(where)
        # cuDNN's attention compiles a plan for every new shape, which stalls a step for 100 ms.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if quantization == "fp16" and not can_pack_fp16():
        structlog.get_logger().warning("torch cannot pack fp16 weights here; keeping them in fp32")
    blocked &= (device, dtype) == ("cpu", "float32")
    return Placement(
        where, getattr(torch, dtype), quantization == "fp16", blocked, quantization == "int8"
    )


@contextmanager
def fitting(config: ModelConfig, model: str, rows: str, context_key: str = "") -> Iterator[None]:
    """Say which keys to lower if the device runs out of memory while a model loads."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StageError(
            f"{config.device} has no room for {model} and {config.batch_size} {rows}: lower "
            f"batch_size{context_key and f' or {context_key}'}"
        ) from error


def _in_8_bits(weight: Tensor, bias: Tensor | None) -> Linear:
    """As in `ort.int8`, both sides are rotated, and each row has its own scale."""
    from duplex_stages.ort.int8 import (
        block_rotation,
    )  # it loads onnx, which nothing else here needs

    rotation = torch.from_numpy(block_rotation(weight.shape[1]))
    weight = (weight.reshape(-1, len(rotation)) @ rotation).view(weight.shape)
    # Without VNNI, two products are summed in 16 bits, which weights of 8 bits would overflow.
    steps = weight.abs().amax(dim=1).clamp(min=1e-12) / (
        127 if torch.cpu._is_vnni_supported() else 63
    )
    values, zeros = (
        (weight / steps[:, None]).round_().to(torch.int8),
        torch.zeros(len(steps)).long(),
    )
    with warnings.catch_warnings(action="ignore"):  # torch means to drop this type of tensor
        rounded = torch._make_per_channel_quantized_tensor(values, steps.double(), zeros, 0)
    packed = torch.ops.quantized.linear_prepack(rounded, None)
    multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default

    def product(x: Tensor) -> Tensor:
        x = torch.mm(x.reshape(-1, len(rotation)), rotation).view(x.shape)
        peaks = x.abs().amax(dim=-1, keepdim=True)
        out: Tensor = multiply(x.div_(peaks), 1 / 127, 128, packed).mul_(peaks)
        return out if bias is None else out.add_(bias)

    return product


@cache
def _can_block() -> bool:
    try:
        torch.ops.mkldnn._reorder_linear_weight(torch.zeros(1, 1), 8)
    except (RuntimeError, AttributeError):
        return False
    return True


@cache
def can_pack_fp16() -> bool:
    try:
        torch.ops.quantized.linear_prepack_fp16(torch.zeros(1, 1), None)
    except (RuntimeError, AttributeError):
        return False
    return True

"""A stage finds which quantization applies to it, and widens FP8 weights as it reads them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from duplex.stage.contract import StageError
from duplex_stages.hub import ModelFiles
from duplex_stages.nn.weights import Checkpoint

Table = Mapping[str, Any]
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def in_scope(own: Table | None, top: Table | None, prefixes: Sequence[str]) -> Table | None:
    """The stage's own block; else the top-level one, unless that lists only others' blocks."""
    if own or not top:
        return own or None
    blocks = top.get("block_name_to_quantize") or []
    if isinstance(blocks, str):
        blocks = blocks.split(",")
    is_ours = any(f"{block.strip()}.".startswith(tuple(prefixes)) for block in blocks)
    return top if is_ours or not blocks else None


class Dequantized(Checkpoint):
    """A `Dequantized` checkpoint gives its FP8 matrices multiplied by their scales.

    They do not stay FP8: they take the memory and the time of the stage's dtype.
    """

    def __init__(
        self, files: ModelFiles, prefixes: tuple[str, ...], scheme: Table | None, owner: str
    ) -> None:
        super().__init__(files, prefixes=prefixes)
        self._owner = owner
        self._is_quantized = scheme is not None
        self._block = _block_size(scheme, owner) if scheme else None

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = super().take(name, *shape)
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            return tensor
        if not (self._is_quantized and tensor.dtype in _FP8 and tensor.ndim == 2):
            raise StageError(
                f"{name} is stored as {tensor.dtype}, which no quantization_config of "
                f"{self._owner} explains"
            )
        # Activations are not quantized here, so their scales have no use.
        self._untaken.pop(f"{name.removesuffix('weight')}input_scale", None)
        return tensor.float().mul_(self._scales(name, *shape))

    def finish(self, ignoring: tuple[str, ...] = ("rotary_emb.inv_freq",)) -> None:
        super().finish(ignoring)

    def _scales(self, weight: str, rows: int, columns: int) -> Tensor:
        """Despite its name, `weight_scale_inv` also multiplies."""
        name = f"{weight}_scale_inv" if f"{weight}_scale_inv" in self else f"{weight}_scale"
        if self._block:
            high, wide = self._block
            grid = super().take(name, math.ceil(rows / high), math.ceil(columns / wide))
            return grid.float()[torch.arange(rows) // high][:, torch.arange(columns) // wide]
        shape = self.shape(name)
        if shape not in ((), (1,), (1, 1), (rows,), (rows, 1)):
            raise StageError(
                f"{name} of {self._owner} has shape {shape}: it is neither one scale nor one for "
                "each row, and the quantization_config gives no block size"
            )
        return super().take(name, *shape).float().reshape(-1, 1)


def _block_size(scheme: Table, whose: str) -> Sequence[int] | None:
    """None where scales are for a tensor or a row. Refuses a scheme that is not FP8."""
    method = scheme.get("quant_method")
    if method == "fp8":
        return scheme.get("weight_block_size")
    if method == "compressed-tensors":
        groups = [group.get("weights") or {} for group in scheme.get("config_groups", {}).values()]
        if {(each.get("type"), each.get("num_bits")) for each in groups} == {("float", 8)}:
            return groups[0].get("block_structure") or None
        method = f"compressed-tensors, {scheme.get('format')}"
    raise StageError(
        f'{whose} is quantized with "{method}", which is not supported: use FP8 ("fp8", or '
        '"compressed-tensors" with 8-bit floats) or unquantized weights'
    )

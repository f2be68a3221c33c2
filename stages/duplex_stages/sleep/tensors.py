"""A tensor gives up its memory by having its storage resized to nothing.

The tensor itself and all its views stay as they are, so a model needs no code for this.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage

_MIN_HOST_BYTES = 1 << 20  # less than this is not worth taking from a tensor on the CPU


def offload(objects: Iterable[object]) -> Callable[[], None]:
    """Empty the tensors among `objects`, and return the function that fills them again.

    A GPU's tensors are kept in host memory, and the CPU's stay where they are. Those that hold only
    zeros, as the state of rows that nobody has, need no keeping on either.
    """
    emptied: list[tuple[UntypedStorage, int, Tensor | None]] = []
    for tensor in objects:
        if not isinstance(tensor, Tensor):
            continue
        if tensor.layout != torch.strided:  # a CPU's packed weights
            continue
        storage = tensor.untyped_storage()
        size = storage.nbytes()  # 0 if another view has led here already
        if not storage.resizable() or size < (1 if tensor.is_cuda else _MIN_HOST_BYTES):
            continue
        is_blank = not _bytes(storage).max()
        if is_blank or tensor.is_cuda:
            emptied.append((storage, size, None if is_blank else _bytes(storage).cpu()))
            storage.resize_(0)
    torch.cuda.empty_cache()

    def restore() -> None:
        while emptied:
            storage, size, kept = emptied.pop()
            storage.resize_(size)
            if kept is None:
                _bytes(storage).zero_()
            else:
                _bytes(storage).copy_(kept)

    return restore


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

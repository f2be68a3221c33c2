"""These stand-ins let a CPU find the faults that a CUDA graph or a second device would show.

    with graphs_on_cpu() as captured:     every `Graphs` records its steps, and replays them
        model = build(); model(...)       then compare with a model that was built outside
    graph = Graph.of(step)                or record one step, refill its inputs, and replay it
    with strict_meta_device():            tensors on "meta" mix with the host's as CUDA's would

They say nothing of CUDA's own kernels, such as which types and alignments those take.
"""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from duplex_stages.nn import graphs

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
_TRANSFERS = {Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__}
_TRANSFERS |= {torch.tensor, Tensor.new_tensor}

# `make gpu` finds its tests by this reason.
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = pytest.param("cuda", marks=needs_gpu)


class UnfitError(BaseException):
    """A graph could not hold the step. It is no `Exception`, so that no stage can swallow it."""


class Graph:
    """A `Graph` replays the operators that it saw, on the same memory, and runs no Python.

    So whatever the step took from the host while it was recorded stays as it was then.
    """

    def __init__(self):
        self.operators, self.replays, self.result = [], 0, None
        self._pool = []

    @classmethod
    def of(cls, step):
        """Record `step()`. What it returned is `result`, which each replay fills anew."""
        with (graph := cls()).recording():
            graph.result = step()
        return graph

    @contextmanager
    def recording(self, pool=None, stream=None):
        """As on CUDA, recording changes no state and computes no result."""
        self._pool = [] if pool is None else pool
        with _NoTransfers(), _Recorder(self.operators) as recorder:
            yield
        with torch.inference_mode():
            for tensor, before in reversed(recorder.overwritten):
                tensor.copy_(before)
            self._spoil()

    @torch.inference_mode()
    def replay(self):
        while self._pool:  # graphs that share a pool overwrite each other's results
            self._pool.pop()._spoil()
        self._pool.append(self)
        self.replays += 1
        for operator, args, kwargs, made in self.operators:
            outputs = operator(*args, **kwargs)
            if made and "empty" not in operator.name():
                for kept, output in zip(made, _tensors(outputs), strict=True):
                    kept.copy_(output)
        return self.result

    def _spoil(self):
        for operator, _, _, made in self.operators:
            if "unsafe" not in operator.name():  # those are views, though they do not say so
                for tensor in made:
                    tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


@contextmanager
def graphs_on_cpu(device="cpu"):
    """Models that are built and run in here take their CUDA path. Gives the list of graphs.

    For a test that is also run with a `device` of "cuda", it then does nothing.
    """
    captured = []
    if device == "cuda":
        yield captured
        return

    def new_graph():
        captured.append(Graph())
        return captured[-1]

    stand_ins = {"CUDAGraph": new_graph, "graph": Graph.recording}
    stand_ins |= {"graph_pool_handle": list, "Stream": object}
    with (
        patch.multiple(torch.cuda, **stand_ins),
        patch.object(graphs, "_DEVICE_TYPES", ("cpu", "meta")),
    ):
        yield captured


@contextmanager
def strict_meta_device():
    """Refuse to mix devices. Meta tensors take no memory, and are read back as zeros.

    Gives a list that gets "read" or "write" for each copy at which the host would wait.
    """
    with _MetaConstants(waits := []), _StrictMeta(waits):
        yield waits


class _MetaConstants(TorchFunctionMode):
    """A new meta tensor drops the host's data without an operator that could be seen."""

    def __init__(self, waits):
        super().__init__()
        self._waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.tensor, Tensor.new_tensor) and result.is_meta:
            self._waits.append("write")
        return result


class _NoTransfers(TorchFunctionMode):
    """On a CPU these reach no operator, since they have nothing to do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _TRANSFERS:
            raise UnfitError(f"{function.__name__} copies between the host and the device")
        return function(*args, **kwargs or {})


class _Decomposing(TorchDispatchMode):
    """It looks inside operators that are made of others, such as `istft`, which waits."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs or {})
        return self.run(operator, args, kwargs or {})


class _Recorder(_Decomposing):
    def __init__(self, operators):
        super().__init__()
        self._operators, self.overwritten = operators, []

    def run(self, operator, args, kwargs):
        if fault := _fault(operator, args, kwargs):
            raise UnfitError(f"{operator} {fault}")
        if operator.is_view or Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        arguments = operator._schema.arguments
        given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
        written = _tensors([given.get(each.name) for each in arguments if each.is_write])
        self.overwritten += [(_alias(tensor), tensor.clone()) for tensor in written]
        outputs = operator(*args, **kwargs)
        made = [] if written else _tensors(outputs)
        self._operators.append((operator, *tree_map_only(Tensor, _alias, (args, kwargs, made))))
        return outputs


def _fault(operator, args, kwargs):
    if operator.overloadpacket in _INDEXING:
        masked = any(index.dtype == torch.bool for index in _tensors(args[1]))
        return masked and "waits for the device to count a mask"
    if operator is aten.lift_fresh.default:
        return args[0].dim() and "copies data from the host"
    if Tag.data_dependent_output in operator.tags:
        return "waits for the device"
    if Tag.dynamic_output_shape in operator.tags and kwargs.get("output_size") is None:
        return "has a shape that depends on data"
    if Tag.nondeterministic_seeded in operator.tags and "attention" not in operator.name():
        return "draws random numbers, which a step must be given"
    if len({tensor.device for tensor in _tensors((args, kwargs)) if tensor.dim()}) > 1 or (
        operator is aten._to_copy.default and kwargs.get("device") not in (None, args[0].device)
    ):
        return "copies between the host and the device"
    return None


class _StrictMeta(_Decomposing):
    def __init__(self, waits):
        super().__init__()
        self._waits = waits

    def run(self, operator, args, kwargs):
        tensors = _tensors((args, kwargs))
        if operator is aten._to_copy.default and kwargs.get("device") not in (None, args[0].device):
            self._waits.append("read" if args[0].is_meta else "write")
            if args[0].is_meta:
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if not any(tensor.is_meta for tensor in tensors):
            return operator(*args, **kwargs)
        if operator is aten.copy_.default:
            if args[0].device != args[1].device and not any(args[2:]):
                self._waits.append("read" if args[1].is_meta else "write")
            return args[0]
        if operator.overloadpacket in _INDEXING and args[0].is_meta:
            tensors = _tensors(args[2:])  # the host may hold the indices
        if any(tensor.is_cpu and tensor.dim() for tensor in tensors):
            raise UnfitError(f"{operator} mixes tensors of the host and of the device")
        return operator(*args, **kwargs)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _alias(tensor):
    """The same memory, with a shape that no later operator can change."""
    return tensor.detach()

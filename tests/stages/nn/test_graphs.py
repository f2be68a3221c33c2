"""The stand-in for CUDA graphs must fail where a real one would, or it proves nothing."""

import numpy as np
import pytest
import torch

from duplex_stages.nn.graphs import Graphs
from tests.support.graphs import CUDA, Graph, UnfitError, graphs_on_cpu, strict_meta_device

UNFIT = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: x if x[0] > 0 else -x,
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "repeats": lambda x: x.repeat_interleave(x.long()),
    "constant": lambda x: x + torch.tensor(1.0),
    "list": lambda x: x[[0, 1]],
    "numpy": lambda x: x + torch.from_numpy(np.ones(8)),
    "noise": lambda x: x + torch.randn(8),
    "istft": lambda x: torch.istft(torch.complex(x, x).expand(3, 8), 4, window=x[:4]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("fault", UNFIT)
def test_a_step_that_a_graph_cannot_hold_is_refused(fault, mode):
    x = torch.ones(8)
    with mode(), pytest.raises(UnfitError):
        Graph.of(lambda: UNFIT[fault](x))


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_replay_sees_new_tensors_and_keeps_old_numbers(device):
    given, total, scale = torch.ones(4, device=device), torch.zeros(4, device=device), [2]
    with graphs_on_cpu(device):
        graphs = Graphs(lambda size: total.add_(given)[:size] * scale[0], [4, 2])
    assert total.tolist() == [2] * 4  # each size was really run once
    given.fill_(10)
    scale[0] = 3
    assert graphs(2).tolist() == [24, 24]
    assert graphs(4).tolist() == [44] * 4


def test_a_result_lasts_only_until_the_next_replay():
    given = torch.ones(4)
    with graphs_on_cpu():
        graphs = Graphs(lambda size: given[:size] + 1, [4, 2])
    first = graphs(4)
    assert graphs(2).tolist() == [2, 2]
    assert first.isnan().all()


def test_the_strict_device_takes_copies_and_indices_from_the_host_and_nothing_else():
    there, here = torch.ones(4, device="meta"), torch.ones(4)
    with strict_meta_device():
        assert there.copy_(here)[here.long()].tolist() == [0] * 4
        with pytest.raises(UnfitError):
            there.gather(0, here.long())

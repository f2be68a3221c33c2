"""With no GPU, Triton can still interpret our kernel, and compile it for one.

`make test-gpu-ready` runs this in an environment that has Triton, with TRITON_INTERPRET=1.
"""

import os
import subprocess
import sys

import pytest
import torch

from duplex_stages.nn.streaming import int8, ring
from tests.stages.nn.streaming.test_ring import DIM, Model, noise

pytestmark = pytest.mark.slow

COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from duplex_stages.nn.streaming.int8_kernel import kernel

types = ["*bf16", "*i8", "*bf16", "*i32", "*i32", "*bf16", "i32", "constexpr", "constexpr"]
aligned = {(at,): [["tt.divisibility", 16]] for at in range(7)}
signature, sizes = dict(zip(kernel.arg_names, types)), {"dim": 128, "block": 32}
source = triton.compiler.ASTSource(kernel, signature, sizes, aligned)
print(len(triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]))
"""


def test_the_kernel_gives_what_torchs_operators_do(monkeypatch):
    def outputs():
        """One ring has wrapped, one ends within its second block, and one has just begun."""
        model = Model(padded=True, capacity=70, dtype=torch.float16, in_8_bits=True)
        model.ring.pinned.fill_(3)
        for slot, count in {0: 69, 1: 40}.items():
            model.ring.store[:, slot, :, :count] = numbers[:, :count]
            model.ring.scales[:, slot, :, :count] = scales[:, :count]
            model.rows.advance(count, slot)
        return torch.cat([model.tick([3, 0, 1], inputs) for inputs in noise(3, 3, 1)])

    numbers, scales = int8.quantize(noise(4, 70)[..., :DIM].half())
    wanted = outputs()
    monkeypatch.setattr(ring._Ragged, "suits", lambda *_: True)
    torch.testing.assert_close(outputs(), wanted, atol=3e-3, rtol=0)


def test_the_kernel_compiles_for_an_h100(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert int(subprocess.check_output([sys.executable, "-c", COMPILE], env=env)) > 1000

"""The kernels for recurrent state, interpreted under the address tracker and compiled for GPUs."""

import pytest
import torch

from specdec_kernels import backends
from specdec_kernels.ops.state import entry_size
from tests.kernels.state_suite import CHECKS, check_the_self_check


@pytest.mark.parametrize(
    "check",
    [pytest.param(check, marks=[pytest.mark.oldest] * (check is check_the_self_check)) for check in CHECKS],
    ids=lambda check: check.__name__,
)
def test_interpreted(tracked, check):
    tracked(check, "triton", "cpu")


def launch_all():
    """At the sizes of Qwen3.5."""
    kernels, shape, table = backends.load("triton", "state"), (16, 32, 128, 128), torch.empty(2, 5).int()
    x, weight, window, inputs = (
        torch.empty(size, dtype=torch.bfloat16) for size in [(9, 8192), (8192, 4), (2, 3, 8192), (2, 4, 8192)]
    )
    matrices, entries = torch.empty(2, *shape[1:]), torch.empty(2, 4, entry_size(*shape))
    key, value, gate = torch.empty(9, 16, 128), torch.empty(9, 32, 128), torch.empty(9, 32)
    kernels.convolve(x, weight, None, window, inputs, table)
    kernels.scan(key, key, value, gate, gate, matrices, entries, table)
    kernels.shift(window[None], inputs[None], table[:, :2].contiguous())
    kernels.replay(matrices[None], entries[None], 16, table[:, :2].contiguous())


@pytest.mark.parametrize("target", [pytest.param("sm_100", marks=pytest.mark.oldest), "gfx942"])
def test_compiled(compiled, target):
    for kernel in compiled(target, launch_all):
        assert not kernel.spills and kernel.wide_loads and kernel.wide_stores, kernel.name
        assert not kernel.fused_products, kernel.name  # they would round differently from the reference

"""The suite of the fused steps on each backend, and their registration with torch."""

import pytest
import torch

from tests.kernels.fusions_suite import CHECKS, draws

each_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)


@each_check
def test_reference(check):
    check("reference", "cpu", large=True)


@pytest.mark.gpu
@each_check
def test_triton(check):
    check("triton", "cuda", large=True)


@pytest.mark.parametrize(
    ("backend", "device"), [("reference", "cpu"), pytest.param("triton", "cuda", marks=pytest.mark.gpu)]
)
def test_registration(backend, device):
    ops, (x, angles) = torch.ops.specdec_kernels, draws(torch.float16, device, (2, 3, 5, 8), (1, 3, 8))
    x = x.transpose(1, 2)
    for op, arguments in [
        (ops.rms_norm, (x, angles[0, 0], 1e-6, "wide")),
        (ops.rotary, (x, x[:, :2], angles, angles)),
        (ops.add_rms_norm, (x, x, angles[0, 0], 1e-6, "wide")),
        (ops.norm_rotary, (x, x[:, :2], angles, angles, angles[0, 0], angles[0, 1], 1e-6, "wide")),
        (ops.qkv_linear, (x, [angles[0, :2]] * 3, [x[0, 0, 0, :2]] * 3)),
        (ops.gated, (x, x, "silu")),
    ]:
        torch.library.opcheck(
            op.default, (*arguments, backend), test_utils=("test_schema", "test_faketensor")
        )

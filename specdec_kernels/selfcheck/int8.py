"""Rounding to int8 and the product with it, against the reference."""

import torch

from specdec_kernels.ops.int8 import int8_linear, quantize


def check(backend: str, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    x, matrix, bias = (
        torch.randn(shape, generator=generator, device="cpu").to(device)
        for shape in ((15, 144), (80, 144), (80,))
    )
    weight, expected = (quantize(matrix, bias, name) for name in (backend, "reference"))
    if not torch.equal(weight.codes, expected.codes):
        raise RuntimeError("its codes differ from the reference's")
    if not torch.allclose(int8_linear(x, weight, backend), int8_linear(x, expected, "reference"), atol=1e-4):
        raise RuntimeError("its output differs from the reference's")

"""Rounding a weight and the product with it, against the reference."""

import torch

from specdec_kernels.ops.packing import quantize
from specdec_kernels.ops.quantized import quantized_linear


def check(backend: str, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    x, matrix, bias = (
        torch.randn(shape, generator=generator, device="cpu").to(device)
        for shape in ((15, 144), (80, 144), (80,))
    )
    for bits in (4, 8):
        weight, expected = (
            quantize(matrix, bits, bias=bias, backend=name) for name in (backend, "reference")
        )
        if not torch.equal(weight.codes, expected.codes):
            raise RuntimeError("its codes differ from the reference's")
        found = quantized_linear(x, weight, backend)
        if not torch.allclose(found, quantized_linear(x, expected, "reference"), atol=1e-4):
            raise RuntimeError("its output differs from the reference's")

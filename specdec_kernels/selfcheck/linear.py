"""The linear op against the reference, and a row alone against the same row in a batch."""

import torch

from specdec_kernels.backends import load


def check(backend: str, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator, dtype=torch.float16, device="cpu")
        for shape in ((70, 144), (80, 144), (80,))
    )
    expected = load("reference", "linear").linear(x, weight, bias)
    linear = load(backend, "linear").linear
    x, weight, bias = x.to(device), weight.to(device), bias.to(device)
    together = linear(x, weight, bias).cpu()
    if not torch.allclose(together, expected, rtol=2e-3, atol=2e-3):
        raise RuntimeError("its output differs from the reference's")
    tall = x.repeat(1 if device.type == "cpu" else 130, 1)  # enough rows for a GPU's largest tiles
    if not all(
        torch.equal(linear(rows, weight, bias)[-len(x) :].cpu(), together[-len(rows) :])
        for rows in (x[-1:], tall)
    ):
        raise RuntimeError("a row's output depends on the other rows")

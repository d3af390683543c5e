"""Norm, rotary and gate against the reference, and a vector's norm alone against the same in a batch."""

import torch
from torch import Tensor

from specdec_kernels.backends import load


def check(backend: str, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 9, 3, 80), (2, 2, 3, 80), (2, 3, 64), (2, 3, 64), (2, 3, 1100), (1100,)
    inputs = [torch.randn(shape, generator=generator, dtype=torch.float16, device="cpu") for shape in shapes]

    def run(name: str, *tensors: Tensor) -> dict[str, Tensor]:
        kernels, (*rotated, x, weight) = load(name, "fusions"), tensors
        return {
            "rotary": torch.cat(kernels.rotary(*rotated), 2).cpu(),
            "norm": kernels.rms_norm(x, weight, 1e-6, "rounded").cpu(),
            "lone norm": kernels.rms_norm(x[1:, 2:], weight, 1e-6, "rounded").cpu(),
            "gate": kernels.gated(x[0], x[1], "silu").cpu(),
        }

    ours, expected = run(backend, *(tensor.to(device) for tensor in inputs)), run("reference", *inputs)
    for name, out in ours.items():
        if not torch.allclose(out, expected[name], rtol=3e-3, atol=1e-5):
            raise RuntimeError(f"its {name} differs from the reference's")
    if not torch.equal(ours["lone norm"], ours["norm"][1:, 2:]):
        raise RuntimeError("a vector's norm depends on the other vectors")

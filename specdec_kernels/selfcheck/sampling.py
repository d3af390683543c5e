"""Sampling against the reference on the same device, whose logarithms round as the kernel's must."""

import torch

from specdec_kernels.backends import load


def check(backend: str, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(3, 2, 9000, generator=generator, device="cpu").bfloat16()
    scores[0, 0, 7000] = scores[2, 0, 5000] = torch.nan
    scores[0, 1] = -torch.inf
    keys = torch.randint(-(2**63), 2**63 - 1, (3, 2), generator=generator, device="cpu")
    greedy = torch.tensor([[False], [False], [True]], device="cpu").repeat(1, 2)
    inputs = [tensor.to(device) for tensor in (scores, keys, greedy)]
    if not torch.equal(*(load(name, "sampling").gumbel_argmax(*inputs) for name in (backend, "reference"))):
        raise RuntimeError("its tokens differ from the reference's")
    counts = torch.tensor([3, 9, 1, 0, 50, 2000], device="cpu")
    shares = torch.tensor([0.1, 0.1, 0.5, 1e-3, 0, 1], dtype=torch.float32, device="cpu")
    warmed = scores.flatten(0, 1)[:, -2112:].float() / 0.7  # with ties, and with low bits that are not zero
    for op, limits in (("keep_top_k", counts), ("drop_tail", shares)):
        rows = [warmed.to(device, copy=True) for _ in range(2)]
        for name, own in zip((backend, "reference"), rows, strict=True):
            getattr(load(name, "sampling"), op)(own, limits.to(device))
        if not torch.equal(*(own.view(torch.int32) for own in rows)):
            raise RuntimeError(f"the scores of its {op} differ from the reference's")

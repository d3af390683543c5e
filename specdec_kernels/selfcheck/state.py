"""A prompt, two drafts and a rollback in both kinds of layer, against the reference."""

import torch
from torch import Tensor

from specdec_kernels.backends import load


def check(backend: str, device: torch.device) -> None:
    found, expected = _run(backend, device), _run("reference", torch.device("cpu"))
    if not all(torch.allclose(*pair, rtol=1e-4, atol=1e-4) for pair in zip(found, expected, strict=True)):
        raise RuntimeError("its outputs or states differ from the reference's")


def _run(backend: str, device: torch.device) -> list[Tensor]:
    kernels, generator = load(backend, "state"), torch.Generator().manual_seed(0)

    def floats(*shape: int) -> Tensor:
        return (torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 0.5).to(device)

    def table(*rows: list[int]) -> Tensor:
        return torch.tensor(rows, dtype=torch.int32, device=device)

    window, inputs = floats(1, 2, 3, 160), floats(1, 2, 4, 160)
    matrices, entries = floats(1, 2, 2, 24, 40), floats(1, 2, 4, 2 * 40 + 24 + 2)
    outputs = []
    for batch in (table([0, 20, 1, 18, 0], [20, 2, 0, 1, 0]), table([0, 2, 0, 0, 1], [2, 1, 1, 0, 2])):
        outputs.append(kernels.convolve(floats(22, 160), floats(160, 4), None, window[0], inputs[0], batch))
        tokens = floats(22, 1, 24), floats(22, 1, 24), floats(22, 2, 40), floats(22, 2), floats(22, 2)
        outputs.append(kernels.scan(*tokens, matrices[0], entries[0], batch))
    kept = table([0, 3], [1, 1])
    kernels.shift(window, inputs, kept)
    kernels.replay(matrices, entries, 1, kept)
    return [tensor.cpu() for tensor in (*outputs, window, matrices)]

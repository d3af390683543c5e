"""Ragged attention against the reference, and a token alone against the same token in a prefill."""

import torch
from torch import Tensor

from specdec_kernels.backends import load
from specdec_kernels.ops.attention import RaggedBatch


def check(backend: str, device: torch.device) -> None:
    generator, page = torch.Generator().manual_seed(0), RaggedBatch.PAGE_SIZE
    batch = RaggedBatch.plan([0, 5, 4 * page - 2], [35, 0, 4], [[2], [0], [3, 1, 6, 4, 5]])
    tokens = batch.num_tokens + 2
    shapes = [(tokens, 4, 32), *[(tokens, 2, 32)] * 2, *[(7, 2, page, 32)] * 2]
    inputs = [torch.randn(shape, generator=generator, dtype=torch.float16, device="cpu") for shape in shapes]

    def run(name: str, tensors: list[Tensor], batch: RaggedBatch) -> Tensor:
        table, attend = batch.table.to(tensors[0].device), load(name, "attention").attend
        out: Tensor = attend(*tensors, table, batch.most_new_tokens, 0.2, 50, 0.0, None)
        return out.cpu()

    ours = [tensor.to(device, copy=True) for tensor in inputs]
    out, expected = run(backend, ours, batch), run("reference", inputs, batch)
    if not all(torch.equal(a.cpu(), b) for a, b in zip(ours[3:], inputs[3:], strict=True)):
        raise RuntimeError("its pages differ from the reference's")
    if not torch.allclose(out, expected, rtol=4e-3, atol=4e-3):
        raise RuntimeError("its output differs from the reference's")
    alone = [tensor[21:22] for tensor in ours[:3]] + ours[3:]
    if not torch.equal(run(backend, alone, RaggedBatch.plan([21], [1], [[2]])), out[21:22]):
        raise RuntimeError("a token's output depends on the other tokens of the call")
    ours[2][37] = torch.nan
    if not torch.equal(run(backend, ours, batch)[:37], out[:37]):
        raise RuntimeError("a value that is NaN reaches earlier tokens")

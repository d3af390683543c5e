"""Ragged attention against the reference: a prefill, an idle row, a row that crosses a page, spare tokens."""

import torch

from specdec_kernels.backends import load
from specdec_kernels.ops.attention import RaggedBatch


def check(backend: str, device: torch.device) -> None:
    generator, page = torch.Generator().manual_seed(0), RaggedBatch.PAGE_SIZE
    batch = RaggedBatch.plan([0, 5, page - 2], [35, 0, 4], [[2], [0], [3, 1]])
    tokens = batch.num_tokens + 2
    shapes = [(tokens, 4, 32), *[(tokens, 2, 32)] * 2, *[(4, 2, page, 32)] * 2]
    inputs = [torch.randn(shape, generator=generator, dtype=torch.float16, device="cpu") for shape in shapes]

    def run(name: str, where: torch.device) -> list[torch.Tensor]:
        tensors = [tensor.to(where, copy=True) for tensor in (*inputs, batch.table)]
        out = load(name, "attention").attend(*tensors, batch.most_new_tokens, 0.2, 50, 0.0, None)
        return [tensor.cpu() for tensor in (out, *tensors[3:5])]

    out, *pages = run(backend, device)
    expected, *expected_pages = run("reference", torch.device("cpu"))
    if not all(map(torch.equal, pages, expected_pages)):
        raise RuntimeError("its pages differ from the reference's")
    if not torch.allclose(out, expected, rtol=4e-3, atol=4e-3):
        raise RuntimeError("its output differs from the reference's")

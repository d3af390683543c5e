"""Every kernel of the realign family, once, against the reference on the CPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from specdec_kernels import accept, gather_rows, realign, rebuild


def check(backend: str, device: torch.device) -> None:
    actual, expected = _results(backend, device), _results("reference", torch.device("cpu"))
    for (op, ours), (_, theirs) in zip(actual, expected, strict=True):
        if not all(torch.equal(a.cpu(), b) for a, b in zip(ours, theirs, strict=True)):
            raise RuntimeError(f"{op} differs from the reference")


def _results(backend: str, device: torch.device) -> Iterator[tuple[str, tuple[Tensor, ...]]]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(1, 2**15, shape, generator=generator, dtype=dtype, device="cpu").to(device)

    # Rows span several tiles. They move right, move left, and have holes that send them both ways.
    keep = torch.ones(3, 320, dtype=torch.bool, device="cpu")
    keep[0, -20:] = keep[1, :9] = keep[2, 5::7] = False
    keep = keep.to(device)
    kv = [random(3, heads, 320, 64, dtype=torch.int16) for heads in (2, 1)]
    yield "realign", (*realign(kv, keep, backend, width=312, start=2)[1:], *kv)

    gather_rows(kv, [1, 0, 0], backend)
    yield "gather_rows", tuple(kv)
    yield "rebuild", rebuild(random(3, 320), keep, 7, backend, width=312)

    logits = random(3, 3, 20000).cpu().bfloat16()  # rounding makes ties, also between blocks
    logits[1, 1, 15000] = torch.nan
    draft = logits.argmax(-1)[:, :2]
    draft[1, 1] = draft[2, 0] = -1
    yield "accept", accept(logits.to(device), draft.to(device), backend)

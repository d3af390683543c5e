"""The workloads of the kernel microbenchmark, and the PyTorch code that the kernels are compared with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import specdec_kernels

DTYPE = torch.bfloat16
DRAFTS = 5


class Model(NamedTuple):
    name: str
    layers: int
    heads: int
    head_size: int
    vocabulary: int

    def cache_bytes(self, batch: int, length: int) -> int:
        return 2 * self.layers * batch * self.heads * length * self.head_size * DTYPE.itemsize


@dataclass
class Workload:
    traffic: int  # the bytes that must be read plus those that must be written
    calls: dict[str, Callable[[], object]]  # these can be captured in a CUDA graph
    eager_calls: dict[str, Callable[[], object]] = field(default_factory=dict)


def after_a_round(model: Model, batch: int, length: int, device: torch.device, names: list[str]) -> Workload:
    """Rows with up to a quarter of padding reject up to five drafts, and take the cheapest start."""
    generator = torch.Generator().manual_seed(0)
    first = torch.randint(length // 4 + 1, (batch,), generator=generator)
    end = length - torch.randint(DRAFTS + 1, (batch,), generator=generator)
    return _realign(model, length, first - first.min(), end, None, device, names)


def every_slot_moves(
    model: Model, batch: int, length: int, device: torch.device, names: list[str]
) -> Workload:
    """The worst case: full rows all shift right by one."""
    first = torch.zeros(batch, dtype=torch.int64)
    return _realign(model, length, first, first + length - 1, 1, device, names)


def gather_rows(model: Model, batch: int, length: int, device: torch.device, names: list[str]) -> Workload:
    """The first row leaves, and the others move up."""
    kv, copy = _cache(model, batch, length, device)
    index = list(range(1, batch))
    calls = {name: partial(specdec_kernels.gather_rows, kv, index, name) for name in names}
    on_device = torch.tensor(index, device=device)
    baselines = {"copy": copy, "torch_gather": lambda: [tensor.index_select(0, on_device) for tensor in kv]}
    return Workload(2 * model.cache_bytes(batch - 1, length), {**baselines, **calls})


def rebuild(model: Model, batch: int, length: int, device: torch.device, names: list[str]) -> Workload:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.vocabulary, (batch, length), generator=generator).to(device)
    keep = (torch.rand(batch, length, generator=generator) < 0.9).to(device)
    calls = {name: partial(specdec_kernels.rebuild, ids, keep, 0, name, width=length) for name in names}
    return Workload(keep.nbytes + 4 * ids.nbytes, {**calls})


def accept(model: Model, batch: int, length: int, device: torch.device, names: list[str]) -> Workload:
    """Every draft is right, so that no backend can stop early."""
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.randn(batch, DRAFTS + 1, model.vocabulary, generator=generator, dtype=DTYPE, device=device)
    draft = logits.argmax(-1)[:, :-1]
    calls = {name: partial(specdec_kernels.accept, logits, draft, name) for name in names}
    return Workload(logits.nbytes, {**calls})


def _cache(
    model: Model, batch: int, length: int, device: torch.device
) -> tuple[list[Tensor], Callable[[], object]]:
    """A cache, and one `copy_` of it into memory that is already mapped."""
    shape = (2 * model.layers, batch, model.heads, length, model.head_size)
    whole = torch.ones(shape, dtype=DTYPE, device=device)
    return list(whole), partial(torch.zeros_like(whole).copy_, whole)


def _realign(
    model: Model,
    length: int,
    first: Tensor,
    end: Tensor,
    start: int | None,
    device: torch.device,
    names: list[str],
) -> Workload:
    """Row i's live slots are `first[i] : end[i]`. As in the decoder, the caller knows the width and start."""
    columns, counts = torch.arange(length), end - first
    keep, width = (columns >= first[:, None]) & (columns < end[:, None]), int(counts.max())
    if start is None:
        probe = specdec_kernels.realign([torch.zeros(len(keep), 1, length, 1)], keep, "reference")
        start = int(probe.kv[0].storage_offset())
    moved, zeroed = int(counts[end != start + width].sum()), int((width - counts).sum())

    kv, copy = _cache(model, len(keep), length, device)
    spans = list(zip(first.tolist(), end.tolist(), strict=True))
    keep, first, end = keep.to(device), first.to(device), end.to(device)
    calls = {
        name: partial(specdec_kernels.realign, kv, keep, name, width=width, start=start) for name in names
    }
    return Workload(
        (2 * moved + zeroed) * model.cache_bytes(1, 1),
        {"copy": copy, **calls, "torch_gather": partial(torch_gather, kv, first, end, width)},
        {
            "torch_rows": partial(torch_rows, kv, spans, width, start),
            "allocate_per_row": partial(allocate_per_row, kv, first, end),
        },
    )


def torch_gather(kv: Sequence[Tensor], first: Tensor, end: Tensor, width: int) -> list[Tensor]:
    """Good PyTorch for a GPU: two kernels per tensor, on whole slots, with one index shared by all layers."""
    batch, heads, length, _ = kv[0].shape
    sources = (end[:, None] + torch.arange(-width, 0, device=end.device))[:, None]  # [B, 1, W]
    offsets = torch.arange(batch * heads, device=end.device).view(batch, heads, 1) * length
    index, padding = (offsets + sources.clamp(min=0)).flatten(), (sources < first[:, None, None])[..., None]
    gathered = (tensor.view(torch.int64).flatten(0, 2).index_select(0, index) for tensor in kv)
    return [new.view(batch, heads, width, -1).masked_fill_(padding, 0).view(DTYPE) for new in gathered]


def torch_rows(kv: Sequence[Tensor], spans: list[tuple[int, int]], width: int, start: int) -> list[Tensor]:
    """Good PyTorch for a CPU: in place, with lengths known on the host, and rows that stay left alone."""
    stop = start + width
    for tensor in kv:
        for row, (first, end) in zip(tensor, spans, strict=True):
            begin = stop - (end - first)
            if end != stop:
                row[:, begin:stop] = row[:, first:end].clone()
            if begin > start:
                row[:, start:begin] = 0
    return [tensor[:, :, start:stop] for tensor in kv]


def allocate_per_row(kv: Sequence[Tensor], first: Tensor, end: Tensor) -> list[Tensor]:
    """The method of Zhang et al.: a new zeroed cache, filled row by row.

    Their code reads four lengths from the device per layer and row. So does this, at two per tensor.
    """
    width = int((end - first).max())
    result = []
    for tensor in kv:
        batch, heads, _, size = tensor.shape
        result.append(tensor.new_zeros(batch, heads, width, size))
        for row in range(batch):
            begin, stop = int(first[row]), int(end[row])
            result[-1][row, :, width - (stop - begin) :] = tensor[row, :, begin:stop]
    return result

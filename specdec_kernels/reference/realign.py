"""The realign family. Every backend must give these bits."""

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def plan_slots(
    keep: Tensor, width: int, start: int, ids: Tensor | None, pad_token_id: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The plan, mask, positions and (if given) ids of rows packed into columns [start, start + width).

    A row of the int32 `[B, 2 + W]` plan is `right_end, left_begin, *sources`. Output slot w takes column
    `sources[w]`, or zeros for -1. Holes only ever lower a slot's shift, so slots before `right_end` are zeros
    or move right, those from `left_begin` on move left, and those between stay.
    """
    live = keep != 0
    sources = live.to(torch.uint8).argsort(dim=1, stable=True)[:, keep.shape[1] - width :]
    mask = live.gather(1, sources).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    if ids is not None:
        ids = ids.gather(1, sources).masked_fill(mask == 0, pad_token_id)
    sources = sources.masked_fill(mask == 0, -1)
    columns = torch.arange(start, start + width, device=keep.device)
    bounds = torch.stack([(sources < columns).sum(1), (sources <= columns).sum(1)], dim=1)
    return torch.cat([bounds, sources], dim=1).int(), mask, positions, ids


@torch.inference_mode()
def move_slots(kv: list[Tensor], plan: Tensor, start: int) -> None:
    """Carry out a plan. No byte outside its columns changes."""
    sources = plan[:, 2:].long()
    rows = torch.arange(len(plan), device=plan.device)[:, None]
    for tensor in map(_bits, kv):
        slots = tensor.transpose(1, 2)  # [B, S, H, D]
        moved = slots[rows, sources.clamp(min=0)]  # a copy: all is read before anything is written
        slots[:, start : start + sources.shape[1]] = moved.masked_fill_(sources[:, :, None, None] < 0, 0)


@torch.inference_mode()
def move_rows(kv: list[Tensor], steps: list[tuple[int, int, bool]]) -> None:
    """Run (destination, source, swap) steps in order: each copies a row, or swaps two."""
    for tensor in map(_bits, kv):
        for destination, source, swap in steps:
            row = tensor[source].clone()
            if swap:
                tensor[source] = tensor[destination]
            tensor[destination] = row


def accept(logits: Tensor, draft: Tensor) -> tuple[Tensor, Tensor]:
    best = logits.argmax(-1)
    lengths = (best[:, :-1] == draft).long().cumprod(1).sum(1)
    return lengths, best.gather(1, lengths[:, None])[:, 0]


def _bits(tensor: Tensor) -> Tensor:
    """Integers move unchanged, where floats might lose a NaN's payload or lack an indexing kernel."""
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))

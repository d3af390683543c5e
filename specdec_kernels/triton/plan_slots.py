"""The plan, mask, positions and ids of a packed batch, with one program per row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def plan_slots(
    keep: Tensor, width: int, start: int, ids: Tensor | None, pad_token_id: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    rows, length = keep.shape
    plan = keep.new_empty((rows, 2 + width), dtype=torch.int32)
    mask = keep.new_empty((rows, width), dtype=torch.int64)
    positions = torch.empty_like(mask)
    packed = None if ids is None else torch.empty_like(mask)
    if not rows or not width:
        return plan.zero_(), mask, positions, packed
    strides = *keep.stride(), *((0, 0) if ids is None else ids.stride())
    with torch.cuda.device_of(keep):
        _plan_slots[(rows,)](
            keep, ids, plan, mask, positions, packed, length, width, start, pad_token_id, *strides, _BLOCK
        )
    return plan, mask, positions, packed


@triton.jit(do_not_specialize=range(14))  # all but BLOCK: each of them changes from round to round
def _plan_slots(
    keep: tl.tensor,
    ids: tl.tensor,
    plan: tl.tensor,
    mask: tl.tensor,
    positions: tl.tensor,
    packed: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    pad_token_id: tl.tensor,
    keep_row_stride: tl.tensor,
    keep_slot_stride: tl.tensor,
    ids_row_stride: tl.tensor,
    ids_slot_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK).to(tl.int64)
    keep += row * keep_row_stride
    plan += row * (width + 2)
    out = row * width

    count, first = 0, 0
    while first < length:
        columns = first + lanes
        live = tl.load(keep + columns * keep_slot_stride, columns < length, other=0) != 0
        count += tl.sum(live.to(tl.int32))
        first += BLOCK
    padding = tl.maximum(width - count, 0)

    first = 0
    while first < padding:
        slots = first + lanes
        empty = slots < padding
        tl.store(plan + 2 + slots, -1, empty)
        tl.store(mask + out + slots, 0, empty)
        tl.store(positions + out + slots, 0, empty)
        if ids is not None:
            tl.store(packed + out + slots, tl.zeros_like(slots) + pad_token_id, empty)
        first += BLOCK

    right_end, left_begin = padding, padding
    next_slot, first = width - count, 0  # negative in a row with too many, whose first ones are dropped
    while first < length:
        columns = first + lanes
        live = tl.load(keep + columns * keep_slot_stride, columns < length, other=0) != 0
        targets = next_slot + tl.cumsum(live.to(tl.int32), 0) - 1
        kept = live & (targets >= 0)
        tl.store(plan + 2 + targets, columns.to(tl.int32), kept)
        tl.store(mask + out + targets, 1, kept)
        tl.store(positions + out + targets, (targets - padding).to(tl.int64), kept)
        if ids is not None:
            tokens = tl.load(ids + row * ids_row_stride + columns * ids_slot_stride, kept)
            tl.store(packed + out + targets, tokens, kept)
        right_end += tl.sum((kept & (columns < start + targets)).to(tl.int32))
        left_begin += tl.sum((kept & (columns <= start + targets)).to(tl.int32))
        next_slot += tl.sum(live.to(tl.int32))
        first += BLOCK
    tl.store(plan, right_end)
    tl.store(plan + 1, left_begin)

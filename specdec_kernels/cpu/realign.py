"""The realign family on the threaded C++ kernels. The reference's functions state the contracts."""

import torch
from torch import Tensor

from specdec_kernels import _cpu  # type: ignore[attr-defined]
from specdec_kernels.strided import describe

INFINITY_BITS = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80_0000,
    torch.float64: 0x7FF0_0000_0000_0000,
}


def plan_slots(
    keep: Tensor, width: int, start: int, ids: Tensor | None, pad_token_id: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    rows, slots = keep.shape
    plan = keep.new_empty((rows, 2 + width), dtype=torch.int32)
    mask = keep.new_empty((rows, width), dtype=torch.int64)
    positions = torch.empty_like(mask)
    new_ids = None if ids is None else torch.empty_like(mask)
    _cpu.plan_slots(
        strided(keep),
        keep.element_size(),
        rows,
        slots,
        width,
        start,
        (0, 0, 0) if ids is None else strided(ids),
        pad_token_id,
        [0 if out is None else out.data_ptr() for out in (plan, mask, positions, new_ids)],
        torch.get_num_threads(),
    )
    return plan, mask, positions, new_ids


def move_slots(kv: list[Tensor], plan: Tensor, start: int) -> None:
    rows, width = plan.shape[0], plan.shape[1] - 2
    _cpu.move_slots(describe(kv), plan.data_ptr(), rows, width, start, torch.get_num_threads())


def move_rows(kv: list[Tensor], steps: list[tuple[int, int, bool]]) -> None:
    _cpu.move_rows(describe(kv), kv[0].shape[2], steps, torch.get_num_threads())


def accept(logits: Tensor, draft: Tensor) -> tuple[Tensor, Tensor]:
    lengths, next_tokens = draft.new_empty(draft.shape[0]), draft.new_empty(draft.shape[0])
    address, *strides = strided(logits)
    _cpu.accept(
        address,
        logits.shape,
        strides,
        logits.element_size(),
        INFINITY_BITS[logits.dtype],
        strided(draft),
        lengths.data_ptr(),
        next_tokens.data_ptr(),
        torch.get_num_threads(),
    )
    return lengths, next_tokens


def strided(tensor: Tensor) -> tuple[int, ...]:
    """The address, then the strides in bytes."""
    size = tensor.element_size()
    return tensor.data_ptr(), *[stride * size for stride in tensor.stride()]

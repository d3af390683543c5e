"""The realign family in CUDA C++. The sources are in csrc/cuda."""

from collections.abc import Callable

import torch
from torch import Tensor

import specdec_kernels._cuda as _cuda
from specdec_kernels.strided import describe

_PART_BYTES = 16384  # of logits: what a block has in flight at once
_MOST_PARTS = 32  # one thread compares them
_INFINITY_BITS = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80 << 16,
    torch.float64: 0x7FF0 << 48,
}


def plan_slots(
    keep: Tensor, width: int, start: int, ids: Tensor | None, pad_token_id: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    rows, slots = keep.shape
    plan = keep.new_empty((rows, 2 + width), dtype=torch.int32)
    mask = keep.new_empty((rows, width), dtype=torch.int64)
    positions = torch.empty_like(mask)
    packed = None if ids is None else torch.empty_like(mask)
    _launch(
        _cuda.plan_slots,
        keep,
        *(rows, _matrix(keep), (0, 0, 0) if ids is None else _matrix(ids)),
        *(keep.element_size(), slots, width, start, pad_token_id),
        *(0 if output is None else output.data_ptr() for output in (plan, mask, positions, packed)),
    )
    return plan, mask, positions, packed


def move_slots(kv: list[Tensor], plan: Tensor, start: int) -> None:
    plan = plan.contiguous()
    rows, width = plan.shape[0], plan.shape[1] - 2
    for tensors in describe(kv):
        _launch(_cuda.move_slots, plan, tensors, plan.data_ptr(), rows, width, start)


def move_rows(kv: list[Tensor], steps: list[tuple[int, int, bool]]) -> None:
    for tensors in describe(kv):
        _launch(_cuda.move_rows, kv[0], tensors, kv[0].shape[2], steps)


def accept(logits: Tensor, draft: Tensor) -> tuple[Tensor, Tensor]:
    rows, drafts = draft.shape
    lengths, next_tokens = draft.new_empty(rows), draft.new_empty(rows)
    parts = min(-(-logits.shape[2] * logits.element_size() // _PART_BYTES), _MOST_PARTS)
    candidates = draft.new_empty((rows, drafts + 1, parts, 2))
    _launch(
        _cuda.accept,
        logits,
        *(rows, _matrix(logits), logits.stride(2)),
        *(logits.element_size(), _INFINITY_BITS[logits.dtype], _matrix(draft), drafts, logits.shape[2]),
        *(parts, candidates.data_ptr(), lengths.data_ptr(), next_tokens.data_ptr()),
    )
    return lengths, next_tokens


def _matrix(tensor: Tensor) -> tuple[int, int, int]:
    return tensor.data_ptr(), tensor.stride(0), tensor.stride(1)


def _launch(op: Callable[..., None], tensor: Tensor, *arguments: object) -> None:
    """Enqueue an op on the tensor's device, in torch's current stream there."""
    device = tensor.get_device()
    with torch.cuda.device(device):
        # The raw handle, as Triton takes it: current_stream() builds a Python object on every call.
        op(torch._C._cuda_getCurrentRawStream(device), *arguments)

"""Verification of draft tokens against the target's logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from specdec_kernels.backends import select
from specdec_kernels.ops.checks import check_backend, check_tensor
from specdec_kernels.ops.library import define

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MOST_TOKENS = 2**31 - 2**16  # GPU kernels count in int32, and step past the end by up to a tile


class Accepted(NamedTuple):
    lengths: Tensor
    next_tokens: Tensor


def accept(logits: Tensor, draft: Tensor, backend: str = "auto") -> Accepted:
    """Each row's count of leading draft tokens that equal the argmax, and the argmax that follows them.

    Args:
        logits: `[B, K + 1, V]`. As in `torch.argmax`, NaN is the largest value and the first of a tie wins.
        draft: int64 `[B, K]`. It is compared and never used as an index, so -1 ends a shorter row.

    Returns:
        Two int64 `[B]` tensors.
    """
    check_backend(backend)
    check_tensor("logits", logits, "B, K + 1, V")
    check_tensor("draft", draft, "B, K")
    return Accepted(*_accept_op(logits.detach(), draft, backend))


def _accept(logits: Tensor, draft: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    if logits.dtype not in DTYPES or draft.dtype != torch.int64:
        raise TypeError(f"logits must be floats and draft int64, not {logits.dtype} and {draft.dtype}")
    if logits.shape[:2] != (draft.shape[0], draft.shape[1] + 1) or not 0 < logits.shape[2] < MOST_TOKENS:
        shapes = f"{list(logits.shape)} and {list(draft.shape)}"
        raise ValueError(f"logits and draft must have shapes [B, K + 1, V] and [B, K], not {shapes}")
    if logits.device != draft.device:
        raise ValueError(f"logits is on {logits.device}, but draft is on {draft.device}")
    kernels = select(backend, "realign", logits.device, first="cuda")  # unlike its moves, this beats Triton's
    result: tuple[Tensor, Tensor] = kernels.accept(logits, draft)
    return result


_accept_op = define(
    "accept(Tensor logits, Tensor draft, str backend) -> (Tensor, Tensor)",
    _accept,
    lambda logits, draft, backend: (draft.new_empty(draft.shape[0]), draft.new_empty(draft.shape[0])),
    bytewise=True,
)

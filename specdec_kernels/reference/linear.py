"""The linear op. Backends differ from it by their order of summation alone."""

import torch
from torch import Tensor


@torch.no_grad()
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Contiguous `[..., K]` to `[..., N]`. Elementwise steps leave PyTorch no order of its own to choose."""
    total = x.new_zeros((*x.shape[:-1], weight.shape[0]), dtype=torch.float32)
    for column in range(weight.shape[1]):
        total += x[..., column, None].float() * weight[:, column].float()
    return (total if bias is None else total + bias.float()).to(x.dtype)


def is_faster(rows: int, weight: Tensor) -> bool:
    """Whether `linear` should beat `F.linear`, for so many rows of input."""
    return False

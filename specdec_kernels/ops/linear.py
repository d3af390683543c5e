"""A linear layer whose result for a row does not depend on the rest of the batch."""

import torch
from torch import Tensor

from specdec_kernels.backends import select
from specdec_kernels.ops.library import define

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: str = "auto") -> Tensor:
    """`F.linear`, summed in fp32 in an order that the row count, other rows and thread count never change.

    Args:
        x: `[..., K]` in fp32, fp16 or bf16.
        weight: `[N, K]` of the same dtype, with a stride of 1 in either dimension. It is never copied.
        bias: `[N]` of the same dtype.
    """
    result: Tensor = _linear_op(x, weight, bias, backend)
    return result


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    dtype, device = x.dtype, x.device
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x must be [..., K] and weight [N, K], not {list(x.shape)} and {list(weight.shape)}"
        )
    if dtype not in DTYPES or weight.dtype != dtype:
        raise TypeError(f"x and weight must both be fp32, fp16 or bf16, not {dtype} and {weight.dtype}")
    if weight.device != device:
        raise ValueError(f"x is on {device}, but weight is on {weight.device}")
    if 1 not in weight.stride() and weight.numel():
        raise ValueError(f"weight must have a stride of 1 in one dimension, not {weight.stride()}")
    if bias is not None:
        if bias.shape != weight.shape[:1] or bias.dtype != dtype or bias.device != device:
            raise ValueError(f"bias must be [{weight.shape[0]}], {dtype} and on {device}")
        bias = bias.contiguous()
    result: Tensor = select(backend, "linear", device).linear(x.contiguous(), weight, bias)
    return result


_linear_op = define(
    "linear(Tensor x, Tensor weight, Tensor? bias, str backend) -> Tensor",
    _linear,
    lambda x, weight, bias, backend: x.new_empty((*x.shape[:-1], weight.shape[0])),
)

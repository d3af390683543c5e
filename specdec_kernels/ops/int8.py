"""Linear layers on int8 weights, for drafts: they are about 1% from the layers that they stand in for."""

import torch
from torch import Tensor

from specdec_kernels.backends import select
from specdec_kernels.int8_weights import Int8Weight, codes_shape
from specdec_kernels.ops.checks import check_memory
from specdec_kernels.ops.library import define
from specdec_kernels.ops.linear import DTYPES


def quantize(matrix: Tensor, bias: Tensor | None = None, backend: str = "auto") -> Int8Weight:
    """A copy of an `[N, K]` weight, each of whose rows is rounded to 255 levels, and of its bias."""
    if matrix.dim() != 2 or not matrix.numel():
        raise ValueError(f"the weight must be [N, K] and not empty, not {list(matrix.shape)}")
    if matrix.dtype not in DTYPES:
        raise TypeError(f"the weight must be fp32, fp16 or bf16, not {matrix.dtype}")
    check_memory("the weight", matrix)
    codes, scales = select(backend, "int8", matrix.device).quantize(matrix.detach().contiguous())
    if bias is not None:
        bias = bias.detach().to(torch.float32, copy=True).contiguous()
    return check_weight(Int8Weight(codes, scales, bias, matrix.shape[1]), matrix.device)


def int8_linear(x: Tensor, weight: Int8Weight, backend: str = "auto") -> Tensor:
    """`F.linear` of `[..., K]`, with each 32 inputs of a row rounded to 255 levels of their own.

    A row that is not finite gets arbitrary outputs, and leaves the other rows alone.
    """
    result: Tensor = _linear_op(x, *weight, backend)
    return result


def checksum(tensor: Tensor, backend: str = "auto") -> int:
    """Of a tensor's bytes. Unlike its version counter, this sees writes through `.data` or NumPy."""
    check_memory("the tensor", tensor)
    in_memory_order = tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    data = in_memory_order.contiguous().view(-1).view(torch.uint8)
    result: int = select(backend, "int8", tensor.device).checksum(data)
    return result


def check_weight(weight: Int8Weight, device: torch.device) -> Int8Weight:
    codes, scales, bias, depth = weight
    columns = scales.numel()
    if depth < 1 or not columns:
        raise ValueError("the weight is empty")
    check_tensor("the codes", codes, codes_shape(columns, depth), torch.uint8, device)
    check_tensor("the scales", scales, (columns,), torch.float32, device)
    if bias is not None:
        check_tensor("the bias", bias, (columns,), torch.float32, device)
    return weight


def check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device) or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous, {list(shape)}, {dtype} and on {device}, "
            f"not {list(tensor.shape)}, {tensor.dtype} and on {tensor.device}"
        )
    check_memory(name, tensor)


def _linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, depth: int, backend: str
) -> Tensor:
    if x.shape[-1:] != (depth,):
        raise ValueError(f"x must be [..., {depth}], not {list(x.shape)}")
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be fp32, fp16 or bf16, not {x.dtype}")
    weight = check_weight(Int8Weight(codes, scales, bias, depth), x.device)
    result: Tensor = select(backend, "int8", x.device).linear(x.contiguous(), weight)
    return result


_linear_op = define(
    "int8_linear(Tensor x, Tensor codes, Tensor scales, Tensor? bias, int depth, str backend) -> Tensor",
    _linear,
    lambda x, codes, scales, *_: x.new_empty((*x.shape[:-1], scales.shape[0])),
)

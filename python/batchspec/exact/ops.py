"""Stand-ins for the torch functions whose rounding depends on the batch's shape or on the thread count.

Each takes the arguments of the function that it replaces, and returns None for a call that it does not cover.
None of them waits for the device, so all can be captured in a CUDA graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

import specdec_kernels
from specdec_kernels.ops.linear import DTYPES

Dims = int | Sequence[int] | None

_STEP = 64  # the most elements that one step of a vector loop takes: two 512-bit registers of 16-bit floats
_GRAIN = 32768  # torch's CPU loops use at most one thread for every so many elements
# The longest sum that torch never divides by the launch shape: one warp's, or one thread's.
_GPU_TERMS, _CPU_TERMS = 32, _GRAIN // 2
_SCAN_ROWS = 16


def elementwise(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """On a CPU the scalar tail of each thread's share rounds unlike the vector body, so leave no tail."""
    tensors = [arg for arg in args if isinstance(arg, Tensor) and arg.dim()]
    if not tensors or not tensors[0].is_cpu:
        return function(*args, **kwargs)
    shape = tensors[0].shape if len(tensors) == 1 else torch.broadcast_shapes(*(t.shape for t in tensors))
    count, threads = shape.numel(), torch.get_num_threads()
    # GELU takes every thread whatever the size.
    spare = -count % (_STEP * math.lcm(threads, min(threads, -(-count // _GRAIN)) or 1))
    if not spare and all(tensor.is_contiguous() and tensor.shape == shape for tensor in tensors):
        return function(*args, **kwargs)

    def flat(arg: Any) -> Any:
        if not isinstance(arg, Tensor) or not arg.dim():
            return arg
        return pad((arg if arg.shape == shape else arg.expand(shape)).reshape(-1), (0, spare)).contiguous()

    out = function(*map(flat, args), **kwargs)[:count].view(shape)
    in_place = kwargs.get("inplace") or (function.__name__[-1] == "_" and function.__name__[-2] != "_")
    return args[0].copy_(out) if in_place else out


def total(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor | None:
    return _reduce(_sum, x, dim, keepdim, dtype)


def nansum(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor | None:
    return _reduce(lambda rows: _sum(rows.masked_fill(rows.isnan(), 0)), x, dim, keepdim, dtype)


def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor | None:
    return _reduce(_mean, x, dim, keepdim, dtype)


def var(
    x: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Tensor | None:
    lost = int(unbiased) if correction is None else correction
    return _reduce(
        lambda rows: _sum((rows - _mean(rows)).square()) / (rows.shape[-1] - lost), x, dim, keepdim
    )


def norm(
    x: Tensor, p: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None, out: Any = None
) -> Tensor | None:
    if p not in (2, "fro"):
        return None
    return _reduce(lambda rows: elementwise(torch.sqrt, _sum(rows.square())), x, dim, keepdim, dtype)


def logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor | None:
    def of(rows: Tensor) -> Tensor:
        peak = rows.amax(-1, keepdim=True).nan_to_num(posinf=0.0, neginf=0.0)
        return _log_sum_exp(rows - peak) + peak

    return _reduce(of, x, dim, keepdim)


def softmax(x: Tensor, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0) -> Tensor | None:
    def of(rows: Tensor) -> Tensor:
        terms = elementwise(torch.exp, rows - rows.amax(-1, keepdim=True))
        return terms.div_(_sum(terms))

    return _along(of, x, dim, dtype)


def log_softmax(x: Tensor, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0) -> Tensor | None:
    def of(rows: Tensor) -> Tensor:
        shifted = rows - rows.amax(-1, keepdim=True)
        return shifted.sub_(_log_sum_exp(shifted))

    return _along(of, x, dim, dtype)


def cumsum(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor | None:
    """A GPU shapes its scan by the row count, and that of a lone row is not even repeatable."""

    def of(rows: Tensor) -> Tensor:
        if rows.is_cpu:
            return rows.cumsum(-1)
        flat = rows.view(-1, rows.shape[-1])
        blocks = pad(flat, (0, 0, 0, -len(flat) % _SCAN_ROWS)).split(_SCAN_ROWS)
        return torch.cat([block.cumsum(-1) for block in blocks])[: len(flat)].view(rows.shape)

    return _along(of, x, dim, dtype)


def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    return x.sort(dim=dim, descending=descending, stable=True)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """A GPU picks its algorithm by the row count, and with it the order of ties."""
    if x.is_cpu:
        return x.topk(k, dim, largest, sorted)
    values, indices = sort(x, dim, largest)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


def layer_norm(x: Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
    """Torch gives each row to one thread or block, but on a GPU it picks the kernel by the address."""
    return nn.functional.layer_norm(x.clone() if x.storage_offset() else x, normalized_shape, *args, **kwargs)


def rms_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor | None:
    wide = x.float()
    squares = mean(wide.square(), range(-len(normalized_shape), 0), keepdim=True)
    if squares is None or x.dtype not in DTYPES:
        return None
    wide = wide * elementwise(torch.rsqrt, squares + (torch.finfo(wide.dtype).eps if eps is None else eps))
    return (wide if weight is None else wide * weight).to(x.dtype)


def linear(backend: str, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if product := getattr(weight, "packed_linear", None):
        return cast(Tensor | None, product(x, bias))
    plain = type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided and weight.dim() == 2
    if not plain or x.dtype not in DTYPES or weight.dtype != x.dtype or 1 not in weight.stride():
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    return specdec_kernels.linear(x, weight, bias, backend)


def matmul(backend: str, x: Tensor, other: Tensor) -> Tensor | None:
    if min(x.dim(), other.dim()) >= 2 and x.shape[-1] == other.shape[-2] == 1:
        return x * other  # RoPE's outer product, which TF32 would round at some sizes only
    return linear(backend, x, other.t()) if other.dim() == 2 else None


def addmm(backend: str, bias: Tensor, x: Tensor, other: Tensor) -> Tensor | None:
    return linear(backend, x, other.t(), bias)


def _sum(rows: Tensor) -> Tensor:
    """`[..., N]` to `[..., 1]`, by a tree whose shape depends on N alone."""
    terms = _CPU_TERMS if rows.is_cpu else _GPU_TERMS
    while (width := rows.shape[-1]) > terms:
        rows = (pad(rows, (0, -width % terms)) if width % terms else rows).unflatten(-1, (-1, terms)).sum(-1)
    return rows.sum(-1, keepdim=True)


def _mean(rows: Tensor) -> Tensor:
    return _sum(rows).div_(rows.shape[-1])


def _log_sum_exp(rows: Tensor) -> Tensor:
    return elementwise(torch.log, _sum(elementwise(torch.exp, rows)))


def _along(function: Callable[[Tensor], Tensor], x: Tensor, dim: int | None, dtype: Any) -> Tensor | None:
    """Applies a function of contiguous fp32 rows along a dimension."""
    dtype = dtype or x.dtype
    if dim is None or dtype not in DTYPES or not x.numel() or not x.dim():
        return None
    if dim not in (-1, x.dim() - 1):
        return function(x.movedim(dim, -1).float().contiguous()).to(dtype).movedim(-1, dim)
    return function(x.float().contiguous()).to(dtype)


def _reduce(
    function: Callable[[Tensor], Tensor], x: Tensor, dim: Dims, keepdim: bool, dtype: Any = None
) -> Tensor | None:
    if dim is None or isinstance(dim, bool) or not x.dim():
        return None
    if isinstance(dim, int):
        out = _along(function, x, dim, dtype)
        return out if keepdim or out is None else out.squeeze(dim)
    if not (dims := sorted(each % x.dim() for each in dim)):
        return None
    out = _along(function, x.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims)), -1, dtype)
    if out is None:
        return None
    return out.reshape([1 if i in dims else n for i, n in enumerate(x.shape) if keepdim or i not in dims])

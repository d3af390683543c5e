"""Norm, rotary and gate, in one launch each. A norm can take in the sum before it or the rotation after it.

None fuses a product into a sum, since separate ops cannot. One compiled kernel serves a size of vector,
whatever the batch and the strides, so that it sums in one order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec_kernels.triton.libdevice import exp, rsqrt, tanh
from specdec_kernels.triton.linear import is_qkv_faster, qkv_linear
from specdec_kernels.triton.products import aligned, narrow

__all__ = ["add_rms_norm", "gated", "is_qkv_faster", "norm_rotary", "qkv_linear", "rms_norm", "rotary"]

_GATE_BLOCK = 1024
_ROTARY_HEADS = 8
_ROTARY_STRIDES = [
    *(f"{tensor}_{axis}_stride" for tensor in ("query", "key") for axis in ("row", "head", "token")),
    *(f"{tensor}_{axis}_stride" for tensor in ("cos", "sin") for axis in ("row", "token")),
]
_GELU_SCALE = tl.constexpr(math.sqrt(2 / math.pi))


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 that has passed through a tensor of `dtype`."""
    return narrow(x, dtype).to(tl.float32)


@triton.jit
def _weighted(unit: tl.tensor, weights: tl.tensor, WEIGHTING: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A norm's result in `dtype`, from fp32 values that have been divided by their root mean square."""
    if WEIGHTING == "rounded":
        unit = _rounded(unit, dtype)
    if WEIGHTING == "offset":
        weights += 1
    return narrow(unit * weights, dtype)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, weighting: str) -> Tensor:
    return _norm(x, None, None, weight, epsilon, weighting)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float, weighting: str
) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    return total, _norm(x, aligned(residual.contiguous()), total, weight, epsilon, weighting)


def _norm(
    x: Tensor, residual: Tensor | None, total: Tensor | None, weight: Tensor, epsilon: float, weighting: str
) -> Tensor:
    (outer, inner, size), out = x.shape, x.new_empty(x.shape)
    unit, padded = math.gcd(size, 16 // x.itemsize), triton.next_power_of_2(size)
    x = aligned(x, unit)
    with torch.cuda.device_of(x):
        _norm_kernel[(outer * inner,)](
            *(x, residual, total, aligned(weight), out, epsilon),
            *(inner, x.stride(0) // unit, x.stride(1) // unit, unit, size, padded, weighting),
            num_warps=min(max(padded // 512, 1), 16),
            enable_fp_fusion=False,
        )
    return out


@triton.jit(do_not_specialize=["inner", "outer_stride", "inner_stride"])
def _norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,  # contiguous, or None
    total: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.float32,
    inner: tl.int32,
    outer_stride: tl.int64,  # strides count in UNITs, which tells the compiler how wide a load may be
    inner_stride: tl.int64,
    UNIT: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    WEIGHTING: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    vector, column = tl.program_id(0), tl.arange(0, PADDED)
    x += ((vector // inner).to(tl.int64) * outer_stride + (vector % inner).to(tl.int64) * inner_stride) * UNIT
    place, inside = vector.to(tl.int64) * SIZE + column, column < SIZE
    values, weights = _load(x + column, inside), _load(weight + column, inside)
    if residual is not None:
        summed = narrow(_load(residual + place, inside) + values, dtype)
        tl.store(total + place, summed, inside)
        values = summed.to(tl.float32)
    values *= rsqrt(tl.sum(values * values, 0, keep_dims=True) * (1 / SIZE) + epsilon)
    tl.store(out + place, _weighted(values, weights, WEIGHTING, dtype), inside)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return norm_rotary(query, key, cos, sin, None, None, 0.0, None)


def norm_rotary(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    epsilon: float,
    weighting: str | None,
) -> tuple[Tensor, Tensor]:
    """Without weights and a weighting, it only rotates."""
    (rows, query_heads, tokens, dim), heads, half = query.shape, key.shape[1], cos.shape[2] // 2
    outputs = query.new_empty((rows, tokens, query_heads, dim)), key.new_empty((rows, tokens, heads, dim))
    grid = rows * tokens, triton.cdiv(query_heads, _ROTARY_HEADS) + triton.cdiv(heads, _ROTARY_HEADS)
    if not all(grid):
        return outputs
    unit = math.gcd(dim, half, 16 // query.itemsize)
    inputs = [aligned(tensor, unit) for tensor in (query, key, cos, sin)]
    strides = [stride // unit for tensor in inputs for stride in tensor.stride()[:-1]]
    weights = [None if weight is None else aligned(weight) for weight in (query_weight, key_weight)]
    with torch.cuda.device_of(query):
        _rotary_kernel[grid](
            *(*inputs, *weights, *outputs, epsilon, tokens, *strides),
            *(unit, query_heads, heads, dim, half, weighting, _ROTARY_HEADS),
            *(triton.next_power_of_2(half), triton.next_power_of_2(max(dim - 2 * half, 1))),
            num_warps=2,
            enable_fp_fusion=False,
        )
    return outputs


@triton.jit(do_not_specialize=["tokens", *_ROTARY_STRIDES])
def _rotary_kernel(
    query: tl.tensor,
    key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    rotated_query: tl.tensor,
    rotated_key: tl.tensor,
    epsilon: tl.float32,
    tokens: tl.int32,
    query_row_stride: tl.int64,  # in UNITs, as the norm's
    query_head_stride: tl.int64,
    query_token_stride: tl.int64,
    key_row_stride: tl.int64,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    cos_row_stride: tl.int64,
    cos_token_stride: tl.int64,
    sin_row_stride: tl.int64,
    sin_token_stride: tl.int64,
    UNIT: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    WEIGHTING: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PADDED_REST: tl.constexpr,
) -> None:
    """A program takes BLOCK heads of one token: first those of the query, then those of the key."""
    place = tl.program_id(0).to(tl.int64)
    row, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    cos += (row * cos_row_stride + token * cos_token_stride) * UNIT
    sin += (row * sin_row_stride + token * sin_token_stride) * UNIT
    first = tl.program_id(1) * BLOCK
    head = (first + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    if first < QUERY_HEADS:
        x = query + (row * query_row_stride + head * query_head_stride + token * query_token_stride) * UNIT
        out, exists = rotated_query + (place * QUERY_HEADS + head) * D, head < QUERY_HEADS
        _rotate(x, out, exists, cos, sin, query_weight, epsilon, WEIGHTING, D, HALF, PADDED_HALF, PADDED_REST)
    else:
        head -= (QUERY_HEADS + BLOCK - 1) // BLOCK * BLOCK
        x = key + (row * key_row_stride + head * key_head_stride + token * key_token_stride) * UNIT
        out, exists = rotated_key + (place * KEY_HEADS + head) * D, head < KEY_HEADS
        _rotate(x, out, exists, cos, sin, key_weight, epsilon, WEIGHTING, D, HALF, PADDED_HALF, PADDED_REST)


@triton.jit
def _rotate(
    x: tl.tensor,  # [BLOCK, 1]: where each head starts
    out: tl.tensor,
    exists: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    WEIGHTING: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PADDED_REST: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    # Columns are repeated for each head, as one line of angles would be loaded narrowly, and then shared out.
    column = tl.broadcast_to(tl.arange(0, PADDED_HALF)[None, :], (x.shape[0], PADDED_HALF))
    inside = exists & (column < HALF)
    low, high = _load(x + column, inside), _load(x + HALF + column, inside)
    if 2 * HALF < D:
        beyond = tl.broadcast_to(2 * HALF + tl.arange(0, PADDED_REST)[None, :], (x.shape[0], PADDED_REST))
        kept = exists & (beyond < D)
        rest = tl.load(x + beyond, kept, 0.0)
    if weight is not None:
        squares = tl.sum(low * low + high * high, 1, keep_dims=True)
        if 2 * HALF < D:
            squares += tl.sum(rest.to(tl.float32) * rest.to(tl.float32), 1, keep_dims=True)
        scale = rsqrt(squares * (1 / D) + epsilon)
        low = _weighted(low * scale, _load(weight + column, inside), WEIGHTING, dtype).to(tl.float32)
        high = _weighted(high * scale, _load(weight + HALF + column, inside), WEIGHTING, dtype).to(tl.float32)
        if 2 * HALF < D:
            rest = _weighted(rest.to(tl.float32) * scale, _load(weight + beyond, kept), WEIGHTING, dtype)
    low_cos, high_cos = _load(cos + column, inside), _load(cos + HALF + column, inside)
    low_sin, high_sin = _load(sin + column, inside), _load(sin + HALF + column, inside)
    new_low = _rounded(low * low_cos, dtype) - _rounded(high * low_sin, dtype)
    new_high = _rounded(high * high_cos, dtype) + _rounded(low * high_sin, dtype)
    tl.store(out + column, narrow(new_low, dtype), inside)
    tl.store(out + HALF + column, narrow(new_high, dtype), inside)
    if 2 * HALF < D:
        tl.store(out + beyond, rest, kept)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    (rows, size), out = gate.shape, gate.new_empty(gate.shape)
    with torch.cuda.device_of(gate):
        _gate_kernel[(rows * triton.cdiv(size, _GATE_BLOCK),)](
            *(gate, up, out, gate.stride(0), up.stride(0), size, activation == "silu", _GATE_BLOCK),
            enable_fp_fusion=False,
        )
    return out


@triton.jit
def _gate_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    SIZE: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    row, column = (
        (tl.program_id(0) // blocks).to(tl.int64),
        tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK),
    )
    x = _load(gate + row * gate_stride + column, column < SIZE)
    if SILU:
        opened = tl.div_rn(x, 1 + exp(-x))
    else:
        opened = 0.5 * x * (1 + tanh(tl.fma(x * x * x, 0.044715, x) * _GELU_SCALE))
    product = _rounded(opened, dtype) * _load(up + row * up_stride + column, column < SIZE)
    tl.store(out + row * SIZE + column, narrow(product, dtype), column < SIZE)

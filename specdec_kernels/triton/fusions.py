"""Norm, rotary and gate, in one launch each. None fuses a product into a sum, since separate ops cannot."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec_kernels.triton.libdevice import exp, rsqrt, tanh
from specdec_kernels.triton.products import aligned, narrow

_GATE_BLOCK = 1024
_ROTARY_HEADS = 8
_GELU_SCALE = tl.constexpr(math.sqrt(2 / math.pi))


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 that has passed through a tensor of `dtype`."""
    return narrow(x, dtype).to(tl.float32)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, weighting: str) -> Tensor:
    (outer, inner, size), out = x.shape, x.new_empty(x.shape)
    # One kernel serves a size, whatever the batch, so that it sums in one order.
    unit, padded = math.gcd(size, 16 // x.itemsize), triton.next_power_of_2(size)
    x = aligned(x, unit)
    with torch.cuda.device_of(x):
        _norm_kernel[(outer * inner,)](
            *(x, aligned(weight), out, epsilon, inner, x.stride(0) // unit, x.stride(1) // unit),
            *(unit, size, padded, weighting == "rounded", weighting == "offset"),
            num_warps=min(max(padded // 512, 1), 16),
            enable_fp_fusion=False,
        )
    return out


@triton.jit(do_not_specialize=["inner", "outer_stride", "inner_stride"])
def _norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.float32,
    inner: tl.int32,
    outer_stride: tl.int64,  # strides count in UNITs, which tells the compiler how wide a load may be
    inner_stride: tl.int64,
    UNIT: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROUNDED: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    vector, column = tl.program_id(0), tl.arange(0, PADDED)
    x += ((vector // inner).to(tl.int64) * outer_stride + (vector % inner).to(tl.int64) * inner_stride) * UNIT
    values, weights = _load(x + column, column < SIZE), _load(weight + column, column < SIZE)
    values *= rsqrt(tl.sum(values * values, 0, keep_dims=True) * (1 / SIZE) + epsilon)
    if ROUNDED:
        values = _rounded(values, dtype)
    if OFFSET:
        weights += 1
    tl.store(out + vector.to(tl.int64) * SIZE + column, narrow(values * weights, dtype), column < SIZE)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    (rows, query_heads, tokens, dim), heads, half = query.shape, key.shape[1], cos.shape[2] // 2
    outputs = query.new_empty((rows, tokens, query_heads, dim)), key.new_empty((rows, tokens, heads, dim))
    grid = rows * tokens, triton.cdiv(query_heads, _ROTARY_HEADS) + triton.cdiv(heads, _ROTARY_HEADS)
    if all(grid):
        with torch.cuda.device_of(query):
            _rotary_kernel[grid](
                *(query, key, cos, sin, *outputs, tokens, query.stride()[:3], key.stride()[:3]),
                *(cos.stride()[:2], sin.stride()[:2], query_heads, heads, dim, half),
                *(triton.next_power_of_2(half), triton.next_power_of_2(dim), _ROTARY_HEADS),
                num_warps=2,
                enable_fp_fusion=False,
            )
    return outputs


@triton.jit(do_not_specialize=["tokens"])
def _rotary_kernel(
    query: tl.tensor,
    key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rotated_query: tl.tensor,
    rotated_key: tl.tensor,
    tokens: tl.int32,
    query_strides: tl.tuple,  # of a row, a head and a token
    key_strides: tl.tuple,
    cos_strides: tl.tuple,  # of a row and a token
    sin_strides: tl.tuple,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PADDED_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes BLOCK heads of one token: first those of the query, then those of the key."""
    row, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    cos += row * cos_strides[0] + token * cos_strides[1]
    sin += row * sin_strides[0] + token * sin_strides[1]
    first = tl.program_id(1) * BLOCK
    if first < QUERY_HEADS:
        query += row * query_strides[0] + token * query_strides[2]
        _rotate(
            query,
            query_strides[1],
            rotated_query,
            cos,
            sin,
            first,
            QUERY_HEADS,
            D,
            HALF,
            PADDED_HALF,
            PADDED_D,
            BLOCK,
        )
    else:
        key += row * key_strides[0] + token * key_strides[2]
        first -= (QUERY_HEADS + BLOCK - 1) // BLOCK * BLOCK
        _rotate(
            key,
            key_strides[1],
            rotated_key,
            cos,
            sin,
            first,
            KEY_HEADS,
            D,
            HALF,
            PADDED_HALF,
            PADDED_D,
            BLOCK,
        )


@triton.jit
def _rotate(
    x: tl.tensor,
    head_stride: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    first: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PADDED_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    head, column = (first + tl.arange(0, BLOCK)).to(tl.int64)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    x += head * head_stride
    out += (tl.program_id(0).to(tl.int64) * HEADS + head) * D
    inside = (head < HEADS) & (column < HALF)
    low, high = _load(x + column, inside), _load(x + HALF + column, inside)
    angle = tl.broadcast_to(column, inside.shape)  # one line would be loaded narrowly, and then shared out
    low_cos, high_cos = _load(cos + angle, inside), _load(cos + HALF + angle, inside)
    low_sin, high_sin = _load(sin + angle, inside), _load(sin + HALF + angle, inside)
    new_low = _rounded(low * low_cos, dtype) - _rounded(high * low_sin, dtype)
    new_high = _rounded(high * high_cos, dtype) + _rounded(low * high_sin, dtype)
    tl.store(out + column, narrow(new_low, dtype), inside)
    tl.store(out + HALF + column, narrow(new_high, dtype), inside)
    if 2 * HALF < D:
        rest = 2 * HALF + tl.arange(0, PADDED_D)[None, :]
        kept = (head < HEADS) & (rest < D)
        tl.store(out + rest, tl.load(x + rest, kept), kept)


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

"""The linear op. One program sums an output from its first term to its last, so no row affects another."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec_kernels.triton.products import Tile, aligned, architecture, dot, narrow

_BAND = tl.constexpr(8)  # row tiles that run side by side, and so share the weight's tiles in the L2 cache


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    N: tl.constexpr,
    K: tl.constexpr,
    STRIDE_N: tl.constexpr,
    STRIDE_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    per_band: tl.constexpr = _BAND * ((N + COLUMNS - 1) // COLUMNS)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS).to(tl.int32) - band * _BAND, _BAND)
    row = (band * _BAND + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (place // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    term = tl.arange(0, STEP)
    has_row, has_column = row[:, None] < rows, column[None, :] < N

    x += row[:, None] * K + term[None, :]
    weight += column[None, :] * STRIDE_N + term[:, None].to(tl.int64) * STRIDE_K
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, STEP):
        x_mask, weight_mask = has_row, has_column
        if K % STEP:
            x_mask &= term[None, :] < K - start
            weight_mask &= term[:, None] < K - start
        total = dot(tl.load(x, x_mask, 0.0), tl.load(weight, weight_mask, 0.0), total)
        x += STEP
        weight += tl.full((), STEP * STRIDE_K, tl.int64)
    if bias is not None:
        total += tl.load(bias + column[None, :], has_column, 0.0).to(tl.float32)
    result = narrow(total, out.dtype.element_ty)
    tl.store(out + row[:, None] * N + column[None, :], result, has_row & has_column)


def _tile(rows: int, weight: Tensor) -> Tile:
    if weight.dtype == torch.float32:
        return Tile(32, 64, 32, warps=4, stages=3)
    if architecture(weight.device) == "cuda:90":
        return Tile(64, 64, 128, warps=4, stages=4)
    return Tile(64, 64, 64, warps=4, stages=3)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, (columns, terms) = math.prod(x.shape[:-1]), weight.shape
    out = x.new_empty((*x.shape[:-1], columns))
    if rows and columns:
        tile = _tile(rows, weight)
        programs = -(-rows // tile.rows) * -(-columns // tile.columns)
        with torch.cuda.device_of(x):
            _linear_kernel[(programs,)](
                *(aligned(x), weight, bias, out, rows, columns, terms, *weight.stride()),
                *(tile.rows, tile.columns, tile.step),
                num_warps=tile.warps,
                num_stages=tile.stages,
                enable_fp_fusion=False,
            )
    return out


def is_faster(rows: int, weight: Tensor) -> bool:
    """Whether `linear` is known to beat `F.linear` at this size."""
    return False

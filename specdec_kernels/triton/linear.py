"""The linear op. One program sums an output from its first term to its last, so no row affects another."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec_kernels.triton.products import Tile, aligned, architecture, dot, narrow

_BAND = tl.constexpr(8)  # row tiles that run side by side, and so share the weight's tiles in the L2 cache

# Hopper takes the first tile whose programs all run at once, or else the last. Timed on an H200.
# Every height is a multiple of 64, below which Triton leaves wgmma for another instruction.
_MULTIPROCESSORS = 132
_NARROW_TILES = Tile(64, 64, 128, 4, 6), Tile(128, 64, 128, 8, 4), Tile(256, 64, 64, 8, 4)
_WIDE_TILES = Tile(64, 128, 128, 4, 4), Tile(128, 128, 64, 8, 5), Tile(128, 128, 64, 4, 3)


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
        terms, factors = tl.load(x, x_mask, 0.0), tl.load(weight, weight_mask, 0.0)
        if terms.dtype == tl.float32:
            # One chain of K roundings is less accurate than cuBLAS. Triton would undo a `+` of short chains.
            total = tl.fma(dot(terms, factors, tl.zeros((ROWS, COLUMNS), tl.float32)), 1.0, total)
        else:
            total = dot(terms, factors, total)
        x += STEP
        weight += tl.full((), STEP * STRIDE_K, tl.int64)
    if bias is not None:
        # Not `+`: after a loop of one step, Triton would move the bias to the start of the sum.
        total = tl.fma(tl.load(bias + column[None, :], has_column, 0.0).to(tl.float32), 1.0, total)
    result = narrow(total, out.dtype.element_ty)
    tl.store(out + row[:, None] * N + column[None, :], result, has_row & has_column)


def _tile(rows: int, weight: Tensor) -> Tile:
    """The width, and so the instruction, follows from the weight alone. More rows only repeat it."""
    if weight.dtype == torch.float32:
        return Tile(32, 64, 16, warps=4, stages=3)
    if architecture(weight.device) != "cuda:90":
        return Tile(64, 64, 64, warps=4, stages=3)
    columns = weight.shape[0]
    tiles = _WIDE_TILES if columns >= 8192 else _NARROW_TILES
    for tile in tiles:
        if rows <= tiles[0].rows or _programs(rows, columns, tile) <= _MULTIPROCESSORS:
            break
    return tile


def _programs(rows: int, columns: int, tile: Tile) -> int:
    return -(-rows // tile.rows) * -(-columns // tile.columns)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, (columns, terms) = math.prod(x.shape[:-1]), weight.shape
    out = x.new_empty((*x.shape[:-1], columns))
    if rows and columns:
        tile = _tile(rows, weight)
        with torch.cuda.device_of(x):
            _linear_kernel[(_programs(rows, columns, tile),)](
                *(aligned(x), weight, bias, out, rows, columns, terms, *weight.stride()),
                *(tile.rows, tile.columns, tile.step),
                num_warps=tile.warps,
                num_stages=tile.stages,
                enable_fp_fusion=False,
            )
    return out


def is_faster(rows: int, weight: Tensor) -> bool:
    """Never: on an H200 it beats cuBLAS by a tenth at best, and takes twice as long to launch."""
    return False

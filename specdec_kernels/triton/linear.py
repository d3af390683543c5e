"""Matrix products. One program sums an output from its first term to its last, so no row affects another."""

import itertools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec_kernels.triton.products import Tile, aligned, architecture, dot, narrow, processors

_BAND = tl.constexpr(8)  # row tiles that run side by side, and so share the weight's tiles in the L2 cache

# Hopper takes the first tile whose programs all run at once, or else the last. Timed on an H200.
# Every height is a multiple of 64, below which Triton leaves wgmma for another instruction.
_MULTIPROCESSORS = 132
_NARROW_TILES = Tile(64, 64, 128, 4, 6), Tile(128, 64, 128, 8, 4), Tile(256, 64, 64, 8, 4)
_WIDE_TILES = Tile(64, 128, 128, 4, 4), Tile(128, 128, 64, 8, 5), Tile(128, 128, 64, 4, 3)
_MOST_QKV_ROWS = 128


@triton.jit
def _product(
    program: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
    STRIDE_N: tl.constexpr,
    STRIDE_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One tile of the output."""
    per_band = _BAND * ((columns + COLUMNS - 1) // COLUMNS)
    band, place = program // per_band, program % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS).to(tl.int32) - band * _BAND, _BAND)
    row = (band * _BAND + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (place // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    term = tl.arange(0, STEP)
    has_row, has_column = row[:, None] < rows, column[None, :] < columns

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
    tl.store(out + row[:, None] * columns + column[None, :], result, has_row & has_column)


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
    _product(tl.program_id(0), x, weight, bias, out, rows, N, K, STRIDE_N, STRIDE_K, ROWS, COLUMNS, STEP)


@triton.jit
def _choose(part: tl.tensor, three: tl.tuple) -> tl.tensor:
    return tl.where(part == 0, three[0], tl.where(part == 1, three[1], three[2]))


@triton.jit
def _choose_tensor(part: tl.tensor, three: tl.tuple) -> tl.tensor:
    """Each is on a 16-byte boundary. The choice is between integers, as the AMD backend needs."""
    addresses = three[0].to(tl.int64), three[1].to(tl.int64), three[2].to(tl.int64)
    return tl.multiple_of(_choose(part, addresses).to(three[0].dtype), 16)


@triton.jit(do_not_specialize=["rows", "first_key", "first_value"])
def _qkv_kernel(
    x: tl.tensor,
    weights: tl.tuple,  # each of three: for the query, the key and the value
    biases: tl.tuple,  # or None
    outputs: tl.tuple,
    rows: tl.int64,
    first_key: tl.int32,  # the first program of that product
    first_value: tl.int32,
    QUERY: tl.constexpr,  # its columns
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One loop serves all three. A branch for each would get its own shared memory, and so too much of it."""
    program = tl.program_id(0)
    part = (program >= first_key).to(tl.int32) + (program >= first_value).to(tl.int32)
    program -= _choose(part, (0, first_key, first_value))
    weight, out = _choose_tensor(part, weights), _choose_tensor(part, outputs)
    bias = None if biases is None else _choose_tensor(part, biases)
    columns = _choose(part, (QUERY, KEY, VALUE))
    _product(program, x, weight, bias, out, rows, columns, K, K, 1, ROWS, COLUMNS, STEP)


def _tile(rows: int, columns: int, weight: Tensor) -> Tile:
    """The width, and so the instruction, follows from the weights alone. More rows only repeat it."""
    if weight.dtype == torch.float32:
        return Tile(32, 64, 16, warps=4, stages=3)
    if architecture(weight.device) != "cuda:90":
        return Tile(64, 64, 64, warps=4, stages=3)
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
        tile = _tile(rows, columns, weight)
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


def qkv_linear(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> list[Tensor]:
    (rows, terms), sizes = x.shape, [len(weight) for weight in weights]
    outputs, tile = [x.new_empty((rows, size)) for size in sizes], _tile(rows, sum(sizes), weights[0])
    *firsts, programs = itertools.accumulate(_programs(rows, size, tile) for size in sizes)
    present = tuple(aligned(bias) for bias in biases if bias is not None)
    with torch.cuda.device_of(x):
        _qkv_kernel[(programs,)](
            *(aligned(x), tuple(map(aligned, weights)), present or None, tuple(outputs), rows, *firsts),
            *(*sizes, terms, tile.rows, tile.columns, tile.step),
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=False,
        )
    return outputs


def is_qkv_faster(rows: int, weights: list[Tensor]) -> bool:
    """Where a wide product was timed as fast as cuBLAS's, and the narrow ones find processors left idle."""
    first, columns = weights[0], sum(map(len, weights))
    if architecture(first.device) != "cuda:90" or first.dtype == torch.float32 or rows > _MOST_QKV_ROWS:
        return False
    wide_loads = first.shape[1] % 16 == 0 and not any(weight.data_ptr() % 16 for weight in weights)
    return wide_loads and _programs(rows, columns, _tile(rows, columns, first)) <= processors(first.device)

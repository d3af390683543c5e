"""Attention's second launch. It merges the splits of each query head of each token in order, and writes."""

import math

import triton
import triton.language as tl

from specdec_kernels.triton.products import narrow, steps

LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-3.0e38)  # finite, so that sums over no keys merge as 0 and never as NaN
SCAN = tl.constexpr(128)  # rows of the table that are searched at a time
_AHEAD = tl.constexpr(16)  # splits whose loads are in flight at once
_STRIDES = [f"{tensor}_{axis}_stride" for tensor in ("key", "value") for axis in ("token", "head")]


@triton.jit
def merge_scales(
    peak: tl.tensor, mass: tl.tensor, later_peak: tl.tensor, later_mass: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The peak and mass of two softmax sums together, and the factor on each one's total.

    No step of a merge crosses elements, so any kernel gets the same bits from it.
    """
    new_peak = tl.maximum(peak, later_peak)
    fade, later_fade = tl.exp2(peak - new_peak), tl.exp2(later_peak - new_peak)
    return new_peak, tl.fma(mass, fade, later_mass * later_fade), fade, later_fade


@triton.jit
def merge_totals(total: tl.tensor, fade: tl.tensor, later: tl.tensor, later_fade: tl.tensor) -> tl.tensor:
    return tl.fma(total, tl.broadcast_to(fade, total.shape), later * later_fade)


@triton.jit
def _rows_of(table: tl.tensor, rows: tl.tensor, width: tl.tensor, token: tl.tensor) -> tl.tensor:
    """-1 for a token of no row."""
    row, start = tl.full(token.shape, -1, tl.int32), 0
    while start < rows:
        each = start + tl.arange(0, SCAN)[None, :]
        entry = table + each.to(tl.int64) * width
        first, new = tl.load(entry, each < rows, 0), tl.load(entry + 1, each < rows, 0)
        holds = (first <= token[:, None]) & (token[:, None] < first + new)
        row = tl.maximum(row, tl.max(tl.where(holds, each, -1), 1))
        start += SCAN
    return row


@triton.jit
def _sums(
    totals: tl.tensor, scales: tl.tensor, place: tl.tensor, exists: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The peaks, masses and totals at `[N, 1]` places."""
    column = tl.arange(0, SIZE)[None, :]
    peak, mass = tl.load(scales + place * 2, exists, NO_PEAK), tl.load(scales + place * 2 + 1, exists, 0.0)
    return peak, mass, tl.load(totals + place * SIZE + column, exists, 0.0)


@triton.jit
def _copy(
    to: tl.tensor, source: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> None:
    column = tl.arange(0, PADDED)[None, :]
    tl.store(to + column, tl.load(source + column, wanted & (column < SIZE)), wanted & (column < SIZE))


@triton.jit(
    do_not_specialize=["tokens", "rows", "width", "window", *_STRIDES],
    do_not_specialize_on_alignment=["table", "sinks"],
)
def finish_attention(
    out: tl.tensor,
    sinks: tl.tensor,
    key: tl.tensor,  # these are as in the first launch
    value: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    table: tl.tensor,
    totals: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
    tokens: tl.int32,
    rows: tl.int32,
    width: tl.int32,
    window: tl.int32,
    APART: tl.constexpr,  # without it there is no loop, and a prefill gets many programs on a processor
    key_token_stride: tl.int64,
    key_head_stride: tl.int64,
    value_token_stride: tl.int64,
    value_head_stride: tl.int64,
    UNIT: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    SPLIT: tl.constexpr,
    CAUSAL: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    PADDED_D: tl.constexpr,
    PADDED_DV: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)
    row = _rows_of(table, rows, width, (vector // (HEADS * GROUP)).to(tl.int32))[:, None]
    vector, owned = vector[:, None], row >= 0
    token, query_head = vector // (HEADS * GROUP), vector % (HEADS * GROUP)
    entry = table + row.to(tl.int64) * width
    first, new, cached = tl.load(entry, owned, 0), tl.load(entry + 1, owned, 0), tl.load(entry + 2, owned, 0)
    position = cached + token.to(tl.int32) - first

    place, vectors = vector, tokens.to(tl.int64) * (HEADS * GROUP)
    if APART:
        first_apart = tl.load(places + row * 2, owned, 0)
        spare_slot = tl.load(places + row * 2 + 1, owned, 0)
        # Splits count from the first that is kept apart. The leading ones, already merged, are all -1.
        split = tl.maximum(tl.maximum(position - window + 1, 0) // SPLIT - first_apart, -1)
        last = (position if CAUSAL else cached + new - 1) // SPLIT - first_apart
        further, stride = tl.where(owned, tl.maximum(last - split, 0), 0), new * (HEADS * GROUP)
        spare_place = (spare_slot + split * new + position - cached) * (HEADS * GROUP) + query_head
        place = tl.where(split < 0, vector, spare_place)
    peak, mass, total = _sums(totals, scales, place, owned, PADDED_DV)
    if APART:
        for turn in steps(0, tl.cdiv(tl.max(further), _AHEAD)):
            done = turn * _AHEAD
            later = ()
            for ahead in tl.static_range(1, _AHEAD + 1):
                at, exists = spare_place + (done + ahead) * stride, done + ahead <= further
                later += (_sums(totals, scales, at, exists, PADDED_DV),)  # type: ignore
            tl.debug_barrier()  # or the assembler puts each load off until it is needed, to save registers
            for ahead in tl.static_range(_AHEAD):
                peak, mass, fade, later_fade = merge_scales(peak, mass, later[ahead][0], later[ahead][1])
                total = merge_totals(total, fade, later[ahead][2], later_fade)
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + query_head) * LOG2_E - peak)
    # A split that a token cannot see may turn -0 into 0, so that is done for all.
    result = narrow((total + 0.0) * (1 / tl.where(owned, mass, 1.0)), out.dtype.element_ty)
    column = tl.arange(0, PADDED_DV)[None, :]
    tl.store(out + vector * DV + column, result, (vector < vectors) & (column < DV))

    # A token's key and value are written with the first query head of their group.
    writes, head = owned & (query_head % GROUP == 0), query_head // GROUP
    page = tl.load(entry + 3 + position // PAGE, writes, 0).to(tl.int64)
    slot = (page * HEADS + head) * PAGE + position % PAGE
    key += (token * key_token_stride + head * key_head_stride) * UNIT
    value += (token * value_token_stride + head * value_head_stride) * UNIT
    _copy(key_pages + slot * D, key, writes, D, PADDED_D)
    _copy(value_pages + slot * DV, value, writes, DV, PADDED_DV)

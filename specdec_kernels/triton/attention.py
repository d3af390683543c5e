"""Ragged attention in one launch.

A program owns one KV head of one row, and a block of that row's (new token, query head of the group) pairs.
It reads cached keys from the pages and new keys from the arguments, so no program reads what another writes.

A token's bits depend on its own row alone: key tiles start at multiples of their size, one loop body serves
them all, a tile that a token cannot see leaves its sums untouched, and no count is compiled into the kernel.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec_kernels.triton.products import Tile, aligned, architecture, dot, narrow, steps

_LOG2_E = tl.constexpr(math.log2(math.e))
_SCAN = tl.constexpr(128)  # rows of the table that are searched at a time
_STRIDES = [f"{tensor}_{axis}_stride" for tensor in ("query", "key", "value") for axis in ("token", "head")]


@triton.jit
def _locate(
    table: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    index: tl.tensor,
    GROUP: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row that block `index` belongs to, its place in that row, and the end of the rows' tokens.

    Past the last block, the row is `rows` or more and the place counts on from zero.
    """
    row, before, blocks, end, start = 0, 0, 0, 0, 0
    while start < rows:
        each = start + tl.arange(0, _SCAN)
        entry = table + each.to(tl.int64) * width
        first, new = tl.load(entry, each < rows, 0), tl.load(entry + 1, each < rows, 0)
        own = tl.cdiv(new * GROUP, PAIRS)
        passed = blocks + tl.cumsum(own, 0) <= index
        row += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, own, 0))
        blocks += tl.sum(own)
        end = tl.maximum(end, tl.max(tl.where(new > 0, first + new, 0)))
        start += _SCAN
    return row, index - before, end


@triton.jit
def _load(starts: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """A vector of SIZE elements from each of `starts`, with zeros past its end and where masked."""
    column = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + column, mask[:, None] & (column < SIZE), 0.0)


@triton.jit
def _store(starts: tl.tensor, vectors: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr) -> None:
    column = tl.arange(0, vectors.shape[1])[None, :]
    tl.store(starts[:, None] + column, vectors, mask[:, None] & (column < SIZE))


@triton.jit
def _sources(
    paged: tl.tensor,
    fresh: tl.tensor,
    stride: tl.tensor,
    token: tl.tensor,
    SIZE: tl.constexpr,
    UNIT: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Where a tile's vectors start. It begins at new token `token`, and those before 0 are in the page."""
    size: tl.constexpr = paged.dtype.element_ty.primitive_bitwidth // 8
    each = tl.arange(0, KEYS)
    old = each < -token
    # The choice is between integers, because the AMD backend fails on one between pointers.
    base = tl.where(old, paged.to(tl.int64), (fresh + token * stride * UNIT).to(tl.int64))
    starts = (base + each * tl.where(old, SIZE * size, stride * (UNIT * size))).to(paged.dtype)
    return tl.multiple_of(starts, UNIT * size)


@triton.jit
def _within(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`0 <= x < count` in one comparison."""
    return x.to(tl.uint32) < count.to(tl.uint32)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The closed form cancels near zero, where the series takes over. libdevice cannot be interpreted."""
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    decay = tl.exp2(tl.abs(x) * (-2 * _LOG2_E))
    closed = (1 - decay) / (1 + decay)
    return tl.where(square < 1 / 16, tl.fma(series * square, x, x), tl.where(x < 0, -closed, closed))


@triton.jit(
    do_not_specialize=["tokens", "rows", "width", "window", *_STRIDES],
    do_not_specialize_on_alignment=["table", "sinks"],
)
def _attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    rows: tl.int32,
    width: tl.int32,
    window: tl.int32,
    scale: tl.float32,
    softcap: tl.tensor,
    query_token_stride: tl.int64,  # strides count in UNITs, which tells the compiler how wide a load may be
    query_head_stride: tl.int64,
    key_token_stride: tl.int64,
    key_head_stride: tl.int64,
    value_token_stride: tl.int64,
    value_head_stride: tl.int64,
    UNIT: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    PADDED_D: tl.constexpr,
    PADDED_DV: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    index, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    row, block, end = _locate(table, rows, width, index, GROUP, PAIRS)
    if row >= rows:  # the spare programs share out the tokens that belong to no row
        spare = tl.num_programs(0) // HEADS - (index - block)
        cleared = end * GROUP + block * PAIRS
        while cleared < tokens * GROUP:
            unowned = cleared + tl.arange(0, PAIRS)
            vector = ((unowned // GROUP).to(tl.int64) * HEADS + head) * GROUP + unowned % GROUP
            _store(out + vector * DV, tl.zeros((PAIRS, PADDED_DV), tl.float32), unowned < tokens * GROUP, DV)
            cleared += spare * PAIRS
        return

    # The interpreter ignores annotations.
    key_token_stride, value_token_stride = key_token_stride.to(tl.int64), value_token_stride.to(tl.int64)
    entry = table + row.to(tl.int64) * width
    first, new, cached = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    low = (
        tl.cdiv(new * GROUP, PAIRS) - 1 - block
    ) * PAIRS  # later tokens have more work, so they start first
    pair = low + tl.arange(0, PAIRS)
    token, query_head = pair // GROUP, head * GROUP + pair % GROUP
    live, position = token < new, cached + token
    query += ((first + token) * query_token_stride + query_head.to(tl.int64) * query_head_stride) * UNIT
    key += (first * key_token_stride + head.to(tl.int64) * key_head_stride) * UNIT
    value += (first * value_token_stride + head.to(tl.int64) * value_head_stride) * UNIT
    queries = _load(query, live, D, PADDED_D)

    # A token is written by the block that holds its first pair.
    own = tl.cdiv(low, GROUP) + tl.arange(0, WRITES)
    writes = (own < new) & (own * GROUP < low + PAIRS)
    own_page = tl.load(entry + 3 + (cached + own) // PAGE, writes, 0).to(tl.int64)
    home = (own_page * HEADS + head) * PAGE + (cached + own) % PAGE
    new_keys = _load(key + own * key_token_stride * UNIT, writes, D, PADDED_D)
    new_values = _load(value + own * value_token_stride * UNIT, writes, DV, PADDED_DV)
    _store(key_pages + home * D, new_keys, writes, D)
    _store(value_pages + home * DV, new_values, writes, DV)

    # The running softmax is in base 2. Its peak starts finite, so that unseen tiles give 0 and never NaN.
    peak = tl.full((PAIRS,), -3.0e38, tl.float32)
    mass = tl.zeros((PAIRS,), tl.float32)
    total = tl.zeros((PAIRS, PADDED_DV), tl.float32)
    oldest = tl.maximum(cached + low // GROUP - window + 1, 0)
    stop = cached + tl.minimum((low + PAIRS - 1) // GROUP + 1, new)
    # Each page number is read a tile early. Otherwise the pipeline spends half of its depth on it.
    page = tl.load(entry + 3 + oldest // PAGE)
    for tile in steps(oldest // KEYS, tl.cdiv(stop, KEYS)):
        start = tile * KEYS
        seen = start + tl.arange(0, KEYS)
        slot = (page.to(tl.int64) * HEADS + head) * PAGE + start % PAGE
        page = tl.load(entry + 3 + (start + KEYS) // PAGE, start + KEYS < stop, 0)
        wanted = _within(seen - oldest, stop - oldest)
        key_starts = _sources(key_pages + slot * D, key, key_token_stride, start - cached, D, UNIT, KEYS)
        value_starts = _sources(
            value_pages + slot * DV, value, value_token_stride, start - cached, DV, UNIT, KEYS
        )
        keys, values = _load(key_starts, wanted, D, PADDED_D), _load(value_starts, wanted, DV, PADDED_DV)

        scores = dot(queries, tl.trans(keys), tl.zeros((PAIRS, KEYS), tl.float32))
        if softcap is not None:
            scores = _tanh(scores * (scale / softcap)) * (softcap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        if (start + KEYS - 1 > cached + low // GROUP) | (start < stop - window):
            scores = tl.where(_within(position[:, None] - seen[None, :], window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, tl.fma(mass, fade, tl.sum(weights, 1))
        total = dot(narrow(weights, dtype), values, total * fade[:, None])

    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + query_head) * _LOG2_E - peak)
    result = narrow(total * (1 / tl.where(live, mass, 1.0))[:, None], dtype)
    # Counted afresh and in 32 bits, since addresses kept from before the loop would spill.
    out += ((first + low // GROUP) * HEADS + head) * (GROUP * DV)
    local = low % GROUP + tl.arange(0, PAIRS)
    _store(out + (local // GROUP * (HEADS * GROUP) + local % GROUP) * DV, result, pair < new * GROUP, DV)


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _tile(padded_dim: int, padded_value_dim: int, dtype: torch.dtype, device: torch.device) -> Tile:
    """Hopper's half-precision tiles were timed on an H200. The others are sized to fit without spills."""
    size = max(padded_dim, padded_value_dim)
    if dtype == torch.float32 or size > 256:
        return Tile(16, padded_value_dim, 16, warps=4, stages=2 if size <= 256 else 1)
    hopper = architecture(device) == "cuda:90"
    if size > 128:
        return Tile(32, padded_value_dim, 32, warps=4, stages=3 if hopper else 2)
    return Tile(64, padded_value_dim, 64 if hopper else 32, warps=4, stages=3)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    table: Tensor,
    most_new_tokens: int,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    (tokens, query_heads, dim), (_, heads, page_size, value_dim) = query.shape, value_pages.shape
    out = query.new_empty((tokens, query_heads, value_dim))
    if not tokens:
        return out
    (rows, width), group = table.shape, query_heads // heads
    padded_dim, padded_value_dim = _padded(dim), _padded(value_dim)
    tile = _tile(padded_dim, padded_value_dim, query.dtype, query.device)
    boundary = math.gcd(16, key_pages.data_ptr(), value_pages.data_ptr())
    unit = math.gcd(dim, value_dim, boundary // query.element_size())
    inputs = [aligned(tensor, unit) for tensor in (query, key, value)]
    # Both bound the blocks of any table. One more leaves a program to spare for the tokens of no row.
    blocks = min(rows * -(-most_new_tokens * group // tile.rows), tokens * group // tile.rows + rows) + 1
    with torch.cuda.device_of(query):
        _attention_kernel[(blocks * heads,)](
            *(*inputs, key_pages, value_pages, table.contiguous(), sinks, out),
            *(tokens, rows, width, min(window or 1 << 30, 1 << 30), scale, softcap or None),
            *(stride // unit for tensor in inputs for stride in tensor.stride()[:2]),
            *(unit, heads, group, page_size, dim, value_dim, padded_dim, tile.columns, tile.rows, tile.step),
            _padded(-(-tile.rows // group)),
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=False,  # or the compiler could fuse for some places in a tile and not for others
        )
    return out

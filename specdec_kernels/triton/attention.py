"""Ragged attention in two launches: sums over fixed splits of each row's keys, then their merge.

A program of the first owns one KV head of one row, a block of that row's (new token, query head of the group)
pairs, and some of its splits, as `schedule.py` shares them out. It reads cached keys from the pages and new
keys from the arguments. The second launch, in `merge.py`, writes the pages and the output.

A token's bits depend on its own row alone. Splits and key tiles start at multiples of their size, one loop
body serves them all, a tile or split that a token cannot see leaves its sums untouched, splits are merged in
order whichever launch does it, and no count is compiled into the kernel that sums.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec_kernels.triton.merge import LOG2_E, NO_PEAK, finish_attention, merge_scales, merge_totals
from specdec_kernels.triton.products import Tile, aligned, architecture, dot, narrow, processors, steps
from specdec_kernels.triton.schedule import locate, measure

SPLIT = 256  # keys
_SPARE_BYTES = 64 << 20  # of scratch, for the sums of splits that are kept apart
_PROGRAMS_PER_PROCESSOR = 4
_STRIDES = [f"{tensor}_{axis}_stride" for tensor in ("query", "key", "value") for axis in ("token", "head")]


@triton.jit
def _load(starts: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """A vector of SIZE elements from each of `starts`, with zeros past its end and where masked."""
    column = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + column, mask[:, None] & (column < SIZE), 0.0)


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
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    closed = (1 - decay) / (1 + decay)
    return tl.where(square < 1 / 16, tl.fma(series * square, x, x), tl.where(x < 0, -closed, closed))


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    left, right = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
    return left, right


@triton.jit
def _keep(
    totals: tl.tensor,
    scales: tl.tensor,
    owned: tl.tensor,
    merges: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
) -> None:
    """Store a split's sums, or merge them into those stored. A quarter at a time, or it would spill."""
    left, right = _halves(total)
    first, second = _halves(left)
    third, fourth = _halves(right)
    quarters = (first, second, third, fourth)
    totals = totals[:, None] + tl.arange(0, total.shape[1] // 4)
    if merges:
        tl.debug_barrier()  # other threads may have stored what this one loads, and the reverse
        old_peak, old_mass = tl.load(scales, owned, 0.0), tl.load(scales + 1, owned, 0.0)
        peak, mass, old_fade, fade = merge_scales(old_peak, old_mass, peak, mass)
        for i in tl.static_range(4):
            old = tl.load(totals + i * totals.shape[1], owned[:, None], 0.0)
            tl.debug_barrier()
            merged = merge_totals(old, old_fade[:, None], quarters[i], fade[:, None])
            tl.store(totals + i * totals.shape[1], merged, owned[:, None])
    else:
        for i in tl.static_range(4):
            tl.store(totals + i * totals.shape[1], quarters[i], owned[:, None])
    tl.store(scales, peak, owned)
    tl.store(scales + 1, mass, owned)


@triton.jit(
    do_not_specialize=["tokens", "rows", "width", "window", "spare", *_STRIDES],
    do_not_specialize_on_alignment=["table"],
)
def _attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    table: tl.tensor,
    totals: tl.tensor,  # [T + spare, Hq, PADDED_DV]: the weighted sums of values
    scales: tl.tensor,  # the same with 2 for the last size: the peak score, and the sum of weights
    places: tl.tensor,  # [rows, 2], for the second launch: a row's first split kept apart, and its first slot
    tokens: tl.int32,
    rows: tl.int32,
    width: tl.int32,
    window: tl.int32,
    spare: tl.int32,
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
    SPLIT: tl.constexpr,
    CAUSAL: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    PADDED_D: tl.constexpr,
    PADDED_DV: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = query.dtype.element_ty
    # The work that the table really has shares out the grid, so neither padding nor short rows cost a long
    # row its programs.
    index, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    batch = table, rows, width, window
    leading, all_blocks, all_apart = measure(batch, spare, GROUP, PAIRS, SPLIT)
    load = tl.maximum(tl.cdiv(all_apart, tl.maximum(tl.num_programs(0) // HEADS - all_blocks, 1)), 1)
    if index >= all_blocks + all_apart // load:
        return
    row, index, spare_slot = locate(batch, index, leading, load, GROUP, PAIRS, SPLIT)
    if row >= rows:
        return
    entry = table + row.to(tl.int64) * width
    first, new, cached = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    first_apart = tl.maximum(cached - window + 1, 0) // SPLIT + leading
    spare_slot += tokens
    if (index == 0) & (head == 0):
        tl.store(places + row * 2, first_apart)
        tl.store(places + row * 2 + 1, spare_slot)
    blocks = tl.cdiv(new * GROUP, PAIRS)
    part, parts = index // blocks, 1 + tl.maximum(tl.cdiv(cached + new, SPLIT) - first_apart, 0) // load
    low = (blocks - 1 - index % blocks) * PAIRS  # later tokens have more work, so start first
    earliest, latest = cached + low // GROUP, cached + tl.minimum((low + PAIRS - 1) // GROUP, new - 1)
    row_end = cached + new
    block_stop = latest + 1 if CAUSAL else row_end
    first_split = tl.maximum(earliest - window + 1, 0) // SPLIT
    split = tl.where(part == 0, first_split, tl.maximum(first_split, first_apart - 1) + part)
    if split * SPLIT >= block_stop:
        return

    # The interpreter ignores annotations.
    key_token_stride, value_token_stride = key_token_stride.to(tl.int64), value_token_stride.to(tl.int64)
    pair = low + tl.arange(0, PAIRS)
    token, query_head = pair // GROUP, head * GROUP + pair % GROUP
    position = cached + token
    query += ((first + token) * query_token_stride + query_head.to(tl.int64) * query_head_stride) * UNIT
    key += (first * key_token_stride + head.to(tl.int64) * key_head_stride) * UNIT
    value += (first * value_token_stride + head.to(tl.int64) * value_head_stride) * UNIT
    queries = _load(query, token < new, D, PADDED_D)

    # A weight of zero does not hide a value that is NaN or infinite. A split where that may have happened is
    # done again for one position at a time, `alone`, with only the keys that it sees.
    alone = -1
    while split * SPLIT < block_stop:
        lowest, highest = tl.where(alone < 0, earliest, alone), tl.where(alone < 0, latest, alone)
        # A position that sees none of the split gets an empty range at one of its edges, and so no tile.
        oldest = tl.minimum(tl.maximum(lowest - window + 1, split * SPLIT), (split + 1) * SPLIT)
        stop = tl.maximum(tl.minimum(highest + 1 if CAUSAL else row_end, (split + 1) * SPLIT), oldest)
        # The running softmax is in base 2.
        peak = tl.full((PAIRS,), NO_PEAK, tl.float32)
        mass = tl.zeros((PAIRS,), tl.float32)
        total = tl.zeros((PAIRS, PADDED_DV), tl.float32)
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
                scores = _tanh(scores * (scale / softcap)) * (softcap * LOG2_E)
            else:
                scores *= scale * LOG2_E
            if (start + KEYS - 1 > earliest) | (start <= latest - window):
                if CAUSAL:
                    visible = _within(position[:, None] - seen[None, :], window)
                else:
                    visible = _within(row_end - 1 - seen[None, :], (row_end - 1 - position + window)[:, None])
                scores = tl.where(visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, mass = new_peak, tl.fma(mass, fade, tl.sum(weights, 1))
            total = dot(narrow(weights, dtype), values, total * fade[:, None])

        # Pairs are counted afresh, from `lowest` and in 32 bits: offsets kept across the loop would spill.
        local = (low - (lowest - cached) * GROUP + tl.arange(0, PAIRS)).to(tl.uint32)
        owned = _within(local, (highest + 1 - lowest) * GROUP)
        suspect = False
        if (lowest < highest) & ((stop - 1 > earliest) | (oldest <= latest - window)):
            suspect = tl.max(tl.where(owned[:, None] & (total != total), 1, 0)) > 0
        if suspect:
            alone = earliest
        else:
            slot_apart = spare_slot + (split - first_apart) * (row_end - cached)
            place = tl.where(split < first_apart, tl.load(entry), slot_apart) + (lowest - cached)
            place = (place.to(tl.int64) * HEADS + head) * GROUP
            vector = (local // GROUP * (HEADS * GROUP) + local % GROUP).to(tl.int32)
            own_totals, own_scales = totals + place * PADDED_DV, scales + place * 2
            merges = (first_split < split) & (split < first_apart)
            _keep(own_totals + vector * PADDED_DV, own_scales + vector * 2, owned, merges, peak, mass, total)
            split += tl.where(highest == latest, tl.where(split + 1 < first_apart, 1, parts), 0)
            alone = tl.where(highest == latest, -1, alone + 1)


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _tile(padded_dim: int, padded_value_dim: int, dtype: torch.dtype, device: torch.device) -> Tile:
    """Hopper's half-precision tiles were timed on an H200. The others are sized to fit without spills."""
    size = max(padded_dim, padded_value_dim)
    if dtype == torch.float32 or size > 256:
        return Tile(16, padded_value_dim, 16, warps=4 if size <= 128 else 8, stages=2 if size <= 256 else 1)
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
    causal: bool = True,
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
    query, key, value = (aligned(tensor, unit) for tensor in (query, key, value))
    strides = [stride // unit for tensor in (query, key, value) for stride in tensor.stride()[:2]]

    # Both bound the blocks of any table.
    programs = min(rows * -(-most_new_tokens * group // tile.rows), tokens * group // tile.rows + rows)
    splits = -(-(width - 3) * page_size // SPLIT)
    slots = _SPARE_BYTES // (query_heads * padded_value_dim * 4)
    # A row with a great many new tokens fills the GPU as it is, however few its splits.
    spare = min(max(splits - 1, 0) * tokens, slots) if 8 * min(most_new_tokens, tokens) <= slots else 0
    if spare:
        enough = -(-_PROGRAMS_PER_PROCESSOR * processors(query.device) // heads)
        programs += min(programs * (splits - 1), enough)
    totals, scales = (
        query.new_empty((tokens + spare, query_heads, size), dtype=torch.float32)
        for size in (padded_value_dim, 2)
    )
    shared = key, value, key_pages, value_pages, table.contiguous(), totals, scales, table.new_empty(rows, 2)
    counts = tokens, rows, width, min(window or 1 << 30, 1 << 30)
    sizes = unit, heads, group, page_size, SPLIT, causal, dim, value_dim, padded_dim, padded_value_dim
    # Four elements to a thread. The interpreter's time goes by programs, and no bit depends on this.
    vectors = 32 if architecture(query.device) == "interpreter" else max(512 // padded_value_dim, 1)
    # Without fusion, or the compiler could fuse for some places in a tile and not for others.
    options: dict[str, int] = {"enable_fp_fusion": False}
    if architecture(query.device).startswith("cuda"):
        options["maxnreg"] = 255  # left to choose, the assembler spills to fit more programs on a processor
    with torch.cuda.device_of(query):
        _attention_kernel[(max(programs, 1) * heads,)](
            *(query, *shared, *counts, spare, scale, softcap or None, *strides),
            *(*sizes, tile.rows, tile.step),
            num_warps=tile.warps,
            num_stages=tile.stages,
            **options,
        )
        finish_attention[(triton.cdiv(tokens * query_heads, vectors),)](
            out, sinks, *shared, *counts, spare > 0, *strides[2:], *sizes, vectors, num_warps=4, **options
        )
    return out

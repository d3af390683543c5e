"""Top-k and top-p with no sort: each launch finds a digit of the score at the cut, and one more bans.

In rising order, the cut is the first score at which the running mass exceeds what is spare. For top-k each
token's mass is one. Masses are integers, so the order of the atomic sums does not matter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec_kernels.reference import sampling as reference
from specdec_kernels.triton.products import times

_BLOCK = 1024
_WIDEST_GAP, _LOG2_E = tl.constexpr(reference.WIDEST_GAP), tl.constexpr(reference.LOG2_E)
_LN2_HIGH, _LN2_EXCESS = tl.constexpr(reference.LN2_HIGH), tl.constexpr(reference.LN2_EXCESS)
_SERIES = tl.constexpr(reference.SERIES)


def keep_top_k(scores: Tensor, counts: Tensor) -> None:
    _truncate(scores, counts, None)


def drop_tail(scores: Tensor, shares: Tensor) -> None:
    _truncate(scores, shares, scores.amax(-1))


def _truncate(scores: Tensor, limits: Tensor, peaks: Tensor | None) -> None:
    rows, size = scores.shape
    if not rows:
        return
    # A digit's bits. Triton's histogram counts cheaply but cannot weigh, so top-p pays for each bin.
    width, dtype = (8, torch.int32) if peaks is None else (4, torch.int64)
    blocks, digits, bins = -(-size // _BLOCK), 32 // width, 2**width
    sums = scores.new_zeros((rows, digits, bins), dtype=dtype)
    # Before each digit: those above it, and the spare mass.
    states = sums.new_empty((rows, digits, 2), dtype=torch.int64)
    ties = None if peaks is None else sums.new_empty((rows, blocks, bins))  # each block's last sums
    shared = scores, size, limits, peaks, sums, states, ties, reference.mass_bits(size), blocks
    options = {"WIDTH": width, "BLOCK": _BLOCK, "num_warps": 2, "enable_fp_fusion": False}
    with torch.cuda.device_of(scores):
        for digit in range(digits):
            _narrow[(rows * blocks,)](*shared, digit, LAST=False, **options)
        _narrow[(rows * blocks,)](*shared, digits, LAST=True, **options)


@triton.jit
def _order(scores: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the scores. Zeros of either sign tie, and NaNs tie at the top."""
    bits = scores.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    ranks = tl.where(magnitude > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -magnitude, magnitude))
    return (ranks ^ -(2**31)).to(tl.uint32, bitcast=True)


@triton.jit
def _masses(gaps: tl.tensor, bits: tl.tensor) -> tl.tensor:
    gaps = tl.minimum(gaps, _WIDEST_GAP)
    halvings = (times(gaps, _LOG2_E) + 0.5).to(tl.int32)
    rest = (times(halvings.to(tl.float32), _LN2_HIGH) - gaps) - times(halvings.to(tl.float32), _LN2_EXCESS)
    total = times(rest, _SERIES[0]) + _SERIES[1]
    for i in tl.static_range(2, 8):
        total = times(total, rest) + _SERIES[i]
    return (total * ((127 + bits - halvings) << 23).to(tl.float32, bitcast=True)).to(tl.int64)


@triton.jit(do_not_specialize=range(2, 10))  # all that comes after the size
def _narrow(
    scores: tl.tensor,
    size: tl.tensor,
    limits: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    states: tl.tensor,
    ties: tl.tensor,
    bits: tl.tensor,
    blocks: tl.tensor,
    digit: tl.tensor,
    LAST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Settles the previous digit from its sums. Then it adds a block to this digit's sums, or bans in it."""
    DIGITS: tl.constexpr = 32 // WIDTH
    BINS: tl.constexpr = 2**WIDTH
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    limit = tl.load(limits + row)
    if peaks is None:
        active = (limit > 0) & (limit < size)
    else:
        peak = tl.load(peaks + row)
        active = (limit > 0) & (tl.abs(peak) < float("inf"))
    if active:
        tokens, bins = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BINS)
        scores += row * size
        values, inside = tl.load(scores + tokens, tokens < size, float("-inf")), tokens < size
        sums += (row * DIGITS + digit) * BINS
        states += (row * DIGITS + digit) * 2
        found, spare = row * 0, row * 0
        if digit > 0:
            earlier = tl.load(sums - BINS + bins)
            if digit > 1:
                found, spare = tl.load(states - 2), tl.load(states - 1)
            elif peaks is None:
                spare = size - limit
            else:
                total = tl.sum(earlier)
                spare = tl.minimum((tl.minimum(limit, 1.0) * total.to(tl.float32)).to(tl.int64), total - 1)
            below = tl.cumsum(earlier, 0) <= spare
            found = found * BINS + tl.sum(below.to(tl.int32))
            spare -= tl.sum(tl.where(below, earlier, 0))

        order = _order(values)
        if LAST:
            banned = order < found.to(tl.uint32)
            if peaks is None:
                if found == 2**32 - 1:  # nothing is below NaN
                    banned = tokens < 0
            elif tl.load(ties + (row * blocks + block) * BINS + found % BINS) > 0:
                first = block * 0
                while first < block:
                    others = first + tl.arange(0, 256)
                    places = (row * blocks + others) * BINS + found % BINS
                    spare -= tl.sum(tl.load(ties + places, others < block, 0))
                    first += 256
                tied = order == found.to(tl.uint32)
                mass = _masses(peak - tl.max(tl.where(tied, values, float("-inf"))), bits)
                banned |= tied & (tl.cumsum(tied.to(tl.int32), 0) * mass <= spare)
            tl.debug_barrier()  # the compiler may give a score to one thread to load, and another to store
            tl.store(scores + tokens, tl.where(banned, float("-inf"), values), inside)
        else:
            if block == 0:
                tl.store(states, found)
                tl.store(states + 1, spare)
            order >>= ((DIGITS - 1 - digit) * WIDTH).to(tl.uint32)
            inside &= order >> WIDTH == found.to(tl.uint32)
            if peaks is not None:
                inside &= peak - values < _WIDEST_GAP
            own = tl.zeros([BINS], sums.dtype.element_ty)
            if tl.max(inside.to(tl.int32)) > 0:  # after the first digits, few blocks have such a score
                own_digits = (order & (BINS - 1)).to(tl.int32)
                if peaks is None:
                    own = tl.histogram(own_digits, BINS, inside)
                else:
                    matches = tl.where(inside, own_digits, -1)[None, :] == bins[:, None]
                    own = tl.sum(tl.where(matches, _masses(peak - values, bits)[None, :], 0), 1)
                tl.atomic_add(sums + bins, own, own > 0, sem="relaxed")
            if peaks is not None:  # noqa: SIM102  (the first test is the compiler's)
                if digit == DIGITS - 1:
                    tl.store(ties + (row * blocks + block) * BINS + bins, own)

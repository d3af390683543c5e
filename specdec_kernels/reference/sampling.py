"""Sampling. Every backend must give the tokens that this gives on the same device."""

from collections.abc import Iterator

import torch
from torch import Tensor

# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as signed integers.
GOLDEN, FIRST, SECOND = (c - 2**64 for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
WIDEST_GAP = 44.0  # a score so far below the best has no mass
LOG2_E, LN2_HIGH, LN2_EXCESS = 1.44269504, 0.693359375, 2.12194440e-4  # multiples of the second are exact
SERIES = (1 / 5040, 1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0)
_AT_ONCE = 2**20  # scores, each of which takes up to about 40 bytes of scratch


def gumbel(keys: Tensor, vocab_size: int) -> Tensor:
    """The noise of int64 `[...]` keys, as fp32 `[..., vocab_size]`."""
    bits = keys[..., None] + torch.arange(vocab_size, device=keys.device) * GOLDEN
    for shift, factor in ((30, FIRST), (27, SECOND)):
        bits ^= (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        bits *= factor
    # The largest noise comes from the smallest uniforms, where fp32 is finest. Neither end may be reached.
    uniform = bits.float().abs_().mul_(2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def gumbel_argmax(scores: Tensor, keys: Tensor, greedy: Tensor) -> Tensor:
    """`[B, T, V]` scores, and `[B, T]` keys and flags, to contiguous `[B, T]` tokens."""
    tokens = keys.new_empty(keys.shape)
    step = max(1, _AT_ONCE // max(1, scores.shape[1] * scores.shape[2]))
    for first in range(0, len(scores), step):
        rows = slice(first, first + step)
        best, sampled = (scores[rows].float() + gumbel(keys[rows], scores.shape[2])).max(-1)
        sampled = torch.where(best > -torch.inf, sampled, -1)  # NaN is the largest, and fails this too
        tokens[rows] = torch.where(greedy[rows], scores[rows].argmax(-1), sampled)
    return tokens


def keep_top_k(scores: Tensor, counts: Tensor) -> None:
    """Contiguous fp32 `[N, V]` scores and int64 `[N]` counts."""
    size = scores.shape[1]
    for rows, count in _some_rows(scores, counts):
        cut = rows.sort().values.gather(1, torch.where(count > 0, size - count, 0).clamp(min=0))
        rows.masked_fill_(rows < cut, -torch.inf)


def drop_tail(scores: Tensor, shares: Tensor) -> None:
    """Contiguous fp32 `[N, V]` scores and `[N]` shares."""
    for rows, share in _some_rows(scores, shares):
        peak, (rising, order) = rows.amax(-1, keepdim=True), rows.sort(stable=True)
        sums = masses(peak - rising, mass_bits(scores.shape[1])).cumsum(-1)
        total = sums[:, -1:]
        spare = (share.clamp(max=1) * total.float()).long().minimum(total - 1)
        dropped = (sums <= spare) & (share > 0) & peak.isfinite()
        rows.masked_fill_(dropped.scatter(1, order, dropped), -torch.inf)


def mass_bits(vocab_size: int) -> int:
    """As many as leave room for a row's sum."""
    return 62 - vocab_size.bit_length()


def masses(gaps: Tensor, bits: int) -> Tensor:
    """`exp(-gaps) * 2**bits` as int64. Each product and sum rounds to fp32, alike on any device."""
    gaps = torch.where(gaps < WIDEST_GAP, gaps, WIDEST_GAP)
    halvings = (gaps * LOG2_E + 0.5).int()
    rest = (halvings.float() * LN2_HIGH - gaps) - halvings.float() * LN2_EXCESS
    total = torch.full_like(rest, SERIES[0])
    for term in SERIES[1:]:
        total.mul_(rest).add_(term)
    return (total * ((127 + bits - halvings) << 23).view(torch.float32)).long()


def _some_rows(scores: Tensor, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    step = max(1, _AT_ONCE // scores.shape[1])
    return zip(scores.split(step), values[:, None].split(step), strict=True)

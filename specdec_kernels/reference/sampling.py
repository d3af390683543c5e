"""Sampling. Every backend must give the tokens that this gives on the same device."""

import torch
from torch import Tensor

# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as signed integers.
GOLDEN, FIRST, SECOND = (c - 2**64 for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_AT_ONCE = 2**20  # scores, each of which takes about 24 bytes of scratch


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

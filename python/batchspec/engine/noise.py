"""Gumbel noise that is a pure function of seed, position and token id."""

import torch
from torch import Tensor

from specdec_kernels.transfer import upload

# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as signed integers.
_GOLDEN, _FIRST, _SECOND = (c - 2**64 for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def derive(seed: int, counter: int) -> int:
    """An int64 that looks unrelated to that of any other seed or counter."""
    state = seed
    for addend in (_GOLDEN, (counter + 1) * _GOLDEN):
        state = (state + addend) % 2**64
        state = (state ^ state >> 30) * _FIRST % 2**64
        state = (state ^ state >> 27) * _SECOND % 2**64
        state ^= state >> 31
    return state - 2**63


def gumbel(keys: list[int], vocab_size: int, device: torch.device) -> Tensor:
    """fp32 `[len(keys), vocab_size]`, where each key is `derive(seed, position)`."""
    bits = upload(torch.tensor(keys), device)[:, None] + torch.arange(vocab_size, device=device) * _GOLDEN
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        bits ^= (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        bits *= factor
    # The largest noise comes from the smallest uniforms, where fp32 is finest. Neither end may be reached.
    uniform = bits.float().abs_().mul_(2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()

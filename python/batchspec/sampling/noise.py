"""The keys from which sampling takes its noise: a pure function of seed and position."""

import numpy as np

# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as arrays, with which numpy is quickest.
_GOLDEN, _FIRST, _SECOND, _30, _27, _31, _SIGN = (
    np.array(constant, dtype=np.uint64)
    for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 30, 27, 31, 2**63)
)


def derive(seed: int, counter: int) -> int:
    """An int64 that looks unrelated to that of any other seed or counter."""
    return int(derive_many([seed], [counter], 1)[0, 0])


def derive_many(seeds: list[int], counters: list[int], width: int) -> np.ndarray:
    """`[N, width]`: `derive` for each seed, at its counter and those that follow."""
    states = _mix(np.array([seed % 2**64 for seed in seeds], dtype=np.uint64) + _GOLDEN)
    steps = np.add.outer(np.array(counters, dtype=np.int64), np.arange(1, width + 1, dtype=np.int64))
    keys: np.ndarray = _mix(states[:, None] + steps.view(np.uint64) * _GOLDEN) ^ _SIGN
    return keys.view(np.int64)


def _mix(states: np.ndarray) -> np.ndarray:
    states = (states ^ states >> _30) * _FIRST
    states = (states ^ states >> _27) * _SECOND
    states ^= states >> _31
    return states

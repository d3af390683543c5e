"""The keys from which sampling takes its noise: a pure function of seed and position."""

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

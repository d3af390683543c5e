"""Rounds sizes up to a few buckets, so that a few graphs or compilations serve every forward."""


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def bucket(size: int, per_doubling: int = 2) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12..., or of a finer series with more buckets for each doubling."""
    step = max(1, power_of_two(size) // (2 * per_doubling))
    return -(-size // step) * step


def graph_bucket(tokens: int) -> int:
    """For packed forwards under graphs, where padding is nearly free."""
    return max(8, bucket(tokens))


def compile_bucket(tokens: int) -> int:
    """For compiled forwards without graphs, as on a CPU, where padding costs its arithmetic."""
    return max(2, bucket(tokens, per_doubling=4))

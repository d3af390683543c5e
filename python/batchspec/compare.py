"""The released address of `batchspec.jobs.compare`."""

from batchspec.jobs.compare import (
    Comparison,
    Mismatch,
    Tokens,
    compare,
    first_difference,
    match,
    plain_generate,
)

__all__ = ["Comparison", "Mismatch", "Tokens", "compare", "first_difference", "match", "plain_generate"]

"""Measures a decoder's speed and output beside the target's own `generate`."""

from batchspec.tools.baseline import Mismatch, Tokens, first_difference, match, plain_generate
from batchspec.tools.compare import Comparison, compare

__all__ = ["Comparison", "Mismatch", "Tokens", "compare", "first_difference", "match", "plain_generate"]

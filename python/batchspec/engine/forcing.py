"""Adds to a draft the tokens that a row's grammar forces. No model has to guess those."""

from dataclasses import dataclass

from batchspec.cache.base import KVCache
from batchspec.engine.cost_curve import CostCurve, padding_of
from batchspec.sampling.draft import Draft
from batchspec.sampling.sequence import Sequence


@dataclass(frozen=True)
class Forcing:
    """Amends drafts by as many forced tokens as a round has room for. They are certain to be accepted.

    Args:
        cost: the time of the target's forward by its tokens.
        most: the longest draft that forced tokens may make.
    """

    cost: CostCurve
    most: int

    def amend(self, rows: list[Sequence], draft: Draft, cache: KVCache) -> tuple[Draft, list[int]]:
        """The draft to verify, and how many tokens at the start of each row's are still the proposer's."""
        if not any(row.constraint for row in rows):
            return draft, draft.counts
        own = draft.lists()
        drafts, shared = list(own), list(draft.counts)
        for i, row in enumerate(rows):
            if row.constraint:
                valid, forced = row.constraint.continuation(row.tokens, own[i])
                drafts[i], shared[i] = (own[i][:valid] + forced)[: row.remaining - 1], valid
        lengths = [min(len(tokens), max(self.most, n)) for tokens, n in zip(drafts, shared, strict=True)]
        lengths = cache.limit(rows, lengths)
        widths = range(min(max(shared), max(lengths)), max(lengths) + 1)
        width = max(widths, key=lambda width: self._speed(lengths, width, cache))
        return Draft.of([tokens[: min(n, width)] for tokens, n in zip(drafts, lengths, strict=True)]), shared

    def _speed(self, lengths: list[int], width: int, cache: KVCache) -> float:
        """Tokens a second at this width, to which all rows' logits, or their whole forward, are padded."""
        tokens = sum(min(length, width) + 1 for length in lengths)
        padding = (len(lengths) * (width + 1) - tokens) * padding_of(cache)
        return tokens / float(self.cost(tokens + padding))

"""What the loop asks of every kind of draft."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchspec.cache.base import STEADY, Batch, KVCache, Row
from batchspec.cache.queue import Input, now
from batchspec.runtime.runner import Output


class Draft(NamedTuple):
    tokens: Input  # int64 [B, max(counts)], with -1 past each row's count; on any device
    counts: list[int]

    @classmethod
    def empty(cls, rows: int) -> "Draft":
        return cls(np.empty((rows, 0), dtype=np.int64), [0] * rows)

    @classmethod
    def of(cls, drafts: Sequence[Sequence[Any]]) -> "Draft":
        counts = list(map(len, drafts))
        padded = [[*tokens, *[-1] * (max(counts) - len(tokens))] for tokens in drafts]
        return cls(np.array(padded, dtype=np.int64), counts)

    @property
    def places(self) -> list[range]:
        """Where each row's tokens lie in the flattened tensor."""
        width = max(self.counts)
        return [range(i * width, i * width + count) for i, count in enumerate(self.counts)]

    def lists(self) -> list[list[int]]:
        """Each row's tokens. Those of a model make this wait for the device."""
        return [tokens[:count] for tokens, count in zip(now(self.tokens).tolist(), self.counts, strict=True)]


class DraftCost(NamedTuple):
    share: float = 0.0  # a first guess at one draft forward's time over the target's
    max_tokens: int = STEADY - 1  # that it can propose for a row in a round
    per_token: bool = True  # one forward for each token; False if any k costs the same


class Proposer:
    """It serves one engine, and can never change the output. This one proposes nothing."""

    caches: Sequence[KVCache] = ()  # the engine budgets, reserves, releases rows from and closes them

    def propose(self, rows: Sequence[Row], counts: list[int]) -> Draft:
        """Up to `counts[i]` next tokens of each row. At least one count is above zero."""
        return Draft.empty(len(rows))

    def read(self, batch: Batch, output: Output) -> None:
        """Sees each forward of the target, those of prefill too."""

    def observe(self, rows: Sequence[Row], accepted: list[int]) -> None:
        """The target kept this many tokens of each row's draft, and the rows already hold them."""

    def release(self, row: Row) -> None:
        """The row has finished or was abandoned."""

    def backlog(self, row: Row) -> int:
        """The tokens that it must read before it can draft for this row."""
        return 0

    def shareable(self, row: Row) -> int:
        """How many of the row's first tokens the target may take from other rows, unseen by `read`."""
        return row.max_length

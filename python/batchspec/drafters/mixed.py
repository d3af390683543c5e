"""A model or a head beside a lookup. In each round, a row takes its draft from one of the two."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from batchspec.cache.batch import Batch
from batchspec.cache.row import Row
from batchspec.drafters.lookup import LookupProposer, LookupSource
from batchspec.drafters.proposer import DraftCost, DraftSource, Lent, Proposer
from batchspec.model.forward.protocol import Output
from batchspec.sampling.draft import Draft
from batchspec.sampling.sequence import Sequence
from specdec_kernels.transfer import upload


@dataclass
class MixedSource:
    model: DraftSource
    lookup: LookupSource

    @property
    def cost(self) -> DraftCost:
        return self.model.cost

    def open(self, lent: Lent) -> Proposer:
        return MixedProposer(self.model.open(lent), self.lookup.open(lent))


class MixedProposer(Proposer):
    """The lookup notes a round's tokens during the target's next forward, so a GPU does not wait for it."""

    def __init__(self, model: Proposer, lookup: LookupProposer) -> None:
        self.caches = model.caches
        self._model, self._lookup = model, lookup
        self._taken: list[bool] = []
        self._unnoted: list[Sequence] = []

    def offers(self, rows: list[Sequence]) -> list[list[float]]:
        self._unnoted = rows
        return self._lookup.offers_as_noted(rows)

    def take(self, offers: list[bool]) -> None:
        self._taken = offers

    def propose(self, rows: list[Sequence], counts: list[int]) -> Draft:
        looked_up = [count * taken for count, taken in zip(counts, self._taken, strict=True)]
        drafted = [count - other for count, other in zip(counts, looked_up, strict=True)]
        if not any(looked_up):
            return self._model.propose(rows, drafted)
        found = self._lookup.propose(rows, looked_up)
        return _merged(self._model.propose(rows, drafted), found) if any(drafted) else found

    def read(self, batch: Batch, output: Output) -> None:
        self._model.read(batch, output)
        rows, self._unnoted = self._unnoted, []
        self._lookup.note(rows)

    def observe(self, rows: list[Sequence], accepted: list[int]) -> None:
        self._model.observe(rows, accepted)

    def release(self, row: Sequence) -> None:
        self._model.release(row)
        self._lookup.release(row)

    def backlog(self, row: Sequence) -> int:
        return self._model.backlog(row)

    def shareable(self, rows: list[Sequence]) -> Mapping[Row, int]:
        return self._model.shareable(rows)


def _merged(first: Draft, second: Draft) -> Draft:
    """One draft from two that have no row in common. The first stays on its device."""
    counts = list(map(max, first.counts, second.counts))
    ours, theirs = (pad(d.tokens, (0, max(counts) - d.tokens.shape[1]), value=-1) for d in (first, second))
    return Draft(torch.maximum(ours, upload(theirs, ours.device)), counts)

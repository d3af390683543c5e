"""One round: draft, verify, commit."""

from dataclasses import dataclass

from batchspec.cache.base import KVCache
from batchspec.drafters.proposer import Draft, Proposer
from batchspec.engine.sampler import Sampler
from batchspec.engine.sequence import Sequence
from batchspec.model.modes import decoding
from batchspec.model.runner import Runner
from batchspec.model.workspace import Workspace
from batchspec.stats import Meter


@dataclass
class Loop:
    cache: KVCache
    target: Runner
    proposer: Proposer
    sampler: Sampler
    meter: Meter
    workspace: Workspace

    def __post_init__(self) -> None:
        self.caches = [self.cache, *self.proposer.caches]
        self.cache.shareable = self.proposer.shareable

    @decoding()
    def round(self, rows: list[Sequence], counts: list[int]) -> tuple[list[int], list[int]]:
        """How many tokens each row was proposed, of the count asked for, and how many it accepted."""
        with self.meter.stage("draft"):
            draft = self.proposer.propose(rows, counts) if any(counts) else Draft.empty(len(rows))
        with self.meter.stage("verify"):
            for batch in self.cache.plan(rows, draft.places):
                output = self.target.forward(batch, draft.tokens)
                self.proposer.read(batch, output)
            accepted = self.sampler.commit(rows, output.logits, draft.tokens)
        self.cache.roll_back(rows)
        self.proposer.observe(rows, accepted)
        return draft.counts, accepted

    def release(self, row: Sequence) -> None:
        for part in (*self.caches, self.proposer):
            part.release(row)

"""One round: draft, verify, commit."""

from dataclasses import dataclass
from typing import NamedTuple

from batchspec.cache.base import KVCache
from batchspec.cache.meter import Meter
from batchspec.drafters.proposer import Draft, Proposer
from batchspec.engine.forcing import Forcing
from batchspec.model.modes import decoding
from batchspec.runtime.runner import Runner
from batchspec.runtime.workspace import Workspace
from batchspec.sampling.logprobs import score_prompts
from batchspec.sampling.sampler import Sampler
from batchspec.sampling.sequence import Sequence


class Outcome(NamedTuple):
    """For each row."""

    proposed: list[int]  # tokens, of the count asked for
    kept: list[int]  # of those
    verified: list[int]  # the whole draft, with what a grammar forced
    accepted: list[int]  # of that


@dataclass
class Loop:
    cache: KVCache
    target: Runner
    proposer: Proposer
    sampler: Sampler
    forcing: Forcing
    meter: Meter
    workspace: Workspace

    def __post_init__(self) -> None:
        self.caches = [self.cache, *self.proposer.caches]
        self.cache.shareable = self.proposer.shareable

    @decoding()
    def round(self, rows: list[Sequence], counts: list[int]) -> Outcome:
        score_prompts(rows, self.cache, self.target, self.proposer, self.sampler.exact)
        with self.meter.stage("draft"):
            proposal = self.proposer.propose(rows, counts) if any(counts) else Draft.empty(len(rows))
            draft, own = self.forcing.amend(rows, proposal, self.cache)
        with self.meter.stage("verify"):
            for batch in self.cache.plan(rows, draft.places):
                output = self.target.forward(batch, draft.tokens)
                self.proposer.read(batch, output)
            accepted = self.sampler.commit(rows, output.logits, draft)
        self.cache.roll_back(rows)
        self.proposer.observe(rows, kept := list(map(min, own, accepted)))
        self.workspace.queue.flush()  # what had to know the accepted tokens
        return Outcome(proposal.counts, kept, draft.counts, accepted)

    def release(self, row: Sequence) -> None:
        for cache in self.caches:
            cache.release(row)
        self.proposer.release(row)
        if row.constraint:
            row.constraint.close()

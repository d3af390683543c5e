"""One round: draft, verify, commit."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from batchspec import signals
from batchspec.cache.base import KVCache
from batchspec.cache.batch import Batch
from batchspec.cache.meter import Meter
from batchspec.drafters.proposer import Budgeted, Proposer
from batchspec.engine.scoring import score_prompts
from batchspec.model.forward.protocol import Output
from batchspec.model.modes import decoding
from batchspec.runtime.runner import Runner
from batchspec.runtime.workspace import Workspace
from batchspec.sampling.draft import Draft
from batchspec.sampling.sequence import Sequence
from specdec_kernels.transfer import upload


class Amender(Protocol):
    def amend(self, rows: list[Sequence], draft: Draft, cache: KVCache) -> tuple[Draft, list[int]]:
        """The draft to verify, and how many tokens at the start of each row's are still the proposer's."""


class Committer(Protocol):
    def commit(self, rows: list[Sequence], logits: Tensor, draft: Draft) -> list[int]:
        """Extends the rows from `[B, K + 1, V]` logits, and returns how many draft tokens each accepted."""


class Outcome(NamedTuple):
    """A round's counts of tokens, for each row."""

    proposed: list[int]  # of the count asked for
    kept: list[int]  # of those
    verified: list[int]  # the whole draft, with what a grammar forced
    accepted: list[int]  # of that


@dataclass
class Loop:
    target: Runner
    proposer: Proposer
    amender: Amender
    committer: Committer
    meter: Meter
    workspace: Workspace
    exact: bool

    def __post_init__(self) -> None:
        self.cache = self.target.cache
        self.caches: list[Budgeted] = [self.cache, *self.proposer.caches]

    @decoding()
    def round(self, rows: list[Sequence], counts: list[int]) -> Outcome:
        self.workspace.follow_stream(self.cache.model.device)
        score_prompts(rows, self.cache, self._prefill, self.exact)
        with self.meter.stage("draft"):
            proposal = self.proposer.propose(rows, counts) if any(counts) else Draft.empty(len(rows))
            draft, own = self.amender.amend(rows, proposal, self.cache)
        with self.meter.stage("verify"):
            accepted = self.committer.commit(rows, *self._verify(rows, draft))
        self.cache.roll_back(rows)
        release_media(rows)
        self.proposer.observe(rows, kept := list(map(min, own, accepted)))
        return Outcome(proposal.counts, kept, draft.counts, accepted)

    def release(self, row: Sequence) -> None:
        for cache in self.caches:
            cache.release(row)
        if row.constraint:
            row.constraint.close()
        self.proposer.release(row)

    def _verify(self, rows: list[Sequence], draft: Draft) -> tuple[Tensor, Draft]:
        """The target's logits, and the draft as far as it may be accepted."""
        with self.meter.prefill(behind := self.cache.is_behind(rows)):
            while behind and (batch := self.cache.prefill(rows, self.proposer.shareable(rows))):
                self._prefill(batch)
                behind = self.cache.is_behind(rows)
        with self.meter.prefill(behind and self.cache.is_behind(rows)):
            batch = self.cache.decode(rows, draft.places)
            self.proposer.read(batch, output := self.target.run(batch, draft.tokens))
        if any(draft.counts) and not self.cache.isolates_drafts:
            # The cache holds zeros for a draft that overflowed. The row must be fed that token as its own.
            overflowed = output.logits[:, 1:, 0].isnan()
            draft = draft._replace(tokens=upload(draft.tokens, overflowed.device).masked_fill(overflowed, -1))
        return output.logits, draft

    def _prefill(self, batch: Batch) -> Output:
        self.proposer.read(batch, output := self.target.run(batch))
        signals.deliver()
        return output


def release_media(rows: list[Sequence]) -> None:
    """Frees the pixels and embeddings of rows that have read their prompts, or have ended."""
    for row in rows:
        if row.media:
            row.media.release(row)

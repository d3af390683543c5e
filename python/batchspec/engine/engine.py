"""The loop: schedule, draft, verify, commit."""

from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from batchspec.cache.base import KVCache
from batchspec.drafters.model import ModelDrafter
from batchspec.drafters.protocol import Drafter, checked_proposal
from batchspec.engine.draft_length import DraftLength, Ratio, Round, Row
from batchspec.engine.sampler import Sampler
from batchspec.engine.scheduler import Scheduler
from batchspec.engine.sequence import Sequence
from batchspec.model.modes import decoding
from batchspec.stats import Meter


@dataclass
class Engine:
    """The state of one call. Nothing in it outlives the call but what `draft_length` has learnt."""

    cache: KVCache
    drafter: Drafter | None
    draft_length: DraftLength | int
    sampler: Sampler
    meter: Meter
    _acceptance: dict[Sequence, Ratio] = field(default_factory=lambda: defaultdict(Ratio))

    @property
    def caches(self) -> list[KVCache]:
        return [self.cache, self.drafter.cache] if isinstance(self.drafter, ModelDrafter) else [self.cache]

    def run(self, scheduler: Scheduler) -> Generator[list[Sequence], None, None]:
        """Yields the rows that each round advanced, which are none while the source has nothing ready."""
        try:
            while scheduler.live or not scheduler.exhausted:
                scheduler.admit()
                for cache in self.caches:
                    cache.reserve(scheduler.live)
                if rows := scheduler.pick():
                    self._round(rows)
                for row in rows:
                    if row.finish_reason:
                        scheduler.retire(row)
                        self._release(row)
                yield rows
        finally:
            for row in scheduler.live:
                self._release(row)
            for cache in self.caches:
                cache.close()

    @decoding()
    def _round(self, rows: list[Sequence]) -> None:
        lengths = [len(row.tokens) for row in rows]
        outlook = [Row(row.remaining, self._backlog(row), self._acceptance[row]) for row in rows]
        if isinstance(self.draft_length, int):
            asked = [min(self.draft_length, row.remaining - 1) for row in rows]
        else:
            asked = self.draft_length.choose(outlook)

        with self.meter.stage("draft"):
            draft, proposed = self._draft(rows, asked)
        fed = sum(lengths) + sum(proposed) - sum(map(self.cache.num_cached, rows))
        with self.meter.stage("verify"):
            logits = self.cache.forward(rows, draft, proposed, every_position=True)
            accepted = self.sampler.commit(rows, logits, draft)
        for row, count, hits in zip(rows, asked, accepted, strict=True):
            self.cache.roll_back(row)
            if self.drafter is not None and count:
                self.drafter.observe(row, hits)

        seconds = self.meter.end_round()
        if not isinstance(self.draft_length, int):
            times = seconds["verify",], seconds["draft",], seconds["draft", "prefill"]
            self.draft_length.observe(Round(outlook, asked, proposed, accepted, fed, *times))
        stats = self.meter.stats
        stats.rounds += 1
        stats.num_grouped_rounds += len(set(lengths)) == 1
        stats.num_generated_tokens += sum(len(row.tokens) for row in rows) - sum(lengths)
        stats.num_drafts += sum(map(bool, proposed))
        stats.num_draft_tokens += sum(proposed)
        stats.num_accepted_draft_tokens += sum(accepted)
        stats.peak_kv_bytes = max(stats.peak_kv_bytes, sum(cache.nbytes for cache in self.caches))

    def _draft(self, rows: list[Sequence], asked: list[int]) -> tuple[Tensor, list[int]]:
        if isinstance(self.drafter, ModelDrafter):
            asked = self.drafter.limit(rows, asked)
        if self.drafter is None or not any(asked):
            return torch.empty((len(rows), 0), dtype=torch.int64), [0] * len(rows)
        return checked_proposal(self.drafter.propose(rows, asked), asked)

    def _backlog(self, row: Sequence) -> int:
        if isinstance(self.drafter, ModelDrafter):
            return len(row.tokens) - self.drafter.cache.num_cached(row)
        return 0

    def _release(self, row: Sequence) -> None:
        self._acceptance.pop(row, None)
        self.cache.release(row)
        if self.drafter is not None:
            self.drafter.release(row)

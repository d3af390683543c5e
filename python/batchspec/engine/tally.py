"""Watches the rounds from outside: asks for the draft's lengths before each, and counts after it."""

from typing import Protocol
from weakref import WeakKeyDictionary, WeakSet

from batchspec.cache.meter import Stages
from batchspec.engine.cost_curve import CostCurve, bend, padding_of
from batchspec.engine.draft_length import DraftLength, Ratio, Round, RowState, Times
from batchspec.engine.loop import Loop, Outcome
from batchspec.sampling.sequence import Sequence


class Lengths(Protocol):
    def choose(self, rows: list[Sequence], loop: Loop) -> list[int]:
        """How many tokens each row drafts in the next round."""

    def observe(self, rows: list[Sequence], loop: Loop, done: Outcome, seconds: dict[Stages, float]) -> None:
        """Learns what that round brought, and what it took."""


class FixedLength:
    def __init__(self, count: int, device_type: str) -> None:
        self._count, self.target = count, CostCurve.of_seconds(*bend(device_type))

    def choose(self, rows: list[Sequence], loop: Loop) -> list[int]:
        count = self._count
        return [count if count < (left := row.remaining) else left - 1 for row in rows]

    def observe(self, rows: list[Sequence], loop: Loop, done: Outcome, seconds: dict[Stages, float]) -> None:
        """It learns nothing."""


class AutomaticLength:
    """Tells the decoder's policy of one engine's rows and rounds."""

    def __init__(self, policy: DraftLength) -> None:
        self._policy = policy
        self._acceptance: WeakKeyDictionary[Sequence, Ratio] = WeakKeyDictionary()
        self._size_at_refill = 0  # of the last round with new rows, or 0 if all of its rows were new

    def choose(self, rows: list[Sequence], loop: Loop) -> list[int]:
        stats, cache, proposer = loop.meter.stats, loop.cache, loop.proposer
        if new := [row for row in rows if row not in self._acceptance]:
            self._acceptance.update({row: Ratio() for row in new})
            self._size_at_refill = len(rows) if len(new) < len(rows) else 0
            self._policy.review_soon()
        # A draft will find as much of its backlog in shared pages as the target did.
        unshared = max(0.0, 1 - stats.num_cached_prompt_tokens / max(stats.num_prompt_tokens, 1))
        backlogs = [n if n <= 3 else max(3, round(n * unshared)) for n in map(proposer.backlog, rows)]
        self._states = [
            RowState(row.remaining, backlog, self._acceptance[row], offer)
            for row, backlog, offer in zip(rows, backlogs, proposer.offers(rows), strict=True)
        ]
        refills = 0 < self._size_at_refill < 2 * len(rows)  # until half of the batch has drained
        self._plan = self._policy.choose(self._states, refills, padding_of(cache))
        proposer.take(self._plan.looked_up)
        self._known = sum(cache.lengths(rows)) + len(rows) - cache.num_shared_tokens
        self._tokens, self._captures = sum(len(row.tokens) for row in rows), loop.workspace.num_captures
        return self._plan.counts

    def observe(self, rows: list[Sequence], loop: Loop, done: Outcome, seconds: dict[Stages, float]) -> None:
        target, draft = (
            Times(seconds[stage, "prefill"], seconds[stage,] - seconds[stage, "prefill"], joined)
            for stage, joined in [
                ("verify", loop.cache.packs_tightly),
                ("draft", any(cache.packs_tightly for cache in loop.proposer.caches)),
            ]
        )
        asked, proposed, accepted = (
            [0 if looked_up else count for count, looked_up in zip(counts, self._plan.looked_up, strict=True)]
            for counts in (self._plan.counts, done.proposed, done.kept)
        )
        self._policy.observe(
            Round(
                self._states,
                asked,
                proposed,
                accepted,
                found=sum(done.kept) - sum(accepted),
                verified=done.verified,
                padding=padding_of(loop.cache),
                stopped=sum(bool(row.finish_reason and row.remaining) for row in rows),
                prompt_tokens=self._tokens - self._known - loop.cache.num_shared_tokens,
                target=target,
                draft=draft,
                captured=loop.workspace.num_captures > self._captures,
            )
        )


class Tally:
    def __init__(self, policy: FixedLength | DraftLength) -> None:
        self._lengths: Lengths = AutomaticLength(policy) if isinstance(policy, DraftLength) else policy
        self._counted: WeakSet[Sequence] = WeakSet()  # the rows whose prompts are in the statistics

    def run(self, loop: Loop, rows: list[Sequence]) -> None:
        stats, cache, lengths = loop.meter.stats, loop.cache, [len(row.tokens) for row in rows]
        for row, length in zip(rows, lengths, strict=True):
            if length == row.num_prompt_tokens and row not in self._counted:
                self._counted.add(row)
                stats.num_prompt_tokens += length
        shared = cache.num_shared_tokens

        done = loop.round(rows, cache.limit(rows, self._lengths.choose(rows, loop)))

        self._lengths.observe(rows, loop, done, loop.meter.end_round())
        stats.rounds += 1
        stats.num_grouped_rounds += len(set(lengths)) == 1
        stats.num_cached_prompt_tokens += cache.num_shared_tokens - shared
        stats.num_generated_tokens += sum([len(row.tokens) for row in rows]) - sum(lengths)
        stats.num_drafts += len(rows) - done.verified.count(0)
        stats.num_draft_tokens += sum(done.verified)
        stats.num_accepted_draft_tokens += sum(done.accepted)
        stats.peak_kv_bytes = max(stats.peak_kv_bytes, sum(cache.nbytes for cache in loop.caches))

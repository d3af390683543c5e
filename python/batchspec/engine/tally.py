"""Watches the rounds from outside: asks the length policy before each, and counts after it."""

from typing import Protocol
from weakref import WeakKeyDictionary

from batchspec.engine.cost_curve import CostCurve, bend
from batchspec.engine.draft_length import Ratio, Round, RowState, Times
from batchspec.engine.loop import Loop
from batchspec.sampling.sequence import Sequence


class LengthPolicy(Protocol):
    target: CostCurve  # what the target's forward costs, as far as it knows

    def choose(self, rows: list[RowState], refills: bool) -> list[int]: ...
    def observe(self, done: Round) -> None: ...


class FixedLength:
    def __init__(self, count: int, device_type: str) -> None:
        self._count, self.target = count, CostCurve.of_seconds(*bend(device_type))

    def choose(self, rows: list[RowState], refills: bool) -> list[int]:
        return [min(self._count, row.remaining - 1) for row in rows]

    def observe(self, done: Round) -> None:
        """It learns nothing."""


class Tally:
    def __init__(self, policy: LengthPolicy) -> None:
        self._policy = policy
        self._acceptance: WeakKeyDictionary[Sequence, Ratio] = WeakKeyDictionary()
        self._crowd = 0  # the rows of the last round with new ones, if those joined others

    def run(self, loop: Loop, rows: list[Sequence]) -> None:
        stats, cache, lengths = loop.meter.stats, loop.cache, [len(row.tokens) for row in rows]
        # A draft will find as much of its backlog in shared pages as the target did.
        unshared = max(0.0, 1 - stats.num_cached_prompt_tokens / max(stats.num_prompt_tokens, 1))
        backlogs = [max(min(n, 3), round(n * unshared)) for n in map(loop.proposer.backlog, rows)]
        new = [row for row in rows if row not in self._acceptance]
        stats.num_prompt_tokens += sum(row.num_prompt_tokens for row in new)
        if new:
            self._crowd = len(rows) if len(new) < len(rows) else 0
        states = [
            RowState(row.remaining, backlog, self._acceptance.setdefault(row, Ratio()))
            for row, backlog in zip(rows, backlogs, strict=True)
        ]
        uncached, shared = sum(lengths) - sum(map(cache.num_cached, rows)), cache.num_shared_tokens
        asked = cache.limit(rows, self._policy.choose(states, refills=0 < self._crowd < 2 * len(rows)))
        captures = loop.workspace.num_captures

        proposed, kept, verified, accepted = loop.round(rows, asked)

        seconds, shared = loop.meter.end_round(), cache.num_shared_tokens - shared
        target, draft = (
            Times(seconds[stage, "prefill"], seconds[stage,] - seconds[stage, "prefill"], joined)
            for stage, joined in [
                ("verify", cache.packs_tightly),
                ("draft", any(cache.packs_tightly for cache in loop.proposer.caches)),
            ]
        )
        stopped = sum(bool(row.finish_reason and row.remaining) for row in rows)
        tokens = uncached - shared - len(rows), len(rows) + sum(verified)
        captured = loop.workspace.num_captures > captures
        self._policy.observe(Round(states, asked, proposed, kept, stopped, *tokens, target, draft, captured))
        stats.rounds += 1
        stats.num_grouped_rounds += len(set(lengths)) == 1
        stats.num_cached_prompt_tokens += shared
        stats.num_generated_tokens += sum(len(row.tokens) for row in rows) - sum(lengths)
        stats.num_drafts += sum(map(bool, verified))
        stats.num_draft_tokens += sum(verified)
        stats.num_accepted_draft_tokens += sum(accepted)
        stats.peak_kv_bytes = max(stats.peak_kv_bytes, sum(cache.nbytes for cache in loop.caches))

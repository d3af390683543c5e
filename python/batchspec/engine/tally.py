"""Watches the rounds from outside: asks the length policy before each, and counts after it."""

from typing import Protocol
from weakref import WeakKeyDictionary

from batchspec.engine.draft_length import Ratio, Round, Row
from batchspec.engine.loop import Loop
from batchspec.engine.sequence import Sequence


class LengthPolicy(Protocol):
    def choose(self, rows: list[Row]) -> list[int]: ...
    def observe(self, done: Round) -> None: ...


class FixedLength:
    def __init__(self, count: int) -> None:
        self._count = count

    def choose(self, rows: list[Row]) -> list[int]:
        return [min(self._count, row.remaining - 1) for row in rows]

    def observe(self, done: Round) -> None:
        """It learns nothing."""


class Tally:
    def __init__(self, policy: LengthPolicy) -> None:
        self._policy = policy
        self._acceptance: WeakKeyDictionary[Sequence, Ratio] = WeakKeyDictionary()

    def run(self, loop: Loop, rows: list[Sequence]) -> None:
        stats, cache, lengths = loop.meter.stats, loop.cache, [len(row.tokens) for row in rows]
        # A draft will find as much of its backlog in shared pages as the target did.
        unshared = max(0.0, 1 - stats.num_cached_prompt_tokens / max(stats.num_prompt_tokens, 1))
        backlogs = [max(min(n, 3), round(n * unshared)) for n in map(loop.proposer.backlog, rows)]
        stats.num_prompt_tokens += sum(row.num_prompt_tokens for row in rows if row not in self._acceptance)
        states = [
            Row(row.remaining, backlog, self._acceptance.setdefault(row, Ratio()))
            for row, backlog in zip(rows, backlogs, strict=True)
        ]
        uncached, shared = sum(lengths) - sum(map(cache.num_cached, rows)), cache.num_shared_tokens
        asked = cache.limit(rows, self._policy.choose(states))

        proposed, kept, verified, accepted = loop.round(rows, asked)

        seconds, shared = loop.meter.end_round(), cache.num_shared_tokens - shared
        times = seconds["verify",], seconds["draft",], seconds["draft", "prefill"]
        fed = uncached - shared + sum(verified)
        self._policy.observe(Round(states, asked, proposed, kept, fed, *times, sum(verified) - sum(proposed)))
        stats.rounds += 1
        stats.num_grouped_rounds += len(set(lengths)) == 1
        stats.num_cached_prompt_tokens += shared
        stats.num_generated_tokens += sum(len(row.tokens) for row in rows) - sum(lengths)
        stats.num_drafts += sum(map(bool, verified))
        stats.num_draft_tokens += sum(verified)
        stats.num_accepted_draft_tokens += sum(accepted)
        stats.peak_kv_bytes = max(stats.peak_kv_bytes, sum(cache.nbytes for cache in loop.caches))

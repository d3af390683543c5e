"""How many tokens to draft. The policy is pure: it is told the seconds and never reads a clock."""

import math
import statistics
import threading
from bisect import bisect
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

_MOST = 8  # draft tokens per round
_MEMORY = 96  # rounds after which a measured cost is forgotten, so that a stall cannot mislead for long
_PROBE_SHARE = 0.02  # of the time, spent on drafts that are not expected to pay
_HORIZON = 256  # tokens that a row is assumed to have left at most, since EOS may come at any time


@dataclass
class Acceptance:
    """Recent draft tokens that were accepted, out of those whose predecessors all were."""

    hits: float = 0.0
    trials: float = 0.0

    def rate(self, prior: float, weight: float) -> float:
        return (self.hits + prior * weight) / (self.trials + weight)

    def add(self, hits: int, trials: int, decay: float) -> None:
        self.hits, self.trials = self.hits * decay + hits, self.trials * decay + trials


class Row(NamedTuple):
    remaining: int  # tokens of its budget
    backlog: int  # tokens that the drafter must read before it can draft for this row
    acceptance: Acceptance


class Round(NamedTuple):
    rows: list[Row]
    asked: list[int]
    proposed: list[int]
    accepted: list[int]
    draft_seconds: float
    verify_seconds: float
    verify_tokens: int


class _Cost:
    """Seconds of a forward by its tokens: `knee + tokens`, scaled to recent measurements of like size."""

    def __init__(self, knee: int) -> None:
        self._knee = knee
        self._samples: dict[int, deque[tuple[int, float]]] = {}
        self._sizes: list[int] = []
        self._scales: list[float] = []

    def add(self, now: int, tokens: int, seconds: float) -> None:
        size = round(3 * math.log2(tokens))
        self._samples.setdefault(size, deque(maxlen=5)).append((now, seconds / (self._knee + tokens)))
        self._samples = {size: s for size, s in self._samples.items() if now - s[-1][0] < _MEMORY}
        self._sizes = sorted(self._samples)
        self._scales = [statistics.median_low(scale for _, scale in self._samples[s]) for s in self._sizes]

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def __call__(self, tokens: float) -> float:
        if not self:
            return self._knee + tokens
        size = 3 * math.log2(max(tokens, 1))
        above = bisect(self._sizes, size)
        low, high = max(above - 1, 0), min(above, len(self._sizes) - 1)
        share = (size - self._sizes[low]) / (self._sizes[high] - self._sizes[low] or math.inf)
        return (self._knee + tokens) * (self._scales[low] * (1 - share) + self._scales[high] * share)


class DraftLength:
    """Picks the k that is expected to give the most tokens a second. It learns across a decoder's calls.

    Args:
        knee: the tokens that double a forward's time, until measurements say better.
        draft_share: a draft forward's time over the target's, likewise.
    """

    def __init__(self, knee: int, draft_share: float) -> None:
        self._verify, self._draft = _Cost(knee), _Cost(knee)
        self._draft_share = draft_share
        self._acceptance = Acceptance()
        self._filled = Acceptance()  # a lookup often proposes fewer tokens than it was asked for
        self._rounds = 0
        self._credit = 0.0
        self._lock = threading.Lock()

    def choose(self, rows: list[Row]) -> list[int]:
        with self._lock:
            prior, filled = self._acceptance.rate(0.7, 2), self._filled.rate(1.0, 1)
            rates = [row.acceptance.rate(prior, 12) for row in rows]
            plain = self._verify(len(rows)) / len(rows)  # seconds per token, here and below
            costs, tokens, gained = [plain], float(len(rows)), float(len(rows))
            for k in range(1, min(_MOST, max(row.remaining for row in rows) - 1) + 1):
                going = [rate for rate, row in zip(rates, rows, strict=True) if row.remaining > k]
                tokens += filled * len(going)
                gained += filled * sum(rate**k for rate in going)
                costs.append((k * self._draft_cost(len(rows)) + self._verify(tokens)) / gained)
            k = min(range(len(costs)), key=costs.__getitem__)
            saved = plain - costs[k]
            if k and self._rounds % 8 == 7:  # keep the neighbours' costs measured
                k = max(1, k + (1 if self._rounds % 16 == 7 else -1))
            counts = [
                min(k, row.remaining - 1) if saved * min(row.remaining, _HORIZON) > self._catch_up(row) else 0
                for row in rows
            ]
            return counts if any(counts) else self._probe(rows)

    def observe(self, done: Round) -> None:
        with self._lock:
            self._rounds += 1
            self._verify.add(self._rounds, done.verify_tokens, done.verify_seconds)
            self._credit += _PROBE_SHARE * done.verify_seconds
            if steps := max(done.asked):
                drafted = [row for row, count in zip(done.rows, done.asked, strict=True) if count]
                backlog = sum(row.backlog for row in drafted)
                if backlog <= 2 * len(drafted):
                    self._draft.add(self._rounds, len(drafted), done.draft_seconds / steps)
                else:
                    first, later = self._draft_cost(backlog), (steps - 1) * self._draft_cost(len(drafted))
                    self._draft.add(self._rounds, backlog, done.draft_seconds * first / (first + later or 1))
                self._filled.add(sum(done.proposed), sum(done.asked), 0.9)
                if not any(done.accepted):  # a probe that hits may be followed by the next at once
                    self._credit = 0.0
            trials = [min(hits + 1, count) for hits, count in zip(done.accepted, done.proposed, strict=True)]
            for row, hits, count in zip(done.rows, done.accepted, trials, strict=True):
                row.acceptance.add(hits, count, 0.9)
            if any(trials):
                self._acceptance.add(sum(done.accepted), sum(trials), 0.9)

    def _draft_cost(self, tokens: int) -> float:
        return self._draft(tokens) if self._draft else self._draft_share * self._verify(tokens)

    def _catch_up(self, row: Row) -> float:
        return max(0.0, self._draft_cost(row.backlog) - self._draft_cost(2)) if row.backlog > 2 else 0.0

    def _probe(self, rows: list[Row]) -> list[int]:
        """One token for the row that is cheapest to draft for, once plain rounds have earned its cost."""
        counts = [0] * len(rows)
        if candidates := [i for i, row in enumerate(rows) if row.remaining > _MOST]:
            i = min(candidates, key=lambda i: rows[i].backlog)
            extra = self._verify(len(rows) + 1) - self._verify(len(rows))
            counts[i] = int(self._credit > self._draft_cost(rows[i].backlog) + extra and bool(self._verify))
        return counts

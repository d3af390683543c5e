"""How many tokens to draft. The policy is pure: it is told the seconds and never reads a clock."""

import math
import statistics
import threading
from bisect import bisect
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

_MOST = 8  # draft tokens per round
_MEMORY = 96  # rounds after which a measured cost gives way to newer ones of any size
_PROBE_SHARE = 0.02  # of the time, spent on drafts that are not expected to pay
_HORIZON = 256  # tokens that a row is assumed to have left at most, since EOS may come at any time
_STEADY = 2  # tokens by which a drafter trails a row that it drafted for last round, at most


@dataclass
class Ratio:
    """Hits out of trials, with older ones fading."""

    hits: float = 0.0
    trials: float = 0.0

    def estimate(self, prior: float, weight: float) -> float:
        return (self.hits + prior * weight) / (self.trials + weight)

    def add(self, hits: int, trials: int, fade: float = 0.9) -> None:
        self.hits, self.trials = self.hits * fade + hits, self.trials * fade + trials


class Row(NamedTuple):
    remaining: int  # tokens of its budget
    backlog: int  # tokens that the drafter must read before it can draft for this row
    acceptance: Ratio  # of the draft tokens whose predecessors were all accepted


class Round(NamedTuple):
    rows: list[Row]
    asked: list[int]
    proposed: list[int]
    accepted: list[int]
    verify_tokens: int  # with any prompt tokens that shared the forward
    verify_seconds: float
    draft_seconds: float
    backlog_seconds: float  # the part of `draft_seconds` that read backlogs


class _Cost:
    """Seconds of a forward by its tokens: `knee + tokens`, scaled to recent measurements of like size.

    A size counts once it has `confirmations` measurements, because its first may include a compilation.
    """

    def __init__(self, knee: int, confirmations: int, optimism: float = 0.0) -> None:
        self._knee, self._confirmations, self._optimism = knee, confirmations, optimism
        self._samples: dict[int, deque[tuple[int, float]]] = {}
        self._sizes: list[int] = []
        self._scales: list[float] = []

    def add(self, now: int, tokens: int, seconds: float) -> None:
        size = round(3 * math.log2(tokens))
        self._samples.setdefault(size, deque(maxlen=5)).append((now, seconds / (self._knee + tokens)))
        known = {size: s for size, s in self._samples.items() if len(s) >= self._confirmations}
        newest = max((s[-1][0] for s in known.values()), default=0)
        self._sizes = sorted(size for size, s in known.items() if newest - s[-1][0] < _MEMORY)
        self._scales = [statistics.median_low(scale for _, scale in known[size]) for size in self._sizes]

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def __call__(self, tokens: float) -> float:
        if not self:
            return self._knee + tokens
        size = 3 * math.log2(max(tokens, 1))
        above = bisect(self._sizes, size)
        low, high = max(above - 1, 0), min(above, len(self._sizes) - 1)
        share = (size - self._sizes[low]) / (self._sizes[high] - self._sizes[low] or math.inf)
        # Past the largest measured size, hope for less: a size that looks too costly would never be measured.
        hope = min(1.0, (self._knee + 2 ** (self._sizes[-1] / 3)) / (self._knee + tokens)) ** self._optimism
        return (self._knee + tokens) * hope * (self._scales[low] * (1 - share) + self._scales[high] * share)


class DraftLength:
    """Picks the k that is expected to give the most tokens a second. It learns across a decoder's calls.

    Args:
        knee: the tokens that double a forward's time, until measurements say better.
        draft_share: a draft forward's time over the target's, likewise.
    """

    def __init__(self, knee: int, draft_share: float) -> None:
        # Forwards that read a prompt are kept apart, since they may take another path, such as uncompiled.
        self._verify, self._mixed = _Cost(knee, 2, optimism=0.5), _Cost(knee, 1)
        self._step, self._read = _Cost(knee, 2), _Cost(knee, 1)
        self._draft_share = draft_share
        self._acceptance = Ratio()
        self._filled = Ratio()  # a lookup often proposes fewer tokens than it was asked for
        self._rounds = self._last_trial = 0
        self._credit = 0.0  # seconds that probes may still take
        self._probing = self._follow_up = False
        self._lock = threading.Lock()

    def choose(self, rows: list[Row]) -> list[int]:
        with self._lock:
            costs = self._seconds_per_token(rows)
            k = min(range(len(costs)), key=costs.__getitem__)
            saved = costs[0] - costs[k]
            if k and self._rounds % 8 >= 6:  # keep the neighbours' costs measured
                k = min(max(1, k + (1 if self._rounds % 16 < 8 else -1)), _MOST)
            backlog = sum(row.backlog for row in rows if row.backlog > _STEADY)
            per_token = self._read_cost(backlog) / max(backlog, 1)
            counts = []
            for row in rows:
                catch_up = per_token * row.backlog if row.backlog > _STEADY else 0.0
                counts.append(min(k, row.remaining - 1) * (saved * min(row.remaining, _HORIZON) > catch_up))
            self._probing = not any(counts)
            return self._probe(rows) if self._probing else counts

    def observe(self, done: Round) -> None:
        with self._lock:
            self._rounds += 1
            steady = done.verify_tokens == len(done.rows) + sum(done.proposed)
            (self._verify if steady else self._mixed).add(
                self._rounds, done.verify_tokens, done.verify_seconds
            )
            if self._probing:
                self._credit += _PROBE_SHARE * done.verify_seconds - done.draft_seconds * any(done.asked)
            if any(done.asked):
                self._observe_draft(done)

    def _observe_draft(self, done: Round) -> None:
        drafted = [row for row, count in zip(done.rows, done.asked, strict=True) if count]
        if done.backlog_seconds:
            self._read.add(self._rounds, sum(row.backlog for row in drafted), done.backlog_seconds)
        if steps := max(done.asked) - bool(done.backlog_seconds):
            self._step.add(self._rounds, len(drafted), (done.draft_seconds - done.backlog_seconds) / steps)
        self._filled.add(sum(done.proposed), sum(done.asked))

        trials = [min(hits + 1, count) for hits, count in zip(done.accepted, done.proposed, strict=True)]
        for row, hits, count in zip(done.rows, done.accepted, trials, strict=True):
            row.acceptance.add(hits, count)
        if any(trials):
            # Old evidence fades while nothing is drafted, until a few hits can outweigh it.
            floor = min(0.9, 3 / (self._acceptance.trials or 1))
            fade = max(0.9 ** (self._rounds - self._last_trial), floor)
            self._acceptance.add(sum(done.accepted), sum(trials), fade)
            self._last_trial = self._rounds
        self._follow_up = self._probing and any(done.accepted)

    def _seconds_per_token(self, rows: list[Row]) -> list[float]:
        """By k."""
        verify, size = self._verify or self._mixed, len(rows)
        step = self._step(size) if self._step else self._draft_share * verify(size)
        prior, filled = self._acceptance.estimate(0.7, 1), self._filled.estimate(1.0, 1)
        rates = [row.acceptance.estimate(prior, 12) for row in rows]
        costs, tokens, gained = [verify(size) / size], float(size), float(size)
        for k in range(1, min(_MOST, max(row.remaining for row in rows) - 1) + 1):
            going = [rate for rate, row in zip(rates, rows, strict=True) if row.remaining > k]
            tokens += filled * len(going)
            gained += filled * sum(rate**k for rate in going)
            costs.append((k * step + verify(tokens)) / gained)
        return costs

    def _read_cost(self, tokens: int) -> float:
        return self._read(tokens) if self._read else self._draft_share * (self._mixed or self._verify)(tokens)

    def _probe(self, rows: list[Row]) -> list[int]:
        """One token for the row that is cheapest to draft for, once plain rounds have earned its cost.

        A hit is followed up at once, on credit, while the drafter is still caught up.
        """
        counts = [0] * len(rows)
        if candidates := [i for i, row in enumerate(rows) if row.remaining > _MOST]:
            i = min(candidates, key=lambda i: rows[i].backlog)
            caught_up = rows[i].backlog <= _STEADY
            cost = self._step(1) if caught_up and self._step else self._read_cost(rows[i].backlog)
            counts[i] = int(
                self._credit > cost or (self._follow_up and caught_up and self._credit > -3 * cost)
            )
        return counts

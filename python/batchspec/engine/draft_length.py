"""How many tokens to draft. The policy is pure: it is told the seconds and never reads a clock."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchspec.drafters.proposer import DraftCost
from batchspec.engine.cost_curve import Array, CostCurve

# The tokens from which arithmetic bounds a forward lie in these ranges. Timings soon say where.
_CPU_BEND, _ACCELERATOR_BEND = (5, 100), (64, 512)
_PROMPT_TOKEN = 0.85  # of a verified token's cost, since it needs no logits
_ACCEPTANCE = 0.7  # until it is measured
_STRAGGLING = 0.07  # of the time, for each doubling of a round's tokens
_PROBE_SHARE = 0.01  # of the time, spent on drafts that are not expected to pay
_HORIZON = 256  # tokens that a row is assumed to have left at most, since EOS may come at any time
_CAUGHT_UP = 2  # tokens by which a proposer trails a row that it drafted for last round, at most


@dataclass
class Ratio:
    """Hits out of trials, with older ones fading."""

    hits: float = 0.0
    trials: float = 0.0

    def estimate(self, prior: float, weight: float) -> float:
        return (self.hits + prior * weight) / (self.trials + weight)

    def add(self, hits: int, trials: int, fade: float = 0.95) -> None:
        self.hits, self.trials = self.hits * fade + hits, self.trials * fade + trials


class Row(NamedTuple):
    remaining: int  # tokens of its budget
    backlog: int  # tokens that the proposer must read before it can draft for this row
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
    forced: int = 0  # tokens by which grammars lengthened the drafts, or shortened them


class DraftLength:
    """Picks the k that is expected to give the most tokens a second. It learns across a decoder's calls.

    The first prefill says what a token's arithmetic costs, and the next rounds what reading the weights does.
    Until then it drafts only where that would pay on the slowest processor of the device's kind.
    """

    def __init__(self, cost: DraftCost, device_type: str) -> None:
        on_cpu = device_type == "cpu"
        self._cost = cost
        self._bend = _CPU_BEND if on_cpu else _ACCELERATOR_BEND
        self._target = CostCurve.of_seconds(self._bend, warms_up=not on_cpu)
        self._slowest = CostCurve.of_seconds((self._bend[0],) * 2, warms_up=False)  # never timed
        self._share = CostCurve.of_share(max(cost.share, 0.01), warms_up=not on_cpu)
        self._acceptance = Ratio(12 * _ACCEPTANCE, 12)
        self._filled = Ratio()  # a lookup often proposes fewer tokens than it was asked for
        self._rounds = self._last_trial = 0
        self._credit = 0.0  # seconds that probes may still take
        self._probing = self._follow_up = False
        self._lock = threading.Lock()

    def choose(self, rows: list[Row]) -> list[int]:
        with self._lock:
            # One timing may be a stall, and a backlog that was read in vain is lost.
            measured = self._target.is_warm or self._rounds >= 16
            target = self._target if measured else self._slowest
            k, saved = self._best_k(rows, target)
            backlog = sum(row.backlog for row in rows if row.backlog > _CAUGHT_UP) or 1
            reading = self._draft_seconds(backlog, target) / backlog  # a token
            counts = [
                min(k, row.remaining - 1)
                if row.backlog <= _CAUGHT_UP or saved * min(row.remaining, _HORIZON) > reading * row.backlog
                else 0
                for row in rows
            ]
            self._probing = not any(counts)
            return self._probe(rows) if self._probing and measured else counts

    def observe(self, done: Round) -> None:
        with self._lock:
            self._rounds += 1
            self._target.age()
            self._share.age()
            verified = len(done.rows) + sum(done.proposed) + done.forced
            prompt = done.verify_tokens - verified
            # Prompts may take another path, outside a graph, whose overhead only arithmetic hides.
            if not prompt or prompt > 8 * self._bend[0]:
                self._target.add(verified + _PROMPT_TOKEN * prompt, done.verify_seconds)
            if not prompt:
                self._filled.add(sum(done.proposed), sum(done.asked))
            if self._probing:
                self._credit += _PROBE_SHARE * done.verify_seconds - done.draft_seconds * any(done.asked)
            self._follow_up = False
            if any(done.proposed):
                self._observe_draft_cost(done)
                self._observe_acceptance(done)

    def _observe_draft_cost(self, done: Round) -> None:
        backlogs = [row.backlog for row, count in zip(done.rows, done.asked, strict=True) if count]
        timings = [(sum(backlogs), done.backlog_seconds)]
        if steps := (max(done.proposed) if self._cost.per_token else 1) - bool(done.backlog_seconds):
            timings.append((len(backlogs), (done.draft_seconds - done.backlog_seconds) / steps))
        for tokens, seconds in timings:
            if tokens and seconds > 0 and self._target.is_warm:
                self._share.add(tokens, seconds / float(self._target(tokens)))

    def _observe_acceptance(self, done: Round) -> None:
        trials = [min(hits + 1, count) for hits, count in zip(done.accepted, done.proposed, strict=True)]
        for row, hits, count in zip(done.rows, done.accepted, trials, strict=True):
            row.acceptance.add(hits, count)
        # Old evidence fades while nothing is drafted, until a few hits can outweigh it.
        floor = min(0.97, 3 / self._acceptance.trials)
        fade = max(0.97 ** (self._rounds - self._last_trial), floor)
        self._acceptance.add(sum(done.accepted), sum(trials), fade)
        self._last_trial = self._rounds
        self._follow_up = self._probing and any(done.accepted) and self._rate() < _ACCEPTANCE - 0.1

    def _rate(self) -> float:
        return self._acceptance.hits / self._acceptance.trials

    def _best_k(self, rows: list[Row], target: CostCurve) -> tuple[int, float]:
        """With the seconds that it saves for each token gained."""
        fed, gained = self._tokens_by_k(rows)
        k, verify = np.arange(len(fed)), target(fed)
        draft = self._draft_seconds(len(rows), target) * (k if self._cost.per_token else k > 0)
        # Hope for the best of an uncertain size, since one that is never tried is never measured. Hope that
        # would have backlogs read must wait until it costs little of all the time so far.
        best = int(((verify + draft) / gained).argmin())
        hope = 0.5 if best else 0.5 * min(1, self._rounds / 200)
        hoped = (verify * np.exp(-hope * target.spread(fed, fed[best])) + draft) / gained
        # Rows that draft end apart, and the slowest, which gains least, then holds up a part-empty batch.
        hoped *= 1 + _STRAGGLING * (1 - 1 / len(rows)) * np.log2(k + 1)
        return int(hoped.argmin()), float(verify[0] / gained[0] - hoped.min())

    def _tokens_by_k(self, rows: list[Row]) -> tuple[Array, Array]:
        """Those that the target would be fed, and those that the rows can expect to gain."""
        remaining = np.array([row.remaining for row in rows])
        k = np.arange(min(self._cost.max_tokens + 1, remaining.max()))
        overall = self._rate()
        rates = np.array([row.acceptance.estimate(overall, 24) for row in rows])
        fed = (remaining[:, None] > k) * np.where(k, self._filled.estimate(1.0, 1), 1.0)  # [rows, k]
        return fed.sum(0).cumsum(), (fed * rates[:, None] ** k).sum(0).cumsum()

    def _draft_seconds(self, tokens: int, target: CostCurve) -> float:
        margin = 1 if self._share.num_timings else 1.2
        return margin * float(self._share(tokens) * target(tokens))

    def _probe(self, rows: list[Row]) -> list[int]:
        """One token for the row that is cheapest to draft for, once plain rounds have earned its cost.

        A hit that speaks against a poor record is followed up at once, on credit, while the row is caught up.
        """
        counts = [0] * len(rows)
        if candidates := [i for i, row in enumerate(rows) if row.remaining > 8]:
            i = min(candidates, key=lambda i: rows[i].backlog)
            cost = self._draft_seconds(max(rows[i].backlog, 1), self._target)
            on_credit = self._follow_up and rows[i].backlog <= _CAUGHT_UP
            counts[i] = int(self._credit > (-3 * cost if on_credit else cost))
        return counts

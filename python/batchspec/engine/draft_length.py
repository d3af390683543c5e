"""How many tokens to draft. The policy is pure: it is told the seconds and never reads a clock."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from batchspec.drafters.proposer import DraftCost
from batchspec.engine.cost_curve import LOGITS, Array, CostCurve, bend

_ACCEPTANCE = 0.7  # until it is measured
_ANSWER = 256  # tokens before an EOS, until that is measured
_HOPE = 0.5  # standard deviations by which an uncertain cost is taken to be lower
_PROBE_SHARE = 0.01  # of the time, spent on drafts that are not expected to pay
_CAUGHT_UP = 2  # tokens by which a proposer trails a row that it drafted for last round, at most
_STRAGGLING = 0.15  # the spread of the rounds that rows of one length take, if nearly all tokens are drafted


@dataclass
class Ratio:
    """Hits out of trials, with older ones fading."""

    hits: float = 0.0
    trials: float = 0.0

    def estimate(self, prior: float, weight: float) -> float:
        return (self.hits + prior * weight) / (self.trials + weight)

    def add(self, hits: int, trials: int, fade: float = 0.95) -> None:
        self.hits, self.trials = self.hits * fade + hits, self.trials * fade + trials


class RowState(NamedTuple):
    remaining: int  # tokens of its budget
    backlog: int  # tokens that the proposer must read before it can draft for this row
    acceptance: Ratio  # of the draft tokens whose predecessors were all accepted


class Times(NamedTuple):
    """The seconds of one model's forwards in a round."""

    prefill: float  # of those that read prompts or backlogs
    decode: float  # of the others, with their sampling
    joined: bool  # a prefill takes in the first decode batch


class Round(NamedTuple):
    rows: list[RowState]
    asked: list[int]
    proposed: list[int]
    accepted: list[int]
    stopped: int  # rows that ended within their budget
    prompt_tokens: int
    verified_tokens: int
    target: Times
    draft: Times
    captured: bool  # a graph was made, so the times say nothing of later rounds


class DraftLength:
    """Picks the k that is expected to give the most tokens a second. It learns across a decoder's calls.

    Until the target has been timed, it drafts only where that would pay on the slowest device of its kind.
    """

    def __init__(self, cost: DraftCost, device_type: str) -> None:
        self._cost, self._on_cpu = cost, device_type == "cpu"
        low, high = bend(device_type)
        self.target = CostCurve.of_seconds(low, high)
        self._slowest = CostCurve.of_seconds(low, low)  # never timed
        # The first guess counts weights, and on a GPU a small model spends as long again between kernels.
        self._step = CostCurve.of_share(max(cost.share, 0.01) * (1.2 if self._on_cpu else 2))
        # A GPU may read backlogs outside a graph, where launches take as long as thousands of tokens.
        self._reading = CostCurve.of_seconds(*(low, high) if self._on_cpu else (low, 16 * high, 0.5))
        self._acceptance = Ratio(12 * _ACCEPTANCE, 12)
        self._filled = Ratio()  # a lookup often proposes fewer tokens than it was asked for
        self._stops = Ratio()  # out of tokens
        self._rounds = self._last_trial = 0
        self._credit = 0.0  # seconds that probes may still take
        self._probing = self._follow_up = False
        self._lock = threading.Lock()

    def choose(self, rows: list[RowState], refills: bool) -> list[int]:
        with self._lock:
            # One timing may be a stall, and a backlog that was read in vain is lost.
            measured = self.target.is_warm or self._rounds >= 16
            counts = self._best(rows, refills, self.target if measured else self._slowest)
            self._probing = not any(counts)
            return self._probe(rows) if self._probing and measured else counts

    def observe(self, done: Round) -> None:
        with self._lock:
            self._rounds += 1
            for curve in (self.target, self._step, self._reading):
                curve.age()
            gained = len(done.rows) + sum(done.accepted)
            self._stops.add(done.stopped, gained, 0.9998**gained)
            if not done.prompt_tokens:
                self._filled.add(sum(done.proposed), sum(done.asked))
            if not done.captured:
                self._observe_costs(done)
            self._follow_up = False
            if any(done.proposed):
                self._observe_acceptance(done)

    def _observe_costs(self, done: Round) -> None:
        target, draft, prompt = done.target, done.draft, (1 - LOGITS) * done.prompt_tokens
        if target.joined:
            self.target.add(done.verified_tokens + prompt, target.prefill + target.decode)
        else:
            self.target.add(done.verified_tokens, target.decode)
            if self._on_cpu and target.prefill and prompt > 32:  # on a GPU it may be timing the launches
                self.target.add(prompt, target.prefill)
        if self._probing:
            spent = (draft.prefill + draft.decode) * any(done.asked)
            self._credit += _PROBE_SHARE * (target.prefill + target.decode) - spent
        backlogs = [row.backlog for row, count in zip(done.rows, done.proposed, strict=True) if count]
        if draft.prefill and any(backlogs):
            self._reading.add(sum(backlogs), draft.prefill)
        steps = (max(done.proposed) if self._cost.per_token else 1) - bool(draft.joined and draft.prefill)
        if backlogs and steps and draft.decode and self.target.is_warm:
            self._step.add(len(backlogs), draft.decode / steps / float(self.target(len(backlogs))))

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

    def _best(self, rows: list[RowState], refills: bool, target: CostCurve) -> list[int]:
        """Each row's count. Rows that are caught up draft, and so do those for which catching up pays."""
        remaining, backlogs = np.array([row[:2] for row in rows]).T
        ahead = np.minimum(remaining, 1 / self._stops.estimate(1 / _ANSWER, _ANSWER / 2))  # tokens to expect
        order = np.argsort(backlogs * (backlogs > _CAUGHT_UP) / ahead)
        behind = order[(least := int((backlogs <= _CAUGHT_UP).sum())) :]
        plain, seconds = self._forecast([rows[i] for i in order], ahead[order], least, refills, target)
        # A row must repay its backlog from its own part of the saving, as if the draft's steps were not
        # running anyway. Otherwise each new row would look cheap, though no draft at all were quicker.
        saved = (plain - seconds.min(1))[1:] * (ahead[behind] - 1).cumsum()
        more = np.append(0, saved - self._reading_seconds(backlogs[behind].cumsum(), target)).argmax()
        counts = np.zeros_like(remaining)
        counts[order[: least + more]] = seconds[more].argmin()
        return list(np.minimum(counts, remaining - 1).tolist())

    def _forecast(
        self, rows: list[RowState], ahead: Array, least: int, refills: bool, target: CostCurve
    ) -> tuple[float, Array]:
        """Seconds a token: with no draft, and at `[m - least, k]` if the first m rows draft k tokens each."""
        size, overall = len(rows), self._rate()
        remaining, rates = np.array([(row.remaining, row.acceptance.estimate(overall, 24)) for row in rows]).T
        k = np.arange(min(self._cost.max_tokens + 1, remaining.max()))
        drafted = (remaining[:, None] > k) * (k > 0) * self._filled.estimate(1.0, 1)  # [rows, k]
        hits = (drafted * rates[:, None] ** k).cumsum(1)
        fed, gained = (size + np.vstack([0 * k, n]).cumsum(0)[least:] for n in (drafted.cumsum(1), hits))
        members, steps = np.arange(least, size + 1).clip(1)[:, None], k if self._cost.per_token else k > 0
        verify, draft = target(fed), self._step(members) * target(members) * steps
        late = np.zeros_like(verify)
        if size > 1 and not refills:
            # The batch lasts as long as its slowest row, and a round of one row costs much of a full one.
            rounds = ahead[:, None] / (1 + hits) * (1 + _STRAGGLING * np.log(size) ** 0.5 * hits / (1 + hits))
            drafting = np.maximum.accumulate(np.vstack([0 * k, rounds]))
            others = np.maximum.accumulate(np.append(ahead, 0)[::-1])[::-1, None]
            extra = np.maximum(drafting, others)[least:] / ahead.sum() - 1 / gained
            late = extra.clip(0) * target(1) * (1 + self._step(1) * steps)
        seconds = (verify + draft) / gained + late
        # Hope for the best of an uncertain size, since one that is never tried is never measured. Hope that
        # would have backlogs read must wait until it costs little of all the time so far.
        best = seconds[-1].argmin()
        hope = _HOPE if best else _HOPE * min(1, self._rounds / 200)
        hoped = verify * np.exp(-hope * target.spread(fed, fed[-1, best]))
        return seconds[0, 0], seconds + (hoped - verify) / gained

    def _reading_seconds(self, tokens: ArrayLike, target: CostCurve) -> Array:
        if self._reading.is_warm and target is self.target:
            return self._reading(tokens) * np.exp(-_HOPE * self._reading.spread(tokens))
        return self._step(tokens) * target(tokens)

    def _probe(self, rows: list[RowState]) -> list[int]:
        """One token for the row that is cheapest to draft for, once plain rounds have earned its cost.

        A hit that speaks against a poor record is followed up at once, on credit, while the row is caught up.
        """
        counts = [0] * len(rows)
        if candidates := [i for i, row in enumerate(rows) if row.remaining > 8]:
            i = min(candidates, key=lambda i: rows[i].backlog)
            cost = float(self._reading_seconds(max(rows[i].backlog, 1), self.target))
            on_credit = self._follow_up and rows[i].backlog <= _CAUGHT_UP
            counts[i] = int(self._credit > (-3 * cost if on_credit else cost))
        return counts

"""How many tokens each row drafts. The policy is pure: it is told the seconds and never reads a clock."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from batchspec.cache.batch import MAX_DECODE_TOKENS
from batchspec.drafters.proposer import DraftCost
from batchspec.engine.allocation import Counts, Flags, Prices, allocate
from batchspec.engine.cost_curve import LOGITS, Array, CostCurve, bend

_ACCEPTANCE = 0.7  # until it is measured
_USELESS, _HOPELESS = 0.04, 4  # the odds that a draft is never right: at first, and when it is given up
_ANSWER = 256  # tokens before an EOS, until that is measured
_HOPE = 0.5  # standard deviations by which an uncertain cost is taken to be lower
_PROBE_SHARE = 0.005  # of the time, spent on drafts that are not expected to pay
_STAKE = 0.015  # of the rows' time, which may be risked on a draft without a trial
_TRIALS, _TRIAL_TOKENS = 3, 4  # the most rounds in which one row drafts for all, and its most tokens
_CAUGHT_UP = 2  # tokens by which a proposer trails a row that it drafted for last round, at most
_NEAR = MAX_DECODE_TOKENS + _CAUGHT_UP  # likewise, if the row has taken an offer since
_YOUTH, _REVIEW = 32, 0.06  # the first rounds, which are all reviews, and then the seconds between two
_STRAGGLING = 0.15  # the spread of the rounds that rows of one length take, if nearly all tokens are drafted
_PLACES = np.arange(1, MAX_DECODE_TOKENS)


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
    offer: Sequence[float] = ()  # for each token that a lookup has at hand, the chance that it is accepted


class Plan(NamedTuple):
    counts: list[int]
    looked_up: list[bool]  # whether a row's tokens are those of its offer


class Times(NamedTuple):
    """The seconds of one model's forwards in a round."""

    prefill: float  # of those that read prompts or backlogs
    decode: float  # of the others, with their sampling
    joined: bool  # a prefill takes in the first decode batch


class Round(NamedTuple):
    rows: list[RowState]
    asked: list[int]  # these three leave out the offers that were taken
    proposed: list[int]
    accepted: list[int]
    found: int  # the accepted tokens of those offers
    verified: list[int]  # each row's whole draft
    padding: float  # the share of the target's forward in which all rows are as long as the longest
    stopped: int  # rows that ended within their budget
    prompt_tokens: int
    target: Times
    draft: Times
    captured: bool  # a graph was made, so the times say nothing of later rounds


class _Rows(NamedTuple):
    """A round's rows, by column."""

    remaining: Counts
    backlogs: Counts
    rates: Array  # of acceptance
    ahead: Array  # the tokens to expect


class DraftLength:
    """Picks the counts that are expected to give the most tokens a second. It learns across calls.

    Each round allocates its tokens at the known prices. A review also decides for which rows the draft may
    read its backlog, sets the prices, and learns from the round's timings. Where rounds are as short as a
    GPU's, only some are reviews, which spares the host. Until the target has been timed, it drafts only where
    that would pay on the slowest device of its kind.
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
        self._useless = _USELESS
        self._filled = Ratio()  # a draft may propose fewer tokens than it was asked for
        self._found = Ratio()  # the tokens that came from offers, out of all
        self._stops = Ratio()  # out of tokens
        self._rounds = self._last_drafted = self._trials = 0
        self._last_size = 1  # the tokens of the last verification
        self._credit = 0.0  # seconds that probes may still take
        self._probing = self._follow_up = False
        self._prices = self._new_prices(1, 0, self._slowest)
        self._reviews, self._unreviewed = True, 0.0  # in this round; the seconds since the last review
        self._lock = threading.Lock()

    def choose(self, states: list[RowState], refills: bool, padding: float) -> Plan:
        """The next round's plan. `refills` says that new rows take the place of those that end."""
        with self._lock:
            # One timing may be a stall, and a backlog that was read in vain is lost.
            measured = self.target.is_warm or self._rounds >= 16
            target, rows = self.target if measured else self._slowest, self._columns(states)
            self._reviews = self._is_due(padding)
            if self._reviews:
                ready, trial = self._catch_up(rows, refills, padding, target)
                self._prices = self._new_prices(max(1, int(ready.sum())), padding, target)
            else:  # a row may have taken an offer, and need not wait for a review to draft again
                ready, trial = rows.backlogs <= (_CAUGHT_UP if self._probing else _NEAR), 0 * rows.backlogs
            offered = np.zeros((len(states), len(_PLACES)))
            for i, state in enumerate(states):
                if state.offer:
                    offered[i, : len(state.offer)] = state.offer
            most = np.minimum(rows.remaining - 1, self._cost.max_tokens) * ready
            drafted = rows.rates[:, None] ** _PLACES * (most[:, None] >= _PLACES)
            if len(states) > 1 and not refills:
                worth = _worth(rows.ahead, np.maximum(offered[:, 0], drafted[:, 0]), self._prices)[:, None]
                offered, drafted = offered * worth, drafted * worth
            _, counts, looked_up = allocate(offered, drafted, self._prices)
            self._probing = not counts[~looked_up].any() and not trial.any()
            if self._probing and self._reviews and measured and self._cost.max_tokens:
                trial = self._probe(rows, counts, padding)
            return Plan(np.where(trial, trial, counts).tolist(), (looked_up & (trial == 0)).tolist())

    def review_soon(self) -> None:
        """Makes the next round a review, as new rows need."""
        self._unreviewed = _REVIEW

    def observe(self, done: Round) -> None:
        with self._lock:
            self._rounds += 1
            gained = len(done.rows) + sum(done.accepted) + done.found
            self._stops.add(done.stopped, gained, 0.9998**gained)
            self._found.add(done.found, gained, 0.998**gained)
            if not done.prompt_tokens:
                self._filled.add(sum(done.proposed), sum(done.asked))
            verifying, drafting = (times.prefill + times.decode for times in (done.target, done.draft))
            self._unreviewed = self._unreviewed * (not self._reviews) + verifying + drafting
            if self._probing and not done.captured:
                self._credit += _PROBE_SHARE * verifying - drafting * any(done.asked)
            if self._reviews and not done.captured:
                for curve in (self.target, self._step, self._reading):
                    curve.age()
                self._observe_target(done)
                self._observe_draft(done)
            self._follow_up = False
            if any(done.proposed):
                self._observe_acceptance(done)

    def _is_due(self, padding: float) -> bool:
        is_new = self._rounds < _YOUTH or padding != self._prices.padding
        return is_new or self._follow_up or self._unreviewed >= _REVIEW

    def _observe_target(self, done: Round) -> None:
        times, size, prompt = done.target, len(done.rows), (1 - LOGITS) * done.prompt_tokens
        drafted, width = sum(done.verified), max(done.verified)
        tokens = self._last_size = size * (1 + width) if done.padding == 1 else size + drafted
        if times.joined and prompt:
            self.target.add(tokens + prompt, times.prefill + times.decode)
            return
        padded = Prices(self.target, done.padding).verify(size, drafted, width) / self.target(tokens)
        self.target.add(tokens, times.decode / float(padded))
        if self._on_cpu and times.prefill and prompt > 32:  # on a GPU it may be timing the launches
            self.target.add(prompt, times.prefill)

    def _observe_draft(self, done: Round) -> None:
        draft = done.draft
        backlogs = [row.backlog for row, count in zip(done.rows, done.proposed, strict=True) if count]
        if draft.prefill and any(backlogs):
            forwards = 1 if self._cost.packs_prompts else max(1, sum(n > _CAUGHT_UP for n in backlogs))
            self._reading.add(sum(backlogs) / forwards, draft.prefill / forwards)
        first = int(bool(draft.joined and draft.prefill))  # the first step that was timed by itself
        counts = [count if self._cost.per_token else min(count, 1) for count in done.proposed]
        if (steps := max(counts) - first) > 0 and draft.decode and self.target.is_warm:
            members = sum(max(count - first, 0) for count in counts) / steps
            self._step.add(members, draft.decode / steps / float(self.target(members)))

    def _observe_acceptance(self, done: Round) -> None:
        trials = [min(hits + 1, count) for hits, count in zip(done.accepted, done.proposed, strict=True)]
        for row, hits, count in zip(done.rows, done.accepted, trials, strict=True):
            row.acceptance.add(hits, count)
        # Old evidence fades while nothing is drafted, until a few hits can outweigh it.
        floor = min(0.97, 3 / self._acceptance.trials)
        fade = max(0.97 ** (self._rounds - self._last_drafted), floor)
        self._acceptance.add(sum(done.accepted), sum(trials), fade)
        self._last_drafted = self._rounds
        # A useful draft misses about one token in three.
        self._useless = 0 if any(done.accepted) else min(self._useless * 3 ** min(sum(trials), 9), 100)
        surprise = self._probing and any(done.accepted) and self._rate() < _ACCEPTANCE - 0.1
        self._follow_up = surprise or 0 < self._useless < _HOPELESS

    def _rate(self) -> float:
        return self._acceptance.hits / self._acceptance.trials / (1 + self._useless)

    def _columns(self, states: list[RowState]) -> _Rows:
        budgets, lacking, records, _ = zip(*states, strict=True)
        remaining, backlogs, overall = np.array(budgets), np.array(lacking), self._rate()
        rates = np.array([record.estimate(overall, 24) for record in records])
        ahead = np.minimum(remaining, 1 / self._stops.estimate(1 / _ANSWER, _ANSWER / 2))
        return _Rows(remaining, backlogs, rates, ahead)

    def _new_prices(self, members: int, padding: float, target: CostCurve) -> Prices:
        """The prices with some hope for uncertain sizes, since one that is never tried is never measured."""
        step, full = self._step([1, members]) * target([1, members])
        member = max(full - step, 0) / max(members - 1, 1)
        forward = target.shifted(-_HOPE if target is self.target else 0, self._last_size)
        filled = self._filled.estimate(1.0, 1)
        return Prices(forward, padding, min(step, full), member, self._cost.per_token, filled)

    def _catch_up(
        self, rows: _Rows, refills: bool, padding: float, target: CostCurve
    ) -> tuple[Flags, Counts]:
        """The rows that may draft: those that are caught up, and those for which catching up pays.

        Where that is a gamble, one row first drafts alone, and the counts are those of this trial. On a GPU a
        trial would cost more than it can save: the others' drafts for a round, and graphs of its own.
        """
        ready, trial = rows.backlogs <= _CAUGHT_UP, np.zeros_like(rows.remaining)
        if ready.all():
            return ready, trial
        order = np.argsort(rows.backlogs * ~ready / rows.ahead)
        rows, least = _Rows._make(column[order] for column in rows), int(ready.sum())
        fed, gained, rest = self._forecast(rows, least, refills, target)
        size, widths = len(order), np.arange(fed.shape[1]) * self._filled.estimate(1.0, 1)
        if self._cost.packs_prompts:
            reading = self._reading_seconds(rows.backlogs[least:].cumsum(), target)
        else:
            reading = self._reading_seconds(rows.backlogs[least:], target).cumsum()
        # The draft is no help with the tokens that a lookup would have found.
        ahead = (rows.ahead[least:] - 1).cumsum() * (1 - self._found.estimate(0, 16))

        def gains(shift: float) -> tuple[Array, Array]:
            """The seconds saved if 0, 1, ... rows catch up, and the table of seconds for a token."""
            verify = Prices(target.shifted(shift, size), padding).verify(size, fed, widths)
            seconds = verify / gained + rest
            # A row must repay its backlog from its own part of the saving, as if the draft's steps were not
            # running anyway. Otherwise each new row would look cheap, though no draft at all were quicker.
            return np.append(0, (seconds[0, 0] - seconds.min(1))[1:] * ahead - reading), seconds

        # Hope that would have backlogs read must wait until it costs little of all the time so far.
        saved, seconds = gains(-_HOPE * min(1, self._rounds / 200))
        more = int(saved.argmax())
        if more and size > 1 and self._on_cpu and (self._useless or self._trials < _TRIALS):
            k, plain = seconds[more].argmin(), seconds[0, 0]
            stake = reading[more - 1] + seconds[more, k] * gained[more, k] - plain * size
            if stake > _STAKE * plain * rows.ahead.sum() and (self._useless or gains(1)[0][more] < 0):
                # One token tells if it is ever right, two what a step costs, and more what verifying does.
                self._trials += not self._useless
                wanted = 1 + (rows.backlogs[0] > _CAUGHT_UP)
                if not self._useless:
                    wanted = min((least + more) * k, _TRIAL_TOKENS)
                trial[order[0]] = min(wanted, self._cost.max_tokens, rows.remaining[0] - 1)
                return np.zeros_like(ready), trial
        ready[order[: least + more]] = True
        return ready, trial

    def _forecast(self, rows: _Rows, least: int, refills: bool, target: CostCurve) -> tuple[Array, ...]:
        """Tables that hold at `[m - least, k]` what a round brings if the first m rows draft k tokens each.

        They are its draft tokens, the tokens that it gains, and its seconds for each besides verification.
        """
        size, ahead = len(rows.ahead), rows.ahead
        k = np.arange(min(self._cost.max_tokens + 1, rows.remaining.max()))
        drafted = (rows.remaining[:, None] > k) * (k > 0) * self._filled.estimate(1.0, 1)  # [rows, k]
        hits = (drafted * rows.rates[:, None] ** k).cumsum(1)
        fed, accepted = (np.vstack([0 * k, n]).cumsum(0)[least:] for n in (drafted.cumsum(1), hits))
        members, steps = np.arange(least, size + 1).clip(1)[:, None], k if self._cost.per_token else k > 0
        rest = self._step(members) * target(members) * steps / (gained := size + accepted)
        if size > 1 and not refills:
            # The batch lasts as long as its slowest row, and a round of one row costs much of a full one.
            rounds = ahead[:, None] / (1 + hits) * (1 + _STRAGGLING * np.log(size) ** 0.5 * hits / (1 + hits))
            drafting = np.maximum.accumulate(np.vstack([0 * k, rounds]))
            others = np.maximum.accumulate(np.append(ahead, 0)[::-1])[::-1, None]
            extra = np.maximum(drafting, others)[least:] / ahead.sum() - 1 / gained
            rest += extra.clip(0) * target(1) * (1 + self._step(1) * steps)
        return fed, gained, rest

    def _reading_seconds(self, tokens: ArrayLike, target: CostCurve) -> Array:
        if self._reading.is_warm and target is self.target:
            return self._reading.shifted(-_HOPE)(tokens)
        return self._step(tokens) * target(tokens)

    def _probe(self, rows: _Rows, counts: Counts, padding: float) -> Counts:
        """One token for the idle row that is cheapest to draft for, once the rounds have earned its cost.

        A hit that speaks against a poor record, or a new draft's miss, is followed up at once, on credit.
        """
        probe = np.zeros_like(counts)
        if len(candidates := np.flatnonzero((rows.remaining > 8) & (counts == 0))):
            backlog = rows.backlogs[i := candidates[rows.backlogs[candidates].argmin()]]
            size, drafted, width = len(counts), counts.sum(), counts.max()
            # At the edge of a tile, or as the only draft of a padded batch, one token costs as much as many.
            verify = Prices(self.target, padding).verify(size, [drafted, drafted + 1], [width, max(width, 1)])
            cost = self._reading_seconds(max(backlog, 1), self.target) + max(verify[1] - verify[0], 0)
            if self._credit > (-4 * cost if self._follow_up and backlog <= _CAUGHT_UP else cost):
                probe[i], self._credit = 1, self._credit - max(verify[1] - verify[0], 0)
        return probe


def _worth(ahead: Array, chances: Array, prices: Prices) -> Array:
    """What a draft token of each row counts for, in a batch whose rows are not replaced.

    The part of a round's time that even a lone row takes is saved only by a token of the row that ends last,
    and only as far as those that end close to it gain too. `chances` are those of the rows' first tokens.
    """
    last = np.exp((ahead - ahead.max()) / (1 + _STRAGGLING * ahead.max()))
    alone, together = prices.forward([1, len(ahead)])
    fixed = min(1, alone / together)
    worth: Array = 1 - fixed + fixed * last / last.mean() * np.average(chances, weights=last)
    return worth

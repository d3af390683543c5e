"""The policy against a simulated machine, whose clock is the sum of the costs that it makes up."""

import random
from dataclasses import dataclass, field

import pytest

from batchspec.engine.draft_length import DraftLength, Ratio, Round, Row


@dataclass
class Machine:
    flat: float = 16  # the tokens up to which a forward is bound by memory
    draft_share: float = 0.12
    agreement: float = 0.75
    first_use: float = 0.0  # extra seconds the first time that a size is seen
    seen: set = field(default_factory=set)
    read: int = 0
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def forward(self, tokens, share=1.0):
        new = (tokens, share) not in self.seen and tokens < 100
        self.seen.add((tokens, share))
        noise = self.rng.uniform(0.85, 1.15)
        return share * (self.flat**2 + tokens**2) ** 0.5 / self.flat * noise + new * self.first_use

    def tokens_per_second(self, policy, batch, requests=60, prompt=60, budget=64):
        queue, live, clock = requests, [], 0.0
        while queue or live:
            while queue and len(live) < batch:
                live.append([Row(budget, prompt, Ratio()), prompt])
                queue -= 1
            rows = [row for row, _ in live]
            fixed = isinstance(policy, int)
            asked = [min(policy, row.remaining - 1) for row in rows] if fixed else policy.choose(rows)
            assert all(0 <= count < row.remaining for count, row in zip(asked, rows, strict=True))
            backlog = [row.backlog for row, count in zip(rows, asked, strict=True) if count]
            steps = [self.forward(len(backlog), self.draft_share) for _ in range(max(asked))]
            reading = 0.0
            if sum(backlog) > 2 * len(backlog):
                reading = steps[0] = self.forward(sum(backlog), self.draft_share)
                self.read += sum(backlog)
            accepted = [self.accept(count) for count in asked]
            fed = sum(uncached for _, uncached in live) + sum(asked)
            verify = self.forward(fed)
            clock += verify + sum(steps)
            if not fixed:
                policy.observe(Round(rows, asked, asked, accepted, fed, verify, sum(steps), reading))
            live = [
                [Row(row.remaining - hits - 1, 1 + (hits == count) * (count > 0 or row.backlog), row[2]), 1]
                for row, count, hits in zip(rows, asked, accepted, strict=True)
                if row.remaining > hits + 1
            ]
        return requests * budget / clock

    def accept(self, count):
        return next((i for i in range(count) if self.rng.random() > self.agreement), count)


def policy():
    return DraftLength(knee=24, draft_share=0.08)


@pytest.mark.parametrize("batch", [1, 4, 8, 32])
@pytest.mark.parametrize(
    "machine",
    [{}, {"agreement": 0.0}, {"agreement": 0.4}, {"agreement": 0.95}, {"draft_share": 0.8}, {"flat": 300}],
    ids=str,
)
def test_it_is_within_a_tenth_of_the_best_fixed_k(machine, batch):
    best = max(Machine(**machine).tokens_per_second(k, batch, 8 * batch + 20) for k in range(9))
    assert Machine(**machine).tokens_per_second(policy(), batch, 8 * batch + 20) > 0.9 * best


@pytest.mark.parametrize("batch", [1, 8])
def test_it_recovers_when_the_draft_becomes_good(batch):
    learner = policy()
    Machine(agreement=0.0).tokens_per_second(learner, batch)
    plain = Machine().tokens_per_second(0, batch)
    assert Machine(agreement=0.9).tokens_per_second(learner, batch, requests=200) > 1.25 * plain


def test_compilations_do_not_turn_it_against_the_draft():
    learner, machine = policy(), Machine(flat=300, first_use=50.0)
    machine.tokens_per_second(learner, 8, requests=16)
    machine.first_use = 0.0
    assert machine.tokens_per_second(learner, 8) > 1.5 * machine.tokens_per_second(0, 8)


def test_it_does_not_prefill_a_draft_that_cannot_pay():
    machine = Machine()
    machine.tokens_per_second(policy(), 8, prompt=2000, budget=4)
    assert machine.read == 0

    learner, machine = policy(), Machine(agreement=0.0)
    machine.tokens_per_second(learner, 8, requests=8)
    machine.read = 0
    machine.tokens_per_second(learner, 8, requests=100)
    assert 0 < machine.read < 0.4 * 100 * 60  # only probes

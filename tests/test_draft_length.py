"""The automatic k, on simulated machines."""

import dataclasses
from statistics import fmean

import pytest

from batchspec.drafters.proposer import DraftCost
from batchspec.engine.cost_curve import CostCurve
from batchspec.engine.draft_length import DraftLength, Ratio, Round, Row
from tests.simulation import MACHINES, Machine, Simulation, curve

ZEN5, H100 = MACHINES["zen5"], MACHINES["h100"]


def over_best_fixed_k(machine, batch, requests, seeds=1, ks=range(7), budget=48, **draft):
    def speed(k):
        runs = [Simulation(machine, seed=seed, **draft) for seed in range(seeds)]
        return fmean(
            run.tokens_per_second(run.policy() if k is None else k, batch, requests, budget=budget)
            for run in runs
        )

    return speed(None) / max(map(speed, ks))


@pytest.mark.parametrize("name", MACHINES)
def test_a_first_call_is_close_to_the_best_fixed_k(name):
    """The hardest is one batch of 4, which is over in 30 rounds and where a draft may only just pay."""
    ratios = [
        over_best_fixed_k(MACHINES[name], batch, max(batch, 4), seeds=6, ks=range(6 if batch < 8 else 4))
        for batch in (1, 4, 8, 16, 32)
    ]
    assert fmean(ratios) > 0.97 and min(ratios) > 0.94


@pytest.mark.parametrize("batch", [1, 4, 8, 32])
@pytest.mark.parametrize(
    ("machine", "agreement"),
    [
        *((ZEN5, agreement) for agreement in (0, 0.4, 0.75, 0.95)),
        (Machine(ZEN5.target, lambda tokens: 0.8 * ZEN5.target(tokens)), 0.75),
        (Machine(curve({1: 100, 300: 140, 3000: 1000}), curve({1: 12, 300: 17, 3000: 120})), 0.75),
    ],
    ids=["never", "seldom", "often", "nearly always", "costly draft", "many cores"],
)
def test_wrong_guesses_cost_less_than_a_tenth(machine, agreement, batch):
    assert over_best_fixed_k(machine, batch, 4 * batch + 10, ks=range(9), agreement=agreement) > 0.9


@pytest.mark.parametrize("batch", [1, 8])
def test_it_recovers_when_the_draft_becomes_good(batch):
    bad, good = Simulation(ZEN5, agreement=0), Simulation(ZEN5, agreement=0.95)
    learner = bad.policy()
    bad.tokens_per_second(learner, batch, 4 * batch)
    assert good.tokens_per_second(learner, batch, 20 * batch) > 1.2 * good.tokens_per_second(0, batch)


@pytest.mark.parametrize(("machine", "batch"), [(ZEN5, 1), (H100, 8)], ids=["cpu", "gpu"])
def test_compilations_do_not_turn_it_against_the_draft(machine, batch):
    cold = dataclasses.replace(machine, first_use=50_000)
    assert over_best_fixed_k(cold, batch, batch, seeds=2, budget=250, agreement=0.85) > 0.93


def test_it_does_not_prefill_a_draft_that_cannot_pay():
    run = Simulation(ZEN5)
    run.tokens_per_second(run.policy(), 8, prompt=2000, budget=4)
    assert run.read == 0

    run = Simulation(ZEN5, agreement=0)
    learner = run.policy()
    run.tokens_per_second(learner, 8, requests=8)
    run.read = 0
    run.tokens_per_second(learner, 8, requests=100)
    assert 0 < run.read < 0.4 * 100 * 60  # only probes


@pytest.mark.parametrize("most", [5, 15])
def test_a_block_draft_soon_takes_its_whole_block(most):
    head = {"cost": DraftCost(0.2, most, per_token=False), "reads_prompts": False, "agreement": 0.9}
    run = Simulation(H100, **head)
    run.tokens_per_second(run.policy(), 1, requests=1, budget=200)
    assert max(run.lengths[:6]) == max(run.lengths) == most
    assert over_best_fixed_k(H100, 4, 16, ks=range(most + 1), **head) > 0.95


def test_a_head_that_has_nothing_in_a_first_round_is_asked_again():
    policy, rows = DraftLength(DraftCost(0.05), "cpu"), [Row(48, 0, Ratio())]
    asked = policy.choose(rows)
    policy.observe(Round(rows, asked, [0], [0], 60, 0.6, 1e-5, 0))
    assert asked[0] > 1 and policy.choose(rows)[0] > 1


@pytest.mark.parametrize("bend", [5, 12, 30])
@pytest.mark.parametrize("stalled", [None, 1, 2])
def test_a_prefill_and_two_plain_rounds_give_the_curve(bend, stalled):
    def seconds(tokens):
        return (bend**2 + tokens**2) ** 0.5 / 100

    costs = CostCurve.of_seconds((5, 100), warms_up=False)
    for index, tokens in enumerate([500, 8, 8]):
        costs.add(tokens, seconds(tokens) * (3 if index == stalled else 1))
    assert costs(24) / costs(8) == pytest.approx(seconds(24) / seconds(8), rel=0.12)

"""The automatic k, on simulated machines."""

import ast
import dataclasses
import functools
from collections import Counter
from pathlib import Path
from statistics import harmonic_mean
from types import SimpleNamespace

import pytest

import batchspec.engine
from batchspec.drafters.proposer import DraftCost
from batchspec.engine.cost_curve import CostCurve
from batchspec.engine.draft_length import DraftLength, Plan, Ratio, Round, RowState, Times
from batchspec.engine.forcing import Forcing
from batchspec.sampling.draft import Draft
from tests.decoding.models import draft, target
from tests.decoding.support import make
from tests.host_work import counting_replays
from tests.simulation import MACHINES, Machine, Simulation, Workload, curve

ZEN5, H100 = MACHINES["zen5"], MACHINES["h100"]
LONG_PROMPTS = functools.partial(Workload, prompts=(256, 512))
WORKLOADS = {
    "one batch": lambda batch: LONG_PROMPTS(batch, budget=256),
    "many batches": lambda batch: LONG_PROMPTS(3 * batch, budget=256, stagger=32),
    "short answers": lambda batch: LONG_PROMPTS(8 * batch + 8, budget=16, stagger=8),
    "early ends": lambda batch: LONG_PROMPTS(6 * batch + 8, budget=1024, answers=(8, 56)),
}


def over_best_fixed_k(machine, batch, work, seeds=1, calls=1, **options):
    """For each call of one decoder. Speed has one peak above k = 0, so the search ends past it."""

    def speeds(k, calls=1):
        runs = [Simulation(machine, seed=seed, **options) for seed in range(seeds)]
        runs = [(run, run.policy() if k is None else k) for run in runs]
        return [
            harmonic_mean([run.tokens_per_second(policy, batch, work) for run, policy in runs])
            for _ in range(calls)
        ]

    fixed, most = speeds(0) + speeds(1), options["head"].max_tokens if "head" in options else 8
    while fixed[-1] > 0.97 * max(fixed) and len(fixed) <= most:
        fixed += speeds(len(fixed))
    return [speed / max(fixed) for speed in speeds(None, calls)]


@pytest.mark.parametrize("name", [name for name in MACHINES if MACHINES[name].device == "cpu"] + ["h100"])
def test_a_first_call_is_close_to_the_best_fixed_k(name):
    """The hardest is one batch of 4, which is over in 30 rounds and where a draft may only just pay."""
    ratios = [
        over_best_fixed_k(
            MACHINES[name], batch, Workload(max(batch, 4)), seeds=6 if batch < 8 else 32 // batch
        )[0]
        for batch in (1, 4, 8, 16, 32)
    ]
    assert harmonic_mean(ratios) > 0.97 and min(ratios) > 0.94


@pytest.mark.parametrize("batch", [1, 8, 32])
@pytest.mark.parametrize(
    ("name", "work"),
    [
        *(("h100", work) for work in WORKLOADS),
        ("h100-aligned", "many batches"),
        ("h100-aligned", "early ends"),
    ],
)
def test_a_gpu_is_close_to_the_best_fixed_k(name, work, batch):
    """Where reading a short answer's prompt does not pay, a first call has to try it to find that out."""
    first, later = over_best_fixed_k(MACHINES[name], batch, WORKLOADS[work](batch), calls=2, agreement=0.75)
    assert first > (0.95 if "batch" in work else 0.87) and later > 0.95


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("name", ["h100-eager-draft", "h100-eager"])
def test_an_eager_draft_is_left_alone(name, batch):
    assert over_best_fixed_k(MACHINES[name], batch, WORKLOADS["early ends"](batch))[0] > 0.97


@pytest.mark.parametrize("batch", [1, 8])
def test_a_draft_whose_capture_failed_is_soon_given_up(batch):
    run = Simulation(MACHINES["h100-failed-capture"])
    run.tokens_per_second(run.policy(), batch, WORKLOADS["one batch"](batch))
    assert run.lengths[0] > 1 and sum(run.lengths[7:]) <= 2  # probes


def test_a_draft_that_turns_eager_is_soon_given_up():
    run, work = Simulation(H100), WORKLOADS["one batch"](1)
    run.tokens_per_second(learner := run.policy(), 1, work)
    run.machine, run.lengths = MACHINES["h100-failed-capture"], []
    run.tokens_per_second(learner, 1, work)
    assert run.lengths[0] > 1 and sum(run.lengths[4:]) <= 1


def test_a_batch_is_not_drafted_but_for_the_row_that_it_waits_for():
    work = Workload(8, prompts=(20, 50), budget=32, first_prompt=600)
    assert over_best_fixed_k(MACHINES["zen4-360m"], 8, work, seeds=6, agreement=0.75)[0] > 0.98


def test_a_long_prompt_does_not_keep_the_rows_that_pass_it_from_drafting():
    work = Workload(40, prompts=(10, 20), stagger=16, first_prompt=6000)
    run = Simulation(ZEN5)
    run.tokens_per_second(run.policy(), 4, work)
    assert run.read < 6000 and run.meter.stats.num_accepted_draft_tokens > 0.5 * 40 * 48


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
    assert over_best_fixed_k(machine, batch, Workload(4 * batch + 10), agreement=agreement)[0] > 0.9


@pytest.mark.parametrize("batch", [1, 8])
def test_it_recovers_when_the_draft_becomes_good(batch):
    bad, good = Simulation(ZEN5, agreement=0), Simulation(ZEN5, agreement=0.95)
    learner = bad.policy()
    bad.tokens_per_second(learner, batch, Workload(4 * batch))
    assert good.tokens_per_second(learner, batch, Workload(20 * batch)) > 1.2 * good.tokens_per_second(
        0, batch, Workload(60)
    )


@pytest.mark.parametrize(("machine", "batch"), [(ZEN5, 1), (H100, 8)], ids=["cpu", "gpu"])
def test_compilations_do_not_turn_it_against_the_draft(machine, batch):
    cold = dataclasses.replace(machine, capture=50_000, compilation=50_000)
    assert over_best_fixed_k(cold, batch, Workload(batch, budget=250), seeds=2, agreement=0.85)[0] > 0.93


def test_it_does_not_prefill_a_draft_that_cannot_pay():
    run = Simulation(ZEN5)
    run.tokens_per_second(run.policy(), 8, Workload(60, prompts=(1200, 2800), budget=4))
    assert run.read == 0

    run = Simulation(ZEN5, agreement=0)
    learner = run.policy()
    run.tokens_per_second(learner, 8, Workload(8))
    run.read = 0
    run.tokens_per_second(learner, 8, Workload(100))
    assert 0 < run.read < 0.4 * 100 * 60  # only probes


@pytest.mark.parametrize("batch", [1, 4, 16, 32])
@pytest.mark.parametrize("agreement", [0, 0.72])
def test_finding_out_that_a_draft_does_not_pay_is_nearly_free(agreement, batch):
    """Past 4 rows, this processor has no arithmetic to spare, and one token more may cost a whole tile."""
    runs = [Simulation(MACHINES["zen3-tiles"], agreement, seed=seed, repeats=0.1) for seed in range(2)]
    work = Workload(max(batch, 2))
    speeds = [run.tokens_per_second(run.policy(), batch, work) for run in runs]
    assert harmonic_mean(speeds) > 0.98 * harmonic_mean(
        [run.tokens_per_second(0, batch, work) for run in runs]
    )


@pytest.mark.parametrize(("name", "batch"), [("zen5", 1), ("zen5", 4), ("h100", 8)])
def test_a_model_beside_a_lookup_beats_either_alone(name, batch):
    def speed(**parts):
        run = Simulation(MACHINES[name], **parts)
        return run.tokens_per_second(run.policy(), batch, Workload(2 * batch + 2, budget=96))

    assert speed(repeats=0.6) > max(speed(), speed(repeats=0.6, head=DraftCost(max_tokens=0)))


def test_short_rounds_are_seldom_reviews(monkeypatch):
    run, reviews = Simulation(H100), []
    policy = run.policy()
    monkeypatch.setattr(policy.target, "age", lambda: reviews.append(len(run.lengths)))
    run.tokens_per_second(policy, 8, Workload(8, budget=400))
    assert len(run.lengths) / 8 < len(reviews) < 32 + len(run.lengths) / 4


@pytest.mark.parametrize("most", [5, 15])
def test_a_block_draft_soon_takes_its_whole_block(most):
    head = {"head": DraftCost(0.2, most, per_token=False), "agreement": 0.9}
    run = Simulation(H100, **head)
    run.tokens_per_second(run.policy(), 1, Workload(1, budget=200))
    assert max(run.lengths[:6]) == max(run.lengths) == most
    assert over_best_fixed_k(H100, 4, Workload(16), **head)[0] > 0.95


def test_a_head_that_has_nothing_in_a_first_round_is_asked_again():
    policy, rows = DraftLength(DraftCost(0.05), "cpu"), [RowState(48, 0, Ratio())]
    asked = policy.choose(rows, False, 0).counts
    times = Times(0.6, 0, True), Times(0, 1e-5, True)
    policy.observe(Round(rows, asked, [0], [0], 0, [0], 0, 0, 59, *times, False))
    assert asked[0] > 1 and policy.choose(rows, False, 0).counts[0] > 1


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("layout", ["ragged", "aligned"])
def test_a_real_loop_tells_prefills_captures_and_early_ends_apart(layout, graphs):
    counts, told = Counter(), []
    with counting_replays(counts, "cpu"):
        decoder = make(target(), draft(), layout=layout, cuda_graphs=graphs, num_draft_tokens="auto")
        decoder._parts.lengths.choose = lambda rows, *_: Plan([min(2, rows[0].remaining - 1)], [False])
        decoder._parts.lengths.observe = lambda done: told.append((done, counts.pop("captures", 0)))
        (result,) = decoder.generate([prompt := list(range(3, 23))], max_new_tokens=12)
        first, *later = (done for done, _ in told)
        decoder.generate([prompt], max_new_tokens=12, eos_token_id=result.token_ids[5])
    assert (first.prompt_tokens, first.verified, first.captured) == (19, [2], graphs)
    assert all(done.captured == bool(captures) for done, captures in told[1:])
    assert first.target.prefill and first.draft.prefill
    assert first.target.joined == first.draft.joined == (layout == "ragged" and not graphs)
    assert not any(done.prompt_tokens or done.target.prefill or done.draft.prefill for done in later)
    assert [done.stopped for done, _ in told] == [0] * (len(told) - 1) + [1]


@pytest.mark.parametrize(("bend", "width"), [(2, 0), (500, 15)])
def test_one_row_s_forced_tokens_widen_a_padded_batch_only_where_that_is_cheap(bend, width):
    grammar = SimpleNamespace(continuation=lambda tokens, own: (0, [7] * 20))
    rows = [SimpleNamespace(constraint=None if i else grammar, tokens=[], remaining=99) for i in range(8)]
    cache = SimpleNamespace(packs_tightly=False, limit=lambda rows, counts: counts)
    amended, _ = Forcing(CostCurve.of_seconds(bend, bend), most=15).amend(rows, Draft.empty(8), cache)
    assert amended.counts == [width] + [0] * 7


@pytest.mark.parametrize("bend", [5, 12, 30])
@pytest.mark.parametrize("stalled", [None, 1, 2])
def test_a_prefill_and_two_plain_rounds_give_the_curve(bend, stalled):
    def seconds(tokens):
        return (bend**2 + tokens**2) ** 0.5 / 100

    costs = CostCurve.of_seconds(5, 100)
    for index, tokens in enumerate([500, 8, 8]):
        costs.add(tokens, seconds(tokens) * (3 if index == stalled else 1))
    assert costs(24) / costs(8) == pytest.approx(seconds(24) / seconds(8), rel=0.12)


def test_the_policy_calls_no_blas():
    """NumPy's BLAS has threads of its own. They spin after a product, and halve the next forward's speed."""
    products = {"dot", "vdot", "inner", "matmul", "tensordot", "cov", "linalg"}
    sources = list(Path(batchspec.engine.__file__).parent.glob("*.py"))
    assert "cost_curve.py" in [path.name for path in sources]
    for path in sources:
        for node in ast.walk(ast.parse(path.read_text())):
            assert not isinstance(node, ast.MatMult), path.name
            assert not (isinstance(node, ast.Attribute) and node.attr in products), path.name

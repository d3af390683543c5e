"""What decoding computes, moves and holds, counted in tokens and bytes."""

import itertools
import json
import random
import re

import pytest
import torch

from batchspec import Request
from batchspec.cache import rectangle
from specdec_kernels import RaggedBatch
from tests.decoding.models import draft, prompts, target, tokens
from tests.decoding.support import (
    MODES,
    PROMPTS,
    Scripted,
    answers,
    assert_stock,
    every_layout,
    expected,
    forwards,
    in_two_modes,
    make,
    poison_new_memory,
    sampled,
)

LONG = {"max_position_embeddings": 4096}
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, their size, fp32


def fed(seen):
    return sum(forward.tokens for forward in seen)


@in_two_modes
def test_each_token_is_fed_once_so_finished_rows_and_old_prompts_cost_nothing(mode):
    decoder, budgets = make(drafter=None, **mode), [2, 12, 1, 5, 9]
    rows = [Request(prompt, max_new_tokens=n) for prompt, n in zip(PROMPTS, budgets, strict=True)]
    with forwards(target()) as seen:
        results = decoder.generate(rows)
    assert tokens(results) == [row[:n] for row, n in zip(answers(), budgets, strict=True)]
    assert fed(seen) == sum(map(len, PROMPTS)) + sum(budgets) - len(PROMPTS)


@in_two_modes
def test_both_models_keep_their_caches_across_rounds(mode):
    decoder, rows = make(**mode), prompts((100, 100, 100, 60, 60))
    with forwards(target()) as ours, forwards(draft()) as theirs:
        decoder.generate(rows, max_new_tokens=12)
    limit = sum(map(len, rows)) + decoder.stats.rounds * 3 * 4  # batch size, k + 1
    assert fed(ours) <= limit and fed(theirs) <= limit


def test_a_ragged_round_is_one_forward_without_padding_and_moves_nothing():
    decoder = make(layout="ragged")
    with forwards(target()) as seen:
        decoder.generate(PROMPTS, max_new_tokens=12)
    stats = decoder.stats
    assert len(seen) == stats.rounds
    verified = stats.num_draft_tokens + stats.num_generated_tokens - stats.num_accepted_draft_tokens
    assert fed(seen) == sum(map(len, PROMPTS)) - len(PROMPTS) + verified
    assert stats.kv_bytes_moved == stats.stage_seconds["realign"] == 0


@every_layout
def test_prefill_is_chunked_pads_little_and_makes_no_logits_for_a_prompt(layout):
    decoder = make(target(**LONG), draft(**LONG), layout=layout, batch_size=6)
    rows = prompts((700, 650, 300, 20, 18, 2))
    with forwards(target(**LONG)) as ours, forwards(draft(**LONG)) as theirs:
        results = decoder.generate(rows, max_new_tokens=4)
    assert tokens(results) == expected(target(**LONG), rows, max_new_tokens=4)
    for seen in (ours, theirs):
        assert max(forward.tokens for forward in seen) <= 512 + 6 * 4
        assert max(forward.logits for forward in seen) <= 6 * 4
        assert fed(seen) < 1.15 * sum(map(len, rows))


def test_exspec_refills_a_place_at_once_and_eqspec_waits_for_its_batch():
    rows = [Request(PROMPTS[0], max_new_tokens=n) for n in (9, 3, 3, 3)]
    for schedule, rounds in (("exspec", 9), ("eqspec", 12)):
        decoder = make(drafter=None, batch_size=2, schedule=schedule)
        decoder.generate(rows)
        assert decoder.stats.rounds == rounds


@pytest.mark.eager
def test_rows_that_need_no_shift_are_not_copied():
    rows = prompts((40, 40, 40))
    wanted = expected(target(), rows, max_new_tokens=12)
    for laggard, moved in ((None, 0), (1, 40 + 41)):
        # It falls behind in the first two rounds, while the others take k + 1 tokens.
        drafter = Scripted(wanted, lambda row, i=laggard: 0 if row.index == i and len(row.tokens) < 42 else 3)
        decoder = make(drafter=drafter, layout="aligned")
        assert_stock(decoder, rows)
        assert decoder.stats.kv_bytes_moved == moved * TOKEN_BYTES


def test_a_window_finds_batches_of_one_length():
    rows, rates = prompts((5, 9) * 3), []
    for options in ({"schedule": "eqspec"}, {"schedule": "exspec", "window": 6}):
        decoder = make(drafter=target(), layout="aligned", num_draft_tokens=2, **options)
        assert_stock(decoder, rows)
        rates.append(decoder.stats.grouping_rate)
    assert rates == [0, 1]


@pytest.fixture
def poisoned(monkeypatch):
    return poison_new_memory(monkeypatch)


@sampled(mode=MODES, family=["llama", "gemma2", "deepseek_v3"])
def test_random_workloads_never_read_unused_memory(mode, family, poisoned):
    generator = random.Random(family)
    rows = prompts(generator.sample([1, 2, 5, 5, 30, 30, 70], 7))
    budgets = [generator.choice([1, 3, 10, 20]) for _ in rows]
    wanted = [
        row[:n] for row, n in zip(expected(target(family), rows, max_new_tokens=20), budgets, strict=True)
    ]
    requests = [Request(row, max_new_tokens=n) for row, n in zip(rows, budgets, strict=True)]
    options = mode | ({"window": 5} if mode["schedule"] == "exspec" else {})
    for drafter in (draft(family), Scripted(wanted, lambda row: generator.randrange(5))):
        assert tokens(make(target(family), drafter, **options).generate(requests)) == wanted
    assert poisoned


@pytest.mark.eager
def test_a_rectangle_that_drifts_to_the_end_of_its_buffer_moves_back(poisoned, monkeypatch):
    rows, starts, realign = PROMPTS[:3], [], rectangle.realign
    monkeypatch.setattr(rectangle, "realign", lambda *a, **k: starts.append(k["start"]) or realign(*a, **k))
    wanted = expected(target(), rows, max_new_tokens=247)
    # The rows take turns to have their draft rejected, so the right edge outruns each of them.
    drafter = Scripted(wanted, lambda row: 0 if decoder.stats.rounds % 3 == row.index else 7)
    decoder = make(drafter=drafter, layout="aligned", num_draft_tokens=7)
    assert_stock(decoder, rows, max_new_tokens=247)
    assert any(before > 32 and not after for before, after in itertools.pairwise(starts))


@in_two_modes
def test_a_row_whose_cache_holds_nan_does_not_spoil_the_next_in_its_place(mode):
    def spoil(module, args, embeddings):
        return embeddings.masked_fill((args[0] == 1)[..., None], torch.nan)

    decoder = make(drafter=None, batch_size=2, **mode)
    with target().model.embed_tokens.register_forward_hook(spoil):
        results = decoder.generate([[1] * 20, *PROMPTS], max_new_tokens=4)
    assert tokens(results[1:]) == [row[:4] for row in answers()]


@pytest.mark.eager
def test_ragged_memory_follows_the_live_tokens():
    def peak(rows, **settings):
        decoder = make(target(**LONG), None, layout="ragged", batch_size=8)
        decoder.generate(rows, **{"max_new_tokens": 2} | settings)
        return decoder.stats.peak_kv_bytes / TOKEN_BYTES

    short, page = prompts([5] * 8), RaggedBatch.PAGE_SIZE
    assert peak(short) == peak(short * 10) == 8 * page
    assert peak([*short[:7], *prompts([1000])]) <= 1001 + 8 * page
    assert peak(short, max_new_tokens=4000, eos_token_id=list(range(64))) <= 2 * 8 * page


@in_two_modes
@pytest.mark.eager
def test_a_budget_queues_prompts_and_refuses_one_that_cannot_fit(mode):
    roomy = make(batch_size=5, **mode)
    assert_stock(roomy)
    budget = roomy.stats.peak_kv_bytes // 2
    tight = make(batch_size=5, kv_budget=budget, **mode)
    assert_stock(tight)
    assert 0 < tight.stats.peak_kv_bytes <= budget
    assert tight.stats.rounds > roomy.stats.rounds

    tiny = make(kv_budget=budget // 2, **mode)
    sizes = rf"prompt 1: its 250 tokens need ([\d,]+) bytes .* kv_budget is {budget // 2:,}"
    with forwards(target()) as seen, pytest.raises(ValueError, match=sizes) as raised:
        tiny.generate([[3], Request([3] * 50, max_new_tokens=200)])
    assert not seen
    needed = int(re.search(sizes, str(raised.value))[1].replace(",", ""))
    assert needed >= 2 * 249 * TOKEN_BYTES  # in both models


@every_layout
def test_stats_describe_the_last_call(layout):
    decoder = make(drafter=Scripted(answers(), lambda row: 2), layout=layout)
    decoder.generate(PROMPTS, max_new_tokens=3)
    decoder.generate(PROMPTS[:2], max_new_tokens=12)
    stats = json.loads(json.dumps(decoder.stats.to_dict()))
    stages, seconds = stats.pop("stage_seconds"), stats.pop("seconds")
    # Four rounds of three tokens. The last draft is cut to the two tokens that the budget can use.
    wanted = {"rounds": 4, "num_generated_tokens": 24, "num_drafts": 8, "num_draft_tokens": 22}
    wanted |= {"num_accepted_draft_tokens": 16, "draft_acceptance_rate": 16 / 22, "mean_acceptance_length": 3}
    assert {name: stats[name] for name in wanted} == wanted
    assert min(stages["prefill"], stages["draft"], stages["verify"]) > 0
    assert (stages["realign"] > 0) == (layout == "aligned")
    assert sum(stages.values()) <= seconds


@every_layout
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_a_forward_never_reads_a_tensors_value(layout, family, monkeypatch):
    """On a GPU that would wait for the device."""
    decoder, model, inside = make(target(family), None, layout=layout), target(family), []
    for name in ("__bool__", "item", "tolist", "__contains__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda *a, f=original, n=name: pytest.fail(n) if inside else f(*a)
        )
    enter = model.register_forward_pre_hook(lambda *args: inside.append(True))
    with enter, model.register_forward_hook(lambda *args: inside.clear(), always_call=True):
        assert len(decoder.generate(PROMPTS, max_new_tokens=3)) == len(PROMPTS)

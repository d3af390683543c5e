"""Text that prompts share is fed once. `test_engine` mixes it with aborts, budgets, windows and graphs."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from batchspec import Request
from batchspec.cache import pages
from tests.decoding.models import build, draft, oracle, prompts, target, tokens
from tests.decoding.support import assert_stock, every_layout, forwards, in_two_modes, make
from tests.decoding.test_costs import LONG, TOKEN_BYTES, fed
from tests.decoding.test_engine import SHARING, STEM, drain

PAGE_BYTES = pages.SIZE * TOKEN_BYTES


def questions(common, count):
    return [[*common, 3 + i, *tail] for i, tail in enumerate(prompts([11] * count, seed=2))]


@pytest.mark.parametrize("schedule", ["eqspec", "exspec"])
@pytest.mark.parametrize("common", [24, 63, 64, 65, 600])
def test_both_models_read_a_common_prefix_once(schedule, common):
    models, rows = (target(**LONG), draft(**LONG)), questions(prompts([common])[0], 5)
    decoder = make(*models, schedule=schedule, num_draft_tokens=1)
    assert_stock(decoder, rows, max_new_tokens=4)
    with forwards(models[0]) as ours, forwards(models[1]) as theirs:
        decoder.generate(rows, max_new_tokens=2)
    stats, distinct = decoder.stats, common + 5 * 12
    assert (stats.num_prompt_tokens, stats.num_cached_prompt_tokens) == (5 * (common + 12), 4 * common)
    assert fed(theirs) == distinct and distinct + 5 <= fed(ours) <= distinct + 10


@in_two_modes
def test_the_samples_of_one_prompt_are_prefilled_once(mode):
    settings = {"do_sample": True, "seed": 1, "num_return_sequences": 8, "max_new_tokens": 3}
    sharing, apart = (make(drafter=None, batch_size=8, prefix_sharing=on, **mode) for on in (True, False))
    with forwards(target()) as seen:
        found = tokens(sharing.generate([STEM[:131]], **settings))
    assert fed(seen) == 130 + 8 * 3
    with forwards(target()) as seen:
        assert tokens(apart.generate([STEM[:131]], **settings)) == found
    assert fed(seen) == 8 * (130 + 3) and not apart.stats.num_cached_prompt_tokens
    assert len(set(map(tuple, found))) > 1


def test_a_chats_next_turn_finds_the_last_and_the_next_call_does_not():
    decoder = make()
    with decoder.engine(max_new_tokens=20) as engine:
        engine.add(STEM[:50])
        history = STEM[:50] + drain(engine)[0].token_ids + [7, 8, 9]
        engine.add(history)
        assert tokens(drain(engine)) == oracle(target(), [history], max_new_tokens=20)
        assert engine.stats.num_cached_prompt_tokens == 50 + 19
    decoder.generate([history], max_new_tokens=1)
    assert not decoder.stats.num_cached_prompt_tokens


@pytest.mark.eager
def test_finished_rows_stay_within_the_budget():
    texts, hits = dict(zip("abcd", prompts([60] * 4, seed=3), strict=True)), ""
    with make(drafter=None, kv_budget=6 * PAGE_BYTES).engine(max_new_tokens=1) as engine:
        for name in "abcadab":  # finished rows get half of the budget: three pages
            before = engine.stats.num_cached_prompt_tokens
            engine.add(texts[name])
            drain(engine)
            hits += "+" if engine.stats.num_cached_prompt_tokens > before else "-"
    assert (hits, engine.stats.peak_kv_bytes) == ("---+-+-", 3 * PAGE_BYTES)


def test_the_least_recently_used_page_goes_first_and_never_before_those_after_it():
    pool = pages.Pages()
    pool.extend(3)
    first = pool.insert(pool.root, pool.take(), (1,) * pages.SIZE)
    second = pool.insert(first, pool.take(), (2,))
    other = pool.insert(pool.root, pool.take(), (3,))
    for page in (second, first, other):
        pool.release(page)
    pool.release(pool.use(first))
    assert [pool.take().number for _ in range(3)] == [second.number, other.number, first.number]
    assert not pool.root.children


def test_shared_pages_count_once_so_more_rows_fit():
    rows, budget = questions(STEM[:128], 4), 6 * PAGE_BYTES
    for sharing, rounds in ((True, 5), (False, 10)):
        decoder = make(drafter=None, batch_size=4, kv_budget=budget, prefix_sharing=sharing)
        assert_stock(decoder, rows, max_new_tokens=5)
        assert decoder.stats.rounds == rounds and decoder.stats.peak_kv_bytes <= budget


def test_exact_bits_do_not_depend_on_sharing():
    settings = {"do_sample": True, "seed": 2, "logprobs": True, "max_new_tokens": 4}
    sharing, apart = make(exact=True), make(drafter=None, exact=True, prefix_sharing=False)
    assert sharing.generate(SHARING, **settings) == apart.generate(SHARING, **settings)
    assert sharing.stats.num_cached_prompt_tokens > sharing.stats.num_prompt_tokens / 2


@pytest.mark.parametrize("change", ["weights", "adapter"])
def test_a_reset_forgets_what_other_weights_computed(change):
    model, prompt = copy.deepcopy(target()), STEM[:70]
    config = LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False, lora_alpha=64)
    model = get_peft_model(model, config)
    model.add_adapter("other", config)
    before = oracle(model, [prompt], max_new_tokens=8)
    with make(model, None).engine(max_new_tokens=8) as engine:
        engine.add(prompt)
        engine.add(Request(prompt, max_new_tokens=50))  # it still holds the pages at the reset
        while engine.num_unfinished == 2:
            engine.step()
        if change == "adapter":
            model.set_adapter("other")
        else:
            model.get_input_embeddings().load_state_dict(build(seed=3).get_input_embeddings().state_dict())
        engine.reset_prefix_cache()
        engine.add(prompt)
        assert tokens(drain(engine))[1:] == oracle(model, [prompt], max_new_tokens=8) != before


def test_finding_a_prefix_compares_few_pages_however_many_there_are(monkeypatch):
    pool, compared, original = pages.Pages(), [], pages.common_length
    pool.extend(2000)
    for text in prompts([30] * 2000):
        pool.release(pool.insert(pool.root, pool.take(), tuple(text)))
    monkeypatch.setattr(pages, "common_length", lambda *pair: compared.append(1) or original(*pair))
    page, length = pool.match(pool.root, (*text[:20], 0))
    assert (page.keys, length, len(compared)) == (tuple(text), 20, 2)


@every_layout
@pytest.mark.parametrize("common", [3, 20, 64])
def test_an_overflow_late_in_one_prompt_does_not_reach_a_row_that_is_its_start(layout, common):
    model, start = copy.deepcopy(target()), [token for token in STEM if token != 61][:common]
    model.model.embed_tokens.weight.data[61] = torch.nan
    results = assert_stock(
        make(model, None, layout=layout), [[*start, 61, 8], start, [*start, 9]], max_new_tokens=4
    )
    assert [set(answer) == {0} for answer in tokens(results)] == [True, False, False]


@pytest.mark.eager
def test_the_pool_grows_for_prefixes_that_rows_come_back_to_and_for_no_others():
    def pages_and_hits(rows):
        decoder = make(drafter=None, batch_size=2)
        decoder.generate(rows, max_new_tokens=1)
        return decoder.stats.peak_kv_bytes // PAGE_BYTES, decoder.stats.num_cached_prompt_tokens

    texts = prompts([65] * 120)
    assert pages_and_hits(texts[:40]) == pages_and_hits(texts) == (2 * 4 + 16, 0)
    assert pages_and_hits(texts[:40] * 4)[1] >= 2 * 40 * 64

"""Requests that come and go at any time."""

import functools
import random
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from batchspec import Engine, Request, UnsupportedModelError
from batchspec.sampling.sampler import Sampler
from specdec_kernels.cpu import attention
from tests.decoding.models import draft, oracle, perturbed, prompts, target, tokens
from tests.decoding.support import (
    MODES,
    PROMPTS,
    Scripted,
    answers,
    assert_stock,
    every_layout,
    expected,
    in_two_modes,
    make,
    poison_new_memory,
    sampled,
)
from tests.stand_in import graphs_on_cpu

NEW = 10
STEM = prompts([140], seed=9)[0]
# Prefixes of one text that end on both sides of a page's edge, alone and with tails of their own.
SHARING = [
    STEM[:length] + tail
    for length, tail in zip(
        (1, 9, 63, 64, 65, 66, 129, 20, 63, 64, 65, 100, 128),
        [[]] * 7 + prompts((3, 1, 2, 12, 30, 9), seed=4),
        strict=True,
    )
]


def drain(engine):
    results = {}
    while engine.num_unfinished:
        results |= {update.index: update.result for update in engine.step() if update.result}
    return [results[index] for index in sorted(results)]


@functools.cache
def alone(family, prompt):
    return oracle(target(family), [list(prompt)], max_new_tokens=NEW)[0]


def check_pages(engine):
    """Each page is free, idle or in use, and is counted as often as rows hold it."""
    for cache in engine._core._loop.caches:
        assert set(cache._cached) <= set(engine._core._scheduler.live)
        if not hasattr(cache, "_pool"):
            assert set(cache._rectangle.places) <= set(engine._core._scheduler.live)
            continue
        pool, held = cache._pool, [page for pages in cache._table.pages.values() for page in pages]
        assert set(cache._table.pages) <= set(engine._core._scheduler.live)
        assert all(page.ref_count == held.count(page) for page in held)
        for row, pages in cache._table.pages.items():
            assert not pages or cache._table.numbers([row], len(pages)).tolist() == [
                [p.number for p in pages]
            ]
        numbers = [*pool.free, *(page.number for page in (*pool.idle, *set(held)))]
        assert sorted(numbers) == list(range(pool.total))
        listed, stack = set(), [pool.root]
        while stack:
            listed.update(children := stack.pop().children)
            stack += children
        assert set(pool.idle) <= listed <= set(pool.idle) | set(held)


CASES = [
    *(("llama", mode | {"kv_budget": 200_000}) for mode in MODES[1::2]),
    *(("llama", mode) for mode in MODES[::2]),
    *(("mistral", mode | {"batch_size": 4}) for mode in MODES[1::2]),
    *(("llama", mode | {"cuda_graphs": True}) for mode in MODES[1::2]),
    ("llama", {"exact": True, "sort_by_length": True}),
]


@pytest.mark.parametrize("seed", range(len(CASES)))
def test_random_adds_steps_and_aborts(seed, monkeypatch):
    poison_new_memory(monkeypatch)
    (family, options), generator = CASES[seed], random.Random(seed)
    wanted, said, ended, aborted = [], defaultdict(list), {}, set()
    turns = list(SHARING)

    def step():
        doomed, unfinished = aborted - set(ended), engine.num_unfinished
        updates = engine.step()
        assert bool(updates) == bool(unfinished)
        for update in updates:
            assert update.index not in ended
            said[update.index] += update.token_ids
            if update.result:
                ended[update.index] = update.result
        assert doomed <= set(ended) and engine.num_unfinished == len(wanted) - len(ended)
        check_pages(engine)

    with graphs_on_cpu() if options.get("cuda_graphs") else nullcontext():
        decoder = make(target(family), draft(family), **options)
        with decoder.engine() as engine:
            for _ in range(45):
                action = generator.random()
                if action < 0.45:
                    prompt, count = generator.choice(turns), generator.randint(1, NEW)
                    assert engine.add(prompt, max_new_tokens=count) == len(wanted)
                    wanted.append(alone(family, tuple(prompt))[:count])
                    if action < 0.04:  # a chat's next turn
                        turns += [[*prompt, *alone(family, tuple(prompt)), 5]] * 3
                elif action < 0.55:
                    engine.abort(index := generator.randrange(-1, len(wanted) + 1))
                    aborted |= {index} if 0 <= index < len(wanted) and index not in ended else set()
                elif action < 0.58:
                    engine.reset_prefix_cache()
                else:
                    step()
            while engine.num_unfinished:
                step()
            step()
            assert not engine._core._scheduler.live

    for index, answer in enumerate(wanted):
        assert ended[index].finish_reason == ("abort" if index in aborted else "length")
        assert (
            ended[index].token_ids == said[index] == answer[: len(said[index]) if index in aborted else NEW]
        )
    assert decoder.stats.peak_kv_bytes <= (options.get("kv_budget") or 10**9)
    assert decoder.stats.num_cached_prompt_tokens or options.get("layout") == "aligned"


@every_layout
def test_a_bad_request_raises_from_add_and_disturbs_no_other(layout):
    decoder, settings = make(layout=layout), {"do_sample": True, "seed": 5, "max_new_tokens": 6}
    with decoder.engine(**settings) as engine:
        assert isinstance(engine, Engine) and engine.step() == []
        for index, prompt in enumerate(PROMPTS):
            for bad, own in (
                ([], {}),
                ([999], {}),
                (prompt, {"top_p": 7}),
                (prompt, {"max_new_tokens": 999}),
            ):
                with pytest.raises(ValueError):
                    engine.add(bad, **own)
            assert engine.add(prompt) == index
        assert drain(engine) == decoder.generate(PROMPTS, **settings)
    with pytest.raises(RuntimeError, match="closed"):
        engine.add(PROMPTS[0])
    with pytest.raises(ValueError, match="num_beams"):
        decoder.engine(num_beams=2)


def test_an_abort_ends_every_sample_whether_it_runs_or_waits():
    with make(batch_size=2).engine(max_new_tokens=50) as engine:
        index = engine.add(Request(PROMPTS[1], do_sample=True), num_return_sequences=3)
        first = engine.step()
        engine.abort(index)
        engine.abort(index)
        last = sorted(engine.step(), key=lambda update: update.sample)
        assert [update.result.finish_reason for update in last] == ["abort"] * 3
        assert [update.result.token_ids for update in last] == [*tokens(first), []]
        assert not engine.num_unfinished and engine.step() == []


def test_add_and_abort_do_not_wait_for_the_round_of_another_thread():
    inside, go_on = threading.Event(), threading.Event()

    def wait(*_):
        inside.set()
        go_on.wait(60)

    decoder = make(drafter=None)
    pause = target().lm_head.register_forward_pre_hook(wait)
    with pause, decoder.engine(max_new_tokens=12) as engine, ThreadPoolExecutor(1) as pool:
        engine.add(PROMPTS[0])
        results = pool.submit(drain, engine)
        assert inside.wait(60)
        engine.abort(engine.add(PROMPTS[2]))
        engine.add(PROMPTS[1])
        go_on.set()
        assert tokens(results.result()) == [answers()[0], [], answers()[1]]


@in_two_modes
def test_an_engine_goes_on_after_a_round_that_raised(mode):
    def fail(*_):
        raise KeyboardInterrupt

    with make(**mode).engine(max_new_tokens=12) as engine:
        for prompt in PROMPTS:
            engine.add(prompt)
        engine.step()
        engine.abort(4)
        layer = target().model.layers[1]
        with layer.register_forward_pre_hook(fail), pytest.raises(KeyboardInterrupt):
            engine.step()
        assert tokens(drain(engine)) == [*answers()[:4], []]


@every_layout
@pytest.mark.eager
def test_engines_of_one_decoder_share_its_budget(layout):
    roomy = make(batch_size=4, layout=layout)
    roomy.generate(PROMPTS[:4], max_new_tokens=12)
    decoder = make(batch_size=4, layout=layout, kv_budget=roomy.stats.peak_kv_bytes * 3 // 2)
    with decoder.engine(max_new_tokens=12) as first, decoder.engine(max_new_tokens=12) as second:
        for prompt in PROMPTS[:4]:
            first.add(prompt)
            second.add(prompt)
        assert [len(engine.step()) for engine in (first, second)] == [4, 2]
        first.close()
        assert len(second.step()) == 4
        assert tokens(drain(second)) == answers()[:4]


def test_only_the_row_with_a_history_processor_goes_step_by_step(monkeypatch):
    seen, original = set(), Sampler._commit_stepwise

    def spy(self, rows, *args, **kwargs):
        seen.update(row.index for row in rows.values())
        return original(self, rows, *args, **kwargs)

    monkeypatch.setattr(Sampler, "_commit_stepwise", spy)
    rows = [PROMPTS[0], Request(PROMPTS[1], repetition_penalty=1.5), PROMPTS[2]]
    penalised = expected(target(), PROMPTS[1:2], max_new_tokens=12, repetition_penalty=1.5)[0]
    assert tokens(make().generate(rows, max_new_tokens=12)) == [answers()[0], penalised, answers()[2]]
    assert seen == {1}


def test_a_fault_in_a_kernel_is_not_taken_for_an_unsupported_model(monkeypatch):
    def broken(*args, **kwargs):
        raise RuntimeError("the kernel is broken")

    make()  # the kernel has passed its own check
    monkeypatch.setattr(attention, "attend", broken)
    with pytest.raises(RuntimeError, match="the kernel is broken") as raised:
        make()
    assert not isinstance(raised.value, UnsupportedModelError)


def test_the_reason_for_the_aligned_layout_is_logged(caplog):
    make(target("bloom"), None)
    assert "BloomForCausalLM gets the aligned layout: its forward takes no position_ids" in caplog.text


@every_layout
@sampled(graphs=[False, True], poison=[torch.nan, torch.inf])
def test_a_rejected_draft_whose_activations_are_not_finite(layout, graphs, poison):
    model, wanted = perturbed(target(), noise=0), answers()
    unused = min(set(range(3, 64)).difference(*wanted, *PROMPTS))

    class Poisoned(Scripted):
        def propose(self, rows, counts):
            honest = zip(rows, super().propose(rows, counts), strict=True)
            return [[*truth[: len(row.tokens) % 3], unused, unused][: row.index + 1] for row, truth in honest]

    with graphs_on_cpu() if graphs else nullcontext():
        decoder = make(model, Poisoned(wanted), layout=layout, cuda_graphs=graphs)
        model.model.embed_tokens.weight.data[[0, unused]] = poison
        assert_stock(decoder, model=target())

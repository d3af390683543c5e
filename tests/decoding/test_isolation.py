"""A call leaves nothing behind, however it ends, and calls do not disturb each other."""

import copy
import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from batchspec.cache.base import KVCache
from tests.decoding.models import TEXT_VOCAB, build, draft, oracle, perturbed, target, tokenizer, tokens
from tests.decoding.support import PROMPTS, Scripted, answers, assert_stock, every_layout, make


def snapshot(model):
    """Every attribute of every module and config, with containers one level deep and tensors by value."""

    def frozen(value):
        if isinstance(value, torch.Tensor):
            return id(value), value.requires_grad, value.tolist()
        return {key: frozen(item) for key, item in value.items()} if isinstance(value, dict) else id(value)

    return [frozen(vars(part)) for part in (*model.modules(), model.config, model.generation_config)]


@every_layout
def test_models_tokenizer_arguments_and_global_state_are_left_as_found(layout):
    model, words = build(vocab_size=TEXT_VOCAB).train(), copy.deepcopy(tokenizer())
    other, rows = perturbed(model), ["text", [{"role": "user", "content": "hi"}], [3, 4]]
    settings = {"stop_strings": ["ab"], "bad_words_ids": [[5]], "seed": [1, 2, 3], "max_new_tokens": 5}

    def state():
        return (
            *(
                snapshot(model),
                snapshot(other),
                repr(words),
                words.backend_tokenizer.to_str(),
                repr((rows, settings)),
            ),
            *(torch.get_rng_state().tolist(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        )

    before = state()
    decoder = make(model, other, words, layout=layout)
    decoder.generate(rows, **settings)
    updates = decoder.stream(rows, do_sample=True, **settings)
    next(updates)
    assert state() == before
    model(torch.tensor([[3, 4]])).logits.sum().backward()  # no inference tensor has been left in it


@every_layout
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("culprit", [target, draft])
def test_everything_works_after_an_exception_between_two_layers(layout, error, culprit):
    decoder = make(layout=layout)
    for fatal in (0, 4):
        calls = itertools.count()

        def fail(module, args, calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise error("halt")

        with culprit().model.layers[1].register_forward_pre_hook(fail), pytest.raises(error, match="halt"):
            decoder.generate(PROMPTS, max_new_tokens=12)
    assert not torch.is_inference_mode_enabled()
    assert_stock(decoder)
    assert oracle(target(), PROMPTS[:1], max_new_tokens=12) == answers()[:1]


def test_an_interrupt_while_a_model_is_checked_is_not_taken_for_a_refusal():
    def interrupt(module, args):
        raise KeyboardInterrupt

    with target().lm_head.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        make()


class Tracking(Scripted):
    def __init__(self):
        super().__init__(answers())
        self.held = set()

    def propose(self, rows, counts):
        self.held.update(rows)
        return super().propose(rows, counts)

    def release(self, row):
        self.held.discard(row)


@every_layout
@pytest.mark.parametrize("ending", ["close", "drop", "exhaust", "raise"])
def test_a_stream_frees_its_rows_and_its_cache_however_it_ends(layout, ending, monkeypatch):
    drafter, caches, reserve = Tracking(), weakref.WeakSet(), KVCache.reserve
    decoder = make(drafter=drafter, layout=layout)
    monkeypatch.setattr(KVCache, "reserve", lambda self, *args: (caches.add(self), reserve(self, *args)))
    updates = decoder.stream(PROMPTS, max_new_tokens=12)
    next(updates)
    assert drafter.held and caches
    gc.disable()  # memory on a GPU cannot wait for the collector
    try:
        if ending == "close":
            updates.close()
        elif ending == "drop":
            del updates
        elif ending == "exhaust":
            list(updates)
        else:
            with pytest.raises(KeyboardInterrupt):
                updates.throw(KeyboardInterrupt)
        assert not drafter.held and not caches
    finally:
        gc.enable()


@every_layout
@pytest.mark.parametrize("drafter", ["model", "ngram"])
def test_threads_share_a_decoder_and_its_model_with_stock_generate(layout, drafter):
    decoder, wanted = make(drafter=drafter, layout=layout, num_draft_tokens="auto"), answers()
    barrier, calls = threading.Barrier(3, timeout=60), threading.local()

    def meet(module, args):
        """Holds each thread in the middle of its first forwards until the others are in theirs."""
        calls.count = getattr(calls, "count", 0) + 1
        if calls.count <= 5:
            barrier.wait()

    with target().model.layers[1].register_forward_pre_hook(meet), ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(decoder.generate, rows, max_new_tokens=12) for rows in (PROMPTS, PROMPTS[::-1])]
        stock = pool.submit(oracle, target(), PROMPTS[:2], max_new_tokens=12)
        assert [tokens(job.result()) for job in jobs] == [wanted, wanted[::-1]]
        assert stock.result() == wanted[:2]


@pytest.mark.parametrize("on", [True, False])
def test_sdpa_may_not_choose_cudnn_in_an_aligned_forward(on):
    """It plans each new shape at length, and the rectangle's keeps changing."""
    sdpa, seen = torch.backends.cuda, set()
    decoder, before = make(drafter=None, layout="aligned"), sdpa.cudnn_sdp_enabled()

    def look(module, args):
        seen.add((sdpa.cudnn_sdp_enabled(), sdpa.mem_efficient_sdp_enabled(), sdpa.math_sdp_enabled()))

    sdpa.enable_cudnn_sdp(on)
    try:
        with (
            target().model.layers[0].self_attn.register_forward_pre_hook(look),
            ThreadPoolExecutor(2) as pool,
        ):
            list(pool.map(lambda _: decoder.generate(PROMPTS[:2], max_new_tokens=3), range(2)))
        assert seen == {(False, True, True)} and sdpa.cudnn_sdp_enabled() == on
    finally:
        sdpa.enable_cudnn_sdp(before)

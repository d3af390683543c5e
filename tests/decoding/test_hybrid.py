"""Models with convolution or recurrent state, which each row rolls back by its own count."""

import copy
import inspect
import random

import peft
import pytest
import torch
from accelerate import cpu_offload
from transformers import DynamicCache

from batchspec import Decoder, Request, UnsupportedModelError
from tests.decoding.models import HYBRID_FAMILIES, build, draft, oracle, prompts, target, tokens
from tests.decoding.support import (
    PROMPTS,
    Scripted,
    assert_stock,
    every_layout,
    expected,
    forwards,
    left_padded,
    make,
)

QWEN = "qwen3_5_text"
each_kind = pytest.mark.parametrize("family", [QWEN, "lfm2", "mamba2"])


def scripted(model, prompts=PROMPTS, new_tokens=12, right=lambda row: (row.index + len(row.tokens)) % 5):
    return Scripted(expected(model, prompts, max_new_tokens=new_tokens), right)


@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, "ragged") for family in HYBRID_FAMILIES] + [("nemotron_h", "aligned"), ("mamba2", "aligned")],
)
def test_a_family_matches_stock_as_target_and_as_draft(family, layout):
    schedule = "exspec" if layout == "ragged" else "eqspec"
    decoder = make(target(family), draft(family), layout=layout, schedule=schedule)
    results = assert_stock(decoder)
    assert 0 < decoder.stats.draft_acceptance_rate < 1
    assert len({token for result in results for token in result.token_ids}) > 10


@pytest.mark.parametrize(("family", "layout"), [(QWEN, "ragged"), ("lfm2", "aligned")])
def test_a_drafts_state_is_rolled_back_too(family, layout):
    """A stale state would cost only acceptance. A penalty, which drafts ignore, causes rejections."""
    model, settings = target(family), {"max_new_tokens": 12, "repetition_penalty": 3.0}
    decoder, prompt = make(model, model, layout=layout), PROMPTS[3]
    (answer,) = tokens(assert_stock(decoder, [prompt], **settings))
    done = accepted = 0
    while done < len(answer) - 1:
        (guess,) = oracle(model, [prompt + answer[:done]], max_new_tokens=min(3, len(answer) - 1 - done))
        hits = next((i for i, token in enumerate(guess) if token != answer[done + i]), len(guess))
        done, accepted = done + hits + 1, accepted + hits
    assert decoder.stats.num_accepted_draft_tokens == accepted < decoder.stats.num_draft_tokens


@every_layout
def test_rows_join_leave_and_sit_out_in_any_order(layout):
    model, choose = target(QWEN), random.Random(0)
    many = prompts([choose.randint(1, 20) for _ in range(8)])
    drafter = scripted(model, many, right=lambda row: choose.randrange(6))
    decoder = make(model, drafter, layout=layout, batch_size=2, window=4, num_draft_tokens=5)
    for _ in range(2):
        lengths = [choose.randint(1, 12) for _ in many]
        results = decoder.generate([Request(p, max_new_tokens=n) for p, n in zip(many, lengths, strict=True)])
        assert tokens(results) == [answer[:n] for answer, n in zip(drafter.answers, lengths, strict=True)]


@every_layout
def test_a_prompt_that_takes_several_forwards(layout):
    model = target(QWEN, max_position_embeddings=1024)
    assert_stock(make(model, "ngram", layout=layout), prompts((700, 5)), max_new_tokens=4)


@every_layout
def test_a_limit_on_the_time_step_holds_for_the_prompt_alone_as_in_stock(layout):
    model = target("granitemoehybrid", time_step_limit=(0.5, 0.6))
    assert_stock(make(model, scripted(model), layout=layout))


def test_a_rejection_costs_no_second_forward():
    model = target(QWEN)
    decoder = make(model, scripted(model, right=lambda row: row.index % 3), batch_size=5)
    with forwards(model) as seen:
        assert_stock(decoder)
    assert len(seen) == decoder.stats.rounds and 0 < decoder.stats.draft_acceptance_rate < 1


def own_state_bytes(model):
    cache = DynamicCache(config=model.config)
    model.generate(torch.tensor(PROMPTS[1:2]), max_new_tokens=1, **{cache_keyword(model): cache})
    kinds = (
        getattr(layer, name, {}) for layer in cache.layers for name in ("conv_states", "recurrent_states")
    )
    return sum(state.nbytes for states in kinds for state in states.values() if state is not None)


def cache_keyword(model):
    names = inspect.signature(type(model).forward).parameters
    return next(name for name in ("cache", "past_key_values", "cache_params") if name in names)


@each_kind
@pytest.mark.eager
def test_state_takes_at_most_three_times_a_rows_own_and_counts_against_the_budget(family):
    model = target(family)
    pages = 0 if family == "mamba2" else 64 * 2 * 2 * 8 * 4  # one, of one attention layer
    most = 3 * own_state_bytes(model) + pages
    for k in (1, 40):
        decoder = make(model, scripted(model, PROMPTS[:1], 20, lambda row: 18), num_draft_tokens=k)
        decoder.generate(PROMPTS[:1], max_new_tokens=20)
        one = decoder.stats.peak_kv_bytes
        assert pages < one <= most
    decoder = make(model, scripted(model), batch_size=5, kv_budget=3 * one - 1)
    assert_stock(decoder)
    assert decoder.stats.peak_kv_bytes == 2 * one


@pytest.mark.parametrize("lengths", [[2] * 6 + [200], [200] + [2] * 6])
def test_the_budget_holds_when_short_rows_and_a_long_one_take_turns(lengths):
    """The first fill it with states, and the other with pages."""
    model, rows = target(QWEN), prompts(lengths)
    alone = make(model, None)
    alone.generate(prompts([200]), max_new_tokens=2)
    decoder = make(model, None, batch_size=6, kv_budget=(budget := alone.stats.peak_kv_bytes))
    assert_stock(decoder, rows, max_new_tokens=2)
    assert decoder.stats.peak_kv_bytes <= budget


def test_a_seed_gives_the_same_samples_with_any_draft():
    settings = {"do_sample": True, "seed": 3, "max_new_tokens": 10, "num_return_sequences": 2}
    plain = make(target(QWEN), None, batch_size=1).generate(PROMPTS[:3], **settings)
    for drafter in (draft(QWEN), "ngram"):
        assert tokens(make(target(QWEN), drafter).generate(PROMPTS[:3], **settings)) == tokens(plain)


@each_kind
def test_exact_logits_do_not_depend_on_the_batch_or_the_draft(family):
    model = copy.deepcopy(target(family)).bfloat16()
    settings = {"max_new_tokens": 8, "logprobs": True}
    alone = make(model, None, batch_size=1, exact=True).generate(PROMPTS, **settings)
    drafter = Scripted(tokens(alone), lambda row: row.index)
    assert make(model, drafter, exact=True).generate(PROMPTS, **settings) == alone


def test_the_hook_adapters_offloading_and_the_reference_backend():
    model, inputs = build(QWEN), left_padded(PROMPTS)
    config = peft.LoraConfig(r=2, target_modules=["in_proj_qkv", "out_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, config).eval()
    hooked = adapted.generate(**inputs, max_new_tokens=12, custom_generate=make(adapted, backend="reference"))
    assert hooked[:, -12:].tolist() == oracle(adapted, PROMPTS, max_new_tokens=12)
    assert_stock(make(cpu_offload(build(QWEN), execution_device="cpu")), model=target(QWEN))


def test_state_that_cannot_be_rolled_back_is_refused():
    """Half precision could hide a forgotten state from a comparison of logits."""
    wrapped = build(QWEN).bfloat16()
    mixer = wrapped.model.layers[0].linear_attn
    mixer.forward = lambda *args, forward=mixer.forward, **kwargs: forward(*args, **kwargs)
    for model in (build("mamba").bfloat16(), wrapped):
        for models in ((model, None), (target(), model)):
            with pytest.raises(UnsupportedModelError, match=f"{type(model).__name__} .* recurrent"):
                Decoder(*models)


def test_state_that_a_layer_keeps_in_its_module_is_refused():
    model = build("recurrent_gemma", num_hidden_layers=3, lru_width=32).bfloat16()
    with pytest.raises(UnsupportedModelError, match=r"do not each cache|recurrent or other state"):
        Decoder(model)


def test_compilation_is_refused_by_name():
    with pytest.raises(UnsupportedModelError, match=r"compile=True: .*recurrent state"):
        Decoder(target(QWEN), compile=True)


@every_layout
def test_a_common_prefix_is_fed_to_each_row(layout):
    common = prompts([70])[0]
    decoder = make(target(QWEN), layout=layout, batch_size=2)
    assert_stock(decoder, [common, common, [*common, 5]], max_new_tokens=4)
    assert decoder.stats.num_cached_prompt_tokens == 0


def test_a_hybrid_family_without_such_layers_is_like_any_other():
    assert_stock(make(build("granitemoehybrid", layer_types=["attention"] * 2)))

"""Which models are decoded, in which layout, and which are refused."""

import copy
import logging

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM

from batchspec import Decoder, Request, UnsupportedModelError
from tests.decoding.models import (
    ALIGNED_FAMILIES,
    FAMILIES,
    RAGGED_FAMILIES,
    build,
    draft,
    perturbed,
    prompts,
    target,
    tokens,
)
from tests.decoding.support import (
    LAYOUTS,
    MODES,
    PROMPTS,
    Scripted,
    assert_stock,
    every_layout,
    expected,
    forwards,
    make,
    sampled,
)


@pytest.mark.parametrize(
    ("family", "layout"), [(f, "aligned") for f in FAMILIES] + [(f, "ragged") for f in RAGGED_FAMILIES]
)
def test_a_family_matches_stock(family, layout):
    """Each family has one schedule in one layout, and the other in the other."""
    turn = list(FAMILIES).index(family) + LAYOUTS.index(layout)
    schedule, batch_size, k = [("eqspec", 5, 2), ("exspec", 2, 5)][turn % 2]
    options = {"schedule": schedule, "batch_size": batch_size, "num_draft_tokens": k}
    decoder = make(target(family), draft(family), layout=layout, **options)
    results = assert_stock(decoder)
    assert 0 < decoder.stats.draft_acceptance_rate < 1
    assert len({token for result in results for token in result.token_ids}) > 10


@sampled(mode=MODES, batch_size=[1, 2, 3, 4, 16], k=[0, 1, 3, 4, 7, "auto"])
def test_batch_sizes_and_draft_lengths(mode, batch_size, k):
    assert_stock(make(batch_size=batch_size, num_draft_tokens=k, **mode))


@every_layout
def test_the_reference_backend(layout):
    assert_stock(make(target("gpt_oss"), draft("gpt_oss"), layout=layout, backend="reference"))


@pytest.mark.parametrize("family", FAMILIES)
def test_auto_packs_the_rows_wherever_the_family_allows(family):
    decoder = make(target(family), None)
    with forwards(target(family)) as seen:
        decoder.generate(PROMPTS[:3], max_new_tokens=2)
    assert (seen[-1].rows, seen[-1].tokens) == (1 if family in RAGGED_FAMILIES else 3, 3)


@pytest.mark.parametrize("family", ALIGNED_FAMILIES)
def test_ragged_is_refused_where_it_cannot_serve(family):
    with pytest.raises(UnsupportedModelError, match=r'does not support layout="ragged": \w+'):
        Decoder(target(family), layout="ragged")


@every_layout
@pytest.mark.parametrize("attention", ["eager", None])  # the default is SDPA in older releases
def test_the_models_own_attention_decides_whether_logits_are_capped(layout, attention):
    model = target("gemma2", attn_implementation=attention)
    assert_stock(make(model, draft("gemma2"), layout=layout))


@sampled(layout=LAYOUTS, dtype=[torch.float16, torch.bfloat16])
def test_half_precision_picks_tokens_within_rounding_of_the_best(layout, dtype):
    model = copy.deepcopy(target()).to(dtype)
    results = make(model, layout=layout).generate(PROMPTS, max_new_tokens=12)
    model.double()
    for prompt, answer in zip(PROMPTS, tokens(results), strict=True):
        logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
        shortfall = logits.amax(-1) - logits[range(12), answer]
        assert shortfall.max() < 16 * torch.finfo(dtype).eps * logits.std()


@pytest.mark.parametrize("layout", ["auto", "aligned"])
def test_double_precision(layout):
    assert_stock(make(copy.deepcopy(target()).double(), layout=layout))


@pytest.mark.parametrize(
    ("family", "layout"),
    [("gpt2", "aligned"), ("gpt2", "ragged"), ("opt", "aligned"), ("gpt_neo", "auto"), ("mpt", "auto")],
)
def test_a_row_at_the_end_of_the_context_beside_rows_that_draft(family, layout):
    """GPT-2 has no position past its table, and the masks of GPT-Neo and MPT have no column past it."""
    model = target(family, max_position_embeddings=24, max_seq_len=24)
    requests = [Request(prompt, max_length=25) for prompt in prompts((22, 3, 12, 24))]
    wanted = expected(model, [request.prompt for request in requests], max_length=25)
    for drafter in (perturbed(model), Scripted(wanted, lambda row: row.index)):
        decoder = make(model, drafter, layout=layout, batch_size=4, num_draft_tokens=5)
        assert tokens(decoder.generate(requests)) == wanted


def test_packed_rows_draw_no_warning_about_padding(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    transformers.logging.warning_once.cache_clear()
    make(target("gpt2"), None, layout="ragged").generate([[0, 5, 0]], max_new_tokens=2)
    assert "attention_mask" not in caplog.text


def test_an_encoder_decoder_is_refused():
    config = AutoConfig.for_model("t5", vocab_size=64, d_model=16, d_ff=16, d_kv=4, num_layers=1)
    with pytest.raises(UnsupportedModelError, match="encoder-decoder"):
        Decoder(AutoModelForSeq2SeqLM.from_config(config))


def test_a_model_without_a_head_is_refused():
    with pytest.raises(UnsupportedModelError, match="no language modelling head"):
        Decoder(AutoModel.from_config(copy.deepcopy(target().config)))


def test_llama4_is_refused_only_with_temperature_tuning():
    sizes = {"intermediate_size_mlp": 16, "num_local_experts": 2, "no_rope_layers": [1, 0]}
    with pytest.raises(UnsupportedModelError, match="length of the cache"):
        Decoder(build("llama4_text", attn_temperature_tuning=True, **sizes))
    assert_stock(make(build("llama4_text", attn_temperature_tuning=False, attention_chunk_size=4, **sizes)))


def test_a_model_whose_rows_affect_each_other_is_refused():
    model = build()
    model.model.norm.register_forward_hook(lambda module, args, out: out + out.mean((0, 1)))
    with pytest.raises(UnsupportedModelError, match="logits differ"):
        Decoder(model)


def test_a_model_that_treats_a_lone_token_differently_is_refused():
    model = build()
    model.model.norm.register_forward_hook(lambda module, args, out: -out if out.shape[1] == 1 else out)
    with pytest.raises(UnsupportedModelError, match="lone token"):
        Decoder(model)


def test_positions_that_come_from_the_length_of_the_cache_are_refused():
    model = build("bart", decoder_layers=2, decoder_attention_heads=4, decoder_ffn_dim=8).bfloat16()
    with pytest.raises(UnsupportedModelError, match="takes no position_ids"):
        Decoder(model)


def test_a_model_that_fails_its_check_is_refused_with_its_error():
    def short_input_only(module, args):
        if args[0].shape[1] > 3:
            raise IndexError("too long")

    model = build()
    model.model.norm.register_forward_pre_hook(short_input_only)
    with pytest.raises(UnsupportedModelError, match="too long"):
        Decoder(model)


ROPES = {
    "dynamic": {"max_position_embeddings": 24, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "longrope": {
        "rope_parameters": {"rope_type": "longrope", "original_max_position_embeddings": 24}
        | {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    },
}


@sampled(layout=LAYOUTS, rope=ROPES)
def test_rescaling_rope_is_served_up_to_its_threshold_and_refused_past_it(layout, rope):
    model = build(**ROPES[rope])
    decoder = make(model, layout=layout, num_draft_tokens=6)
    assert_stock(decoder, max_length=25)
    with pytest.raises(UnsupportedModelError, match=r"prompt 3: .* position 24, where the model's RoPE"):
        decoder.generate(PROMPTS, max_new_tokens=12)


@every_layout
def test_a_window_that_only_the_stock_cache_applies_is_served_until_it_would_slide(layout):
    """Llama's mask ignores `sliding_window`, but a config that has one makes `generate` drop old keys."""
    decoder = make(target(sliding_window=24), layout=layout)
    assert_stock(decoder, max_length=25)
    with pytest.raises(UnsupportedModelError, match=r"prompt 3: .* position 24, where .* cache slides"):
        decoder.generate(PROMPTS, max_new_tokens=12)


def test_the_rescaled_frequencies_of_the_callers_model_survive_a_call():
    model, ids = build(**ROPES["dynamic"]), torch.tensor(prompts([60]))
    before = model(ids).logits
    make(model).generate(PROMPTS, max_new_tokens=2)
    assert torch.equal(model(ids).logits, before)

"""The target's own int4 copy as its draft, and that no kind of draft changes a sample."""

import copy
import functools
import random

import pytest
import torch

from batchspec import Decoder
from batchspec.drafters.self_draft import why_not_self
from batchspec.engine.draft_length import Plan
from batchspec.model.weights.copy import weight_of
from tests.decoding.models import TEXT_VOCAB, build, draft, prompts, shuffled, target, tokenizer, tokens
from tests.decoding.support import PROMPTS, assert_stock, make

SAMPLED = {"do_sample": True, "temperature": 1.2, "top_k": 20, "seed": 5, "max_new_tokens": 10}


@functools.cache
def on_the_grid(family):
    """A model whose int4 copy is nearly itself, so that a miss is the fault of the draft's cache."""
    model = build(family)
    for matrix in (matrix.data for matrix in map(weight_of, model.modules()) if matrix is not None):
        matrix.copy_((matrix * 12).round().clamp(-8, 7) / 12)
        matrix[:, ::32], matrix[:, 1::32] = -8 / 12, 7 / 12
    return model


@pytest.mark.parametrize(
    ("family", "layout", "in_place"),
    [
        *(("llama", "ragged", True), ("mistral", "ragged", True), ("gpt2", "ragged", True)),
        *(("llama", "aligned", False), ("lfm2", "ragged", False)),
    ],
)
def test_it_is_nearly_always_right_and_in_place_takes_no_cache(family, layout, in_place):
    decoder, plain = (make(on_the_grid(family), drafter, layout=layout) for drafter in ("self", None))
    assert_stock(decoder), assert_stock(plain)
    assert decoder.stats.draft_acceptance_rate > 0.8
    assert (decoder.stats.peak_kv_bytes <= plain.stats.peak_kv_bytes) == in_place


@pytest.mark.parametrize("length", [62, 64, 65])
def test_what_it_writes_in_the_targets_pages_reaches_no_row(length):
    """Rows share prompts and answers on either side of a page's end, and every logit keeps its bits."""
    (stem,) = prompts([length])
    settings = {"max_new_tokens": 8, "logprobs": True}
    alone = make(drafter=None, exact=True, prefix_sharing=False)
    (first,) = alone.generate([stem], **settings)
    rows = [stem, stem, stem + first.token_ids[:3], stem[:-1], stem + first.token_ids, [*stem, 9]]
    decoder = make(drafter="self", exact=True, batch_size=2)
    assert decoder.generate(rows, **settings) == alone.generate(rows, **settings)
    assert decoder.stats.num_cached_prompt_tokens > 4 * length and 0 < decoder.stats.draft_acceptance_rate < 1


def test_it_follows_the_targets_training():
    model = copy.deepcopy(target())
    decoder = make(model, "self")
    model.load_state_dict(on_the_grid("llama").state_dict())
    assert_stock(decoder, model=on_the_grid("llama"))
    assert decoder.stats.draft_acceptance_rate > 0.8


@pytest.mark.parametrize(("asked", "bits"), [("auto", 4), ("int4", 4), ("int8", 8)])
def test_its_format_and_its_cost(asked, bits):
    source = make(drafter="self", draft_quantization=asked)._parts.draft
    layers = source.source.prepare().model.layers
    assert {layer.bits for name, layer in layers.items() if name != "lm_head"} == {bits}
    assert bits / 32 <= source.cost.share < 2.5 * bits / 32


def test_it_is_refused_where_it_cannot_be_faster():
    with torch.device("meta"):
        elsewhere = type(target())(target().config)
    assert "need a CPU" in why_not_self(elsewhere, "auto")
    rounded = copy.deepcopy(target())
    rounded.model.layers[0].mlp.up_proj.bits = 4
    for model, options, reason in [
        (rounded, {}, "already 4-bit"),
        (copy.deepcopy(target()).double(), {}, "no linear layers"),
        (target(), {"draft_quantization": None}, "the target itself"),
    ]:
        with pytest.raises(ValueError, match=f'draft="self" cannot be used: .*{reason}.*"ngram"'):
            Decoder(model, "self", **options)


def plan_at_random(policy, has_model):
    """Gives rows drafts of any length from either source, which rests on no clock."""
    rng = random.Random(0)

    def choose(rows, *_):
        looked_up = [bool(row.offer) and rng.random() < 0.5 for row in rows]
        most = [
            len(r.offer) if own else (r.remaining - 1) * has_model
            for r, own in zip(rows, looked_up, strict=True)
        ]
        return Plan([min(n, rng.randrange(5)) for n in most], looked_up)

    policy.choose, policy.observe = choose, lambda done: None


@pytest.mark.parametrize("k", [3, "auto"])
@pytest.mark.parametrize("kind", ["ngram", "self", "model", "int4", "translated"])
def test_no_draft_changes_a_seeded_sample(kind, k):
    model, near = target(vocab_size=TEXT_VOCAB), draft(vocab_size=TEXT_VOCAB)
    drafter, options = {"model": near, "int4": near}.get(kind, kind), {}
    if kind == "translated":
        drafter, options["draft_tokenizer"] = shuffled(near, tokenizer())
    elif kind == "int4":
        options["draft_quantization"] = "int4"
    decoder = make(model, drafter, tokenizer(), num_draft_tokens=k, **options)
    if k == "auto":
        plan_at_random(decoder._parts.lengths, has_model=kind != "ngram")
    rows, settings = [PROMPTS[1]] * 4 + PROMPTS[2:4], SAMPLED | {"seed": [5, 6, 7, 5, 8, 9]}
    assert tokens(decoder.generate(rows, **settings)) == tokens(make(model, None).generate(rows, **settings))
    assert decoder.stats.num_accepted_draft_tokens

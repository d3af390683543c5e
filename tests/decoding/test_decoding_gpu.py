"""Decoding on CUDA in fp32, against stock `generate` on the same device."""

import copy
import functools
import warnings

import pytest
import torch
from accelerate import dispatch_model

from batchspec import Request
from specdec_kernels.backends import why_unusable
from tests.decoding.models import FAMILIES, RAGGED_FAMILIES, draft, oracle, prompts, target, tokens
from tests.decoding.support import PROMPTS, assert_stock, every_layout, every_mode, left_padded, make

pytestmark = pytest.mark.gpu

SAMPLED = {"do_sample": True, "temperature": 0.9, "top_p": 0.9, "seed": 3, "max_new_tokens": 12}


@functools.cache
def on_gpu(model):
    return copy.deepcopy(model).cuda()


def gpu_decoder(family="llama", **options):
    return make(on_gpu(target(family)), on_gpu(draft(family)), **options)


@every_mode
@pytest.mark.parametrize("backend", ["auto", "cuda", "triton"])
def test_greedy_sampled_and_processed(mode, backend):
    if backend != "auto" and (reason := why_unusable(backend)):
        pytest.skip(reason)
    decoder = gpu_decoder(backend=backend, **mode)
    assert_stock(decoder)
    assert 0 < decoder.stats.draft_acceptance_rate < 1
    assert_stock(decoder, repetition_penalty=1.5, no_repeat_ngram_size=2, min_new_tokens=4, eos_token_id=7)
    # The noise is the same on every device.
    plain = make(drafter=None, layout="aligned", backend="reference")
    assert tokens(decoder.generate(PROMPTS, **SAMPLED)) == tokens(plain.generate(PROMPTS, **SAMPLED))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family):
    for layout in ("aligned", "ragged") if family in RAGGED_FAMILIES else ("auto",):
        assert_stock(gpu_decoder(family, layout=layout))


@every_layout
def test_long_answers_a_chunked_prefill_and_an_automatic_k(layout):
    models = (on_gpu(build(max_position_embeddings=4096)) for build in (target, draft))
    decoder = make(*models, layout=layout, num_draft_tokens="auto")
    assert_stock(decoder, prompts((2200, 5, 70, 300)), max_new_tokens=80)


@every_layout
@pytest.mark.parametrize("kind", ["cpu", "bfloat16", "float16", "ngram", "target on the cpu"])
def test_a_draft_of_another_kind(layout, kind):
    model = target() if kind == "target on the cpu" else on_gpu(target())
    drafter = {"cpu": draft(), "ngram": "ngram", "target on the cpu": on_gpu(draft())}.get(kind)
    drafter = drafter or copy.deepcopy(draft()).to("cuda", getattr(torch, kind))
    decoder, plain = make(model, drafter, layout=layout), make(model, None, layout=layout)
    assert_stock(decoder)
    assert decoder.stats.num_draft_tokens
    settings = SAMPLED | {"eta_cutoff": 0.01}  # its warper holds a tensor
    assert tokens(decoder.generate(PROMPTS, **settings)) == tokens(plain.generate(PROMPTS, **settings))


@every_layout
@pytest.mark.parametrize("second", ["cuda:1", "cpu", "offloaded"])
def test_layers_split_across_devices(layout, second):
    if second == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0"]
    rest = ["model.layers.1", "model.norm", "lm_head"]
    places = dict.fromkeys(first, 0) | dict.fromkeys(rest, 1 if second == "cuda:1" else "cpu")
    # With the CPU as its main device accelerate computes there; otherwise it only keeps the weights there.
    model = dispatch_model(copy.deepcopy(target()), places, main_device="cpu" if second == "cpu" else 0)
    assert_stock(make(model, on_gpu(draft()), layout=layout), model=on_gpu(target()))


@every_layout
def test_the_hook_and_logprobs(layout):
    decoder = gpu_decoder(layout=layout)
    model = decoder.target
    inputs = {name: tensor.cuda() for name, tensor in left_padded(PROMPTS).items()}
    settings = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_scores": True}
    stock = model.generate(**inputs, **settings)
    ours = model.generate(**inputs, **settings, custom_generate=decoder)
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.scores, stock.scores, atol=1e-3, rtol=0)
    found = [result.logprobs for result in decoder.generate(PROMPTS, max_new_tokens=6, logprobs=True)]
    wanted = torch.stack(stock.scores, 1).log_softmax(-1).amax(-1).cpu()
    torch.testing.assert_close(torch.tensor(found), wanted, atol=1e-3, rtol=0)


@every_layout
def test_rows_with_different_settings_share_a_round(layout):
    requests = [Request(PROMPTS[0], **SAMPLED), PROMPTS[1], Request(PROMPTS[2], repetition_penalty=2.0)]
    found = tokens(gpu_decoder(layout=layout).generate(requests, max_new_tokens=12))
    assert found[:1] == tokens(make(drafter=None).generate(requests[:1]))
    assert found[1:2] == oracle(target(), PROMPTS[1:2], max_new_tokens=12)
    assert found[2:] == oracle(target(), PROMPTS[2:3], max_new_tokens=12, repetition_penalty=2.0)


@every_layout
@pytest.mark.parametrize("drafter", ["model", "ngram", None])
def test_a_steady_greedy_round_waits_for_the_device_once(layout, drafter):
    decoder = make(on_gpu(target()), on_gpu(draft()) if drafter == "model" else drafter, layout=layout)
    decoder.generate(PROMPTS[:3], max_new_tokens=60)  # compiles and checks the kernels
    updates = decoder.stream(PROMPTS[:3], max_new_tokens=60)
    while decoder.stats.rounds < 2:
        next(updates)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            while decoder.stats.rounds < 10:
                next(updates)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)]
    assert len(waits) == 8, sorted(set(waits))

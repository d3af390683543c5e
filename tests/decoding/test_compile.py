import copy
import functools

import pytest
import torch
import torch._inductor.config
from torch._dynamo.utils import counters

from batchspec import Decoder, UnsupportedModelError
from tests.decoding.models import build, draft, oracle, prompts, target, tokens
from tests.decoding.support import assert_stock

pytestmark = pytest.mark.eager  # the stand-in cannot record compiled kernels
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def without_inductor(request, monkeypatch):
    """Tracing is the same under any backend, and Inductor takes most of the time. A GPU keeps it."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))


def on(device, model):
    return copy.deepcopy(model).to(device)


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("device", DEVICES)
def test_inductors_kernels_give_stocks_tokens(device):
    """Scalar C++ spares it the trial builds for each instruction set, and the vector headers."""
    model, batch, before = on(device, target()), prompts((3, 9, 1, 70, 6)), graphs()
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "compile_threads": 1}):
        decoder = Decoder(model, "ngram", batch_size=3, num_draft_tokens=3, compile=True)
        assert_stock(decoder, batch)
    assert 1 <= graphs() - before <= 2


@pytest.mark.parametrize("device", DEVICES)
def test_tokens_are_unchanged_with_no_breaks_and_few_compilations(device, without_inductor):
    model, helper = on(device, target()), on(device, draft())
    counters.clear()
    decoder = Decoder(model, helper, batch_size=5, num_draft_tokens=3, compile=True, draft_quantization=None)
    for lengths, new in (((1,), 5), ((3, 9, 1, 40, 6, 2, 17), 20), ((130, 70, 5), 70)):
        batch = prompts(lengths)
        assert tokens(decoder.generate(batch, max_new_tokens=new)) == oracle(model, batch, max_new_tokens=new)
    assert 0 < decoder.stats.draft_acceptance_rate < 1
    sampled = {"do_sample": True, "top_p": 0.9, "seed": 1, "max_new_tokens": 12}
    plain = Decoder(model, None, cuda_graphs=False).generate(batch, **sampled)
    assert tokens(decoder.generate(batch, **sampled)) == tokens(plain)
    assert not counters["graph_break"]
    assert 2 <= graphs() <= 4  # for two models, whatever the rows, tokens and pages


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2"])
def test_families(family, device, without_inductor):
    model, before = on(device, target(family)), graphs()
    decoder = Decoder(model, "ngram", batch_size=3, num_draft_tokens=4, compile=True)
    batch = prompts((3, 9, 1, 70, 6))
    assert tokens(decoder.generate(batch, max_new_tokens=24)) == oracle(model, batch, max_new_tokens=24)
    assert 1 <= graphs() - before <= 4


@pytest.mark.parametrize("device", DEVICES)
def test_interleaved_calls_and_replaced_weights(device, without_inductor):
    model = on(device, target())
    decoder, batch = Decoder(model, None, compile=True), prompts()
    expected = oracle(model, batch, max_new_tokens=8)
    stream = decoder.stream(batch[:1], max_new_tokens=8)
    first = next(stream).token_ids
    assert tokens(decoder.generate(batch, max_new_tokens=8)) == expected
    assert first + [token for update in stream for token in update.token_ids] == expected[0]

    model.load_state_dict(on(device, build(seed=5)).state_dict(), assign=True)
    assert (
        tokens(decoder.generate(batch, max_new_tokens=8))
        == oracle(model, batch, max_new_tokens=8)
        != expected
    )


def test_a_model_that_cannot_be_compiled_is_refused(without_inductor):
    class Breaks(torch.nn.SiLU):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    model = build()
    model.model.layers[0].mlp.act_fn = Breaks()
    with pytest.raises(UnsupportedModelError, match="compile=True"):
        Decoder(model, compile=True)
    with pytest.raises(UnsupportedModelError, match="compile=True"):
        Decoder(target("bloom"), compile=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", [0, 1])
def test_a_hook_that_is_added_or_removed_between_calls(layer, device, without_inductor):
    model, batch = on(device, target()), prompts((3, 9))
    decoder, plain = Decoder(model, None, compile=True), oracle(model, batch, max_new_tokens=8)
    assert tokens(decoder.generate(batch, max_new_tokens=8)) == plain
    with model.model.layers[layer].mlp.register_forward_hook(lambda module, args, out: -9 * out):
        steered = oracle(model, batch, max_new_tokens=8)
        with pytest.warns(UserWarning, match="uncompiled while it has hooks"):
            assert tokens(decoder.generate(batch, max_new_tokens=8)) == steered != plain
    assert tokens(decoder.generate(batch, max_new_tokens=8)) == plain


@pytest.mark.parametrize("device", DEVICES)
def test_rope_that_reads_its_positions_on_the_host(device, without_inductor):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    model, batch = on(device, build(rope_parameters=rope)), prompts((3, 9))
    found = Decoder(model, None, compile=True).generate(batch, max_new_tokens=8)
    assert tokens(found) == oracle(model, batch, max_new_tokens=8)


def test_layers_past_dynamos_limit_of_variants_run_uncompiled(without_inductor):
    with (
        torch._dynamo.config.patch(recompile_limit=1),
        pytest.warns(UserWarning, match="layers run uncompiled"),
    ):
        found = Decoder(target("gemma2"), compile=True).generate(prompts(), max_new_tokens=8)
    assert tokens(found) == oracle(target("gemma2"), prompts(), max_new_tokens=8)

"""On a CPU, a 16-bit layer with a Llama's code runs as one native call, and no bit changes."""

import copy
import functools
import platform

import pytest
import torch
from transformers.models.llama import modeling_llama

from batchspec.model.rewrite import passes
from specdec_kernels.cpu import attention, linear
from specdec_kernels.cpu.layer import WholeLayer
from specdec_kernels.cpu.paths import BEST_PATH, PATHS
from tests.decoding.models import build, prompts
from tests.decoding.support import make

pytestmark = [
    pytest.mark.eager,
    pytest.mark.oldest,
    pytest.mark.skipif(platform.machine() != "x86_64" or not BEST_PATH, reason="torch sums otherwise"),
]
ROWS, SETTINGS = prompts((3, 70, 9)), {"max_new_tokens": 6, "top_logprobs": 64, "eos_token_id": []}


@functools.cache
def model_of(family="llama", dtype=torch.bfloat16, width=64, **settings):
    model = build(family, hidden_size=width, **{"intermediate_size": 96, "head_dim": 32} | settings)
    generator = torch.Generator().manual_seed(0)
    for weight in (weight.data for weight in model.parameters() if weight.dim() == 1):
        weight += torch.randn(weight.shape, generator=generator) / 4
    return model.to(dtype)


@pytest.fixture
def calls(monkeypatch):
    """Whether each call was taken, on a processor where our products always count as the faster."""
    taken, call = [], WholeLayer.__call__

    def counted(*arguments, **keywords):
        taken.append((out := call(*arguments, **keywords)) is not None)
        return out

    monkeypatch.setattr(WholeLayer, "__call__", counted)
    monkeypatch.setattr(linear, "is_faster", lambda rows, weight: True)
    return taken


def own_code(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(passes, "run_layers_whole", lambda *_: None)
        return make(model, "ngram").generate(ROWS, **SETTINGS)


@pytest.mark.parametrize("path", range(BEST_PATH + 1), ids=PATHS[: BEST_PATH + 1])
@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("llama", torch.bfloat16, {"attention_bias": True, "mlp_bias": True, "width": 1120}),
        ("mistral", torch.float16, {"width": 608}),
        ("qwen2", torch.bfloat16, {}),
        ("qwen3", torch.float16, {"head_dim": 96}),
    ],
)
def test_it_has_the_bits_of_the_layers_own_code(family, dtype, settings, path, calls, monkeypatch):
    monkeypatch.setattr(linear, "linear", functools.partial(linear.linear, path=path))
    monkeypatch.setattr(attention, "attend", functools.partial(attention.attend, path=path))
    monkeypatch.setattr(WholeLayer, "__call__", functools.partialmethod(WholeLayer.__call__, path=path))
    expected = own_code(model := model_of(family, dtype, **settings), monkeypatch)
    assert not calls and make(model, "ngram").generate(ROWS, **SETTINGS) == expected
    assert calls and all(calls)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"head_dim": 16}),
        ("llama", {"dtype": torch.float32}),
        ("granite", {"residual_multiplier": 0.9}),
        ("helium", {"head_dim": 32, "width": 128}),  # which rotates pairs
        ("gemma2", {}),
    ],
)
def test_any_other_layer_runs_its_own_code(family, settings, calls):
    make(model_of(family, **settings), None).generate(ROWS, **SETTINGS)
    assert not calls


@pytest.mark.parametrize("kind", ["LlamaDecoderLayer", "LlamaAttention", "LlamaMLP", "LlamaRMSNorm"])
def test_a_class_that_the_caller_has_patched_runs_the_patch(kind, calls, monkeypatch):
    before, forward = own_code(model_of(), monkeypatch), getattr(modeling_llama, kind).forward

    @functools.wraps(forward)
    def halved(*arguments, **keywords):
        out = forward(*arguments, **keywords)
        return (out[0] / 2, None) if isinstance(out, tuple) else out / 2

    monkeypatch.setattr(getattr(modeling_llama, kind), "forward", halved)
    assert make(model_of(), "ngram").generate(ROWS, **SETTINGS) != before and not calls


def test_a_hook_or_a_weight_that_comes_during_a_stream_counts(calls, monkeypatch):
    def stream(model):
        updates = make(model := copy.deepcopy(model), None).stream(ROWS[:1], **SETTINGS)
        first, second = model.model.layers
        next(updates)
        with first.mlp.up_proj.register_forward_hook(lambda module, inputs, out: -out):
            next(updates)
        second.mlp.up_proj.weight.data = second.mlp.up_proj.weight.data.flip(0)
        return list(updates)[-1].result

    found = stream(model_of())
    assert calls[-2:] == [True, False]
    monkeypatch.setattr(passes, "run_layers_whole", lambda *_: None)
    assert found == stream(model_of()) != make(model_of(), None).generate(ROWS[:1], **SETTINGS)[0]

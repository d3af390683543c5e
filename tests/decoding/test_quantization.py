"""The int8 copy of a draft: which way it runs, how well it drafts, and when it is made again."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

from batchspec import Decoder
from batchspec.cache.batch import Inputs, Residuals
from batchspec.decoder import assembly_of
from batchspec.model.forward.native import MostlyNative
from batchspec.model.weights import copy as quantized_copy
from specdec_kernels.cpu import quantized as kernels
from specdec_kernels.ops.stack import Stack
from tests.decoding.models import build, draft, prompts, target, tokens
from tests.decoding.support import PROMPTS, answers, assert_stock, every_layout, every_mode, forwards, make
from tests.images import tiny as images

pytestmark = pytest.mark.eager  # a draft that graphs replay is not quantised
LONG = prompts((70, 5, 130, 20))  # across pages


@pytest.fixture
def calls(monkeypatch):
    """Counts the layers that are quantised, the whole forwards and the single int8 products."""
    counts = dict.fromkeys(("quantize", "stack", "linear"), 0)

    def count(owner, attribute, name):
        function = getattr(owner, attribute)

        def counted(*args, **options):
            counts[name] += 1
            return function(*args, **options)

        monkeypatch.setattr(owner, attribute, counted)

    count(quantized_copy, "quantize", "quantize")
    count(Stack, "__call__", "stack")
    count(kernels, "linear", "linear")

    def taken():
        found = dict(counts)
        counts.update(dict.fromkeys(counts, 0))
        return found

    return taken


def way(calls, decoder, prompts=PROMPTS):
    """How the draft runs in a call, whose output must be the target's."""
    calls()
    assert_stock(decoder, prompts)
    return {name for name, count in calls().items() if count}


def acceptance(decoder):
    return decoder.stats.draft_acceptance_rate


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}, "stack"),
        ("qwen2", {}, "stack"),
        ("qwen3", {}, "stack"),
        ("mistral", {}, "stack"),
        ("phi3", {"partial_rotary_factor": 0.5}, "stack"),
        # These have all of a Llama's parts, under the same names, and compute something else.
        ("llama", {"hidden_act": "gelu"}, "linear"),
        ("granite", {"residual_multiplier": 0.7, "attention_multiplier": 0.3}, "linear"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "linear"),
        ("helium", {}, "linear"),
        ("gemma2", {}, "linear"),
        ("qwen3_moe", {}, "linear"),
        ("lfm2", {}, "linear"),
        ("gpt2", {}, "linear"),
        ("bloom", {}, "linear"),
    ],
)
def test_a_model_that_drafts_for_itself_is_nearly_always_right(calls, family, settings, expected):
    model = build(family, **settings)
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # which start as ones and zeros
            if parameter.dim() == 1:
                parameter += torch.linspace(-0.3, 0.3, len(parameter)).roll(len(name))
    decoder = make(model, model, draft_quantization="int8")
    assert way(calls, decoder, LONG) == {expected}
    assert acceptance(decoder) > 0.7


def test_the_check_reaches_the_end_of_the_context(calls):
    model = build()
    attention = model.model.layers[0].self_attn

    class Fading(type(attention)):
        def forward(self, hidden_states, position_ids, **kwargs):
            out, weights = super().forward(hidden_states, **kwargs)
            return out * (position_ids < 200)[..., None], weights

    attention.__class__ = Fading
    assert way(calls, make(drafter=model)) == {"linear"}


@every_mode
def test_each_mode_has_its_way(calls, mode):
    expected = "stack" if mode["layout"] == "ragged" else "linear"
    assert way(calls, make(**mode, draft_quantization="int8")) == {expected}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_draft(calls, dtype):
    decoder = make(drafter=copy.deepcopy(target()).to(dtype))
    assert way(calls, decoder) == {"stack"}
    assert acceptance(decoder) > 0.7


@every_layout
def test_an_int4_copy_keeps_its_output_layer_at_8_bits(calls, layout):
    decoder = make(drafter=target(), draft_quantization="int4", layout=layout)
    assert way(calls, decoder) == {"stack" if layout == "ragged" else "linear"}
    assert acceptance(decoder) > 0.3
    layers = assembly_of(decoder).draft.source.prepare().model.layers
    assert {name: layer.bits for name, layer in layers.items() if layer.bits != 4} == {"lm_head": 8}


def test_it_can_be_turned_off(calls):
    decoder = make(drafter=copy.deepcopy(target()), draft_quantization=None)
    assert way(calls, decoder) == set() and acceptance(decoder) == 1
    for options in (
        {"num_draft_tokens": 0},
        {"backend": "reference"},
        {"drafter": "ngram"},
        {"drafter": target()},
    ):
        assert_stock(make(**options))
        assert not any(calls().values())


def test_the_reference_serves_when_asked_to(calls):
    decoder = make(drafter=target(), backend="reference", draft_quantization="int8")
    assert way(calls, decoder) == {"stack"}
    assert acceptance(decoder) > 0.7


@every_layout
def test_the_callers_model_is_untouched(layout):
    model = copy.deepcopy(draft())
    before = [dict(vars(module)) for module in model.modules()]
    assert_stock(make(drafter=model, layout=layout))
    assert [vars(module) for module in model.modules()] == before
    assert all(map(torch.equal, model.parameters(), draft().parameters()))


def test_exact_sampling_does_not_depend_on_it():
    settings = {"do_sample": True, "seed": 3, "max_new_tokens": 12}
    found = [
        make(exact=True, draft_quantization=kind).generate(PROMPTS, **settings) for kind in ("int8", None)
    ]
    assert tokens(found[0]) == tokens(found[1])


def train(model, source):
    for parameter, wanted in zip(model.parameters(), source.parameters(), strict=True):
        parameter.grad = parameter.detach() - wanted.detach()
    torch.optim.SGD(model.parameters(), lr=1).step()


def write_through_data(model, source):
    for parameter, wanted in zip(model.parameters(), source.parameters(), strict=True):
        parameter.data.copy_(wanted.data)


def write_in_inference_mode(model, source):
    with torch.inference_mode():
        model.load_state_dict(source.state_dict())


def replace_parameters(model, source):
    model.load_state_dict(copy.deepcopy(source.state_dict()), assign=True)


def replace_modules(model, source):
    model.model, model.lm_head = copy.deepcopy(source.model), copy.deepcopy(source.lm_head)


@every_layout
@pytest.mark.parametrize(
    "update", [train, write_through_data, write_in_inference_mode, replace_parameters, replace_modules]
)
def test_a_draft_that_changes_is_quantised_again(calls, layout, update):
    with torch.inference_mode(update is write_in_inference_mode):
        model = build(seed=5)
    decoder = make(drafter=model, layout=layout)
    assert "quantize" not in way(calls, decoder) and acceptance(decoder) < 0.2
    update(model, target())
    assert "quantize" in way(calls, decoder) and acceptance(decoder) > 0.7
    assert "quantize" not in way(calls, decoder)


def test_only_what_changed_is_quantised_again(calls):
    model = copy.deepcopy(target())
    decoder = make(drafter=model)
    assert calls()["quantize"] == 2 * 7 + 1
    model.model.layers[1].mlp.up_proj.weight.data[5, 7] += 0.01
    assert_stock(decoder)
    assert calls()["quantize"] == 1 and acceptance(decoder) > 0.7
    model.model.norm.weight.data.neg_()
    assert way(calls, decoder) == {"stack", "linear"}  # the check runs both
    assert acceptance(decoder) < 0.2


def test_hooks_run_for_as_long_as_they_are_there(calls):
    model = copy.deepcopy(draft())
    decoder = make(drafter=model)
    with forwards(model) as seen, model.lm_head.register_forward_hook(lambda _, __, out: seen.append(None)):
        assert way(calls, decoder) == {"linear"}
        assert seen.count(None) == len(seen) / 2 > 0
    assert_stock(decoder)
    assert way(calls, decoder) == {"stack"}


def test_an_adapter_counts_until_it_is_switched_off(calls):
    config = peft.LoraConfig(
        r=4, lora_alpha=64, target_modules=["v_proj", "up_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(copy.deepcopy(target()), config)
    decoder = make(drafter=model)
    assert way(calls, decoder) == {"linear"} and acceptance(decoder) < 0.3
    with model.disable_adapter():
        assert way(calls, decoder) == {"linear"} and acceptance(decoder) > 0.7


def test_under_autocast(calls):
    decoder = make(drafter=copy.deepcopy(target()))
    with torch.autocast("cpu", torch.bfloat16):
        decoder.generate(PROMPTS, max_new_tokens=12)
    assert calls()["linear"] and acceptance(decoder) > 0.6


def test_threads_share_one_copy(calls):
    model, barrier = build(seed=5), threading.Barrier(3)
    decoder = make(drafter=model)
    calls(), write_through_data(model, target())

    def answer(_):
        barrier.wait()
        return tokens(decoder.generate(PROMPTS, max_new_tokens=12))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, range(3))) == [answers()] * 3
    assert calls()["quantize"] == 2 * 7 + 1


def test_compiling_is_for_drafts_that_need_it_and_survives_training(calls, monkeypatch):
    graphs, compile_with = [], torch.compile

    def backend(graph, inputs):
        graphs.append("quantized_linear" in graph.code)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda function, **kw: compile_with(function, backend=backend, **kw)
    )
    assert way(calls, make(compile=True)) == {"stack"} and not any(graphs)
    model = build(seed=5, hidden_act="gelu")
    decoder = make(target(hidden_act="gelu"), model, compile=True)
    assert way(calls, decoder) == {"linear"} and any(graphs)
    count = sum(graphs)
    write_through_data(model, decoder.target)
    assert_stock(decoder)
    assert acceptance(decoder) > 0.7 and sum(graphs) == count


def test_what_cannot_be_quantised_is_refused_only_if_that_was_asked_for():
    wide = copy.deepcopy(draft()).double()
    assert_stock(make(drafter=wide))
    with torch.device("meta"):
        elsewhere = type(wide)(wide.config)
    for model, options, message in [
        (wide, {}, "needs linear layers"),
        (elsewhere, {}, "on the CPU, not on meta"),
        (draft(), {"cuda_graphs": True}, "cuda_graphs=True a GPU"),
        (draft(), {"draft_quantization": "int3"}, "draft_quantization must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            Decoder(target(), model, **{"draft_quantization": "int8"} | options)


def test_of_a_vision_language_model_only_the_text_is_quantised_and_native(calls):
    model = images.target("smolvlm")
    decoder = make(model, model, images.processor("smolvlm"), draft_quantization="int8")
    layers = assembly_of(decoder).draft.source.prepare().model.layers
    assert {name.split(".layers.")[0] for name in layers} == {"model.text_model", "lm_head"}
    decoder.generate(images.CHATS, max_new_tokens=6)
    calls(), decoder.generate(images.CHATS, max_new_tokens=6)
    assert {name for name, count in calls().items() if count} == {"stack"}


def test_what_the_native_forward_cannot_take_goes_to_the_models_own_code():
    forward = MostlyNative(lambda _: "native", lambda: lambda _: "own")
    plain = Inputs(ids := torch.zeros(1, 3), ids, None)
    assert forward(plain) == forward(plain._replace(embeddings=ids)) == "native"
    for change in ({"positions": ids[None]}, {"residuals": Residuals(ids, ids)}, {"bidirectional": True}):
        assert forward(plain._replace(**change)) == "own"

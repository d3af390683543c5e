"""Models inside PEFT, accelerate and `torch.compile`, and models that change after the decoder is made."""

import peft
import pytest
import torch
from accelerate import cpu_offload, dispatch_model
from transformers import GenerationConfig

from batchspec import Decoder, UnsupportedModelError
from tests.decoding.models import build, draft, oracle, target, tokens
from tests.decoding.support import (
    LAYOUTS,
    PROMPTS,
    answers,
    assert_stock,
    every_layout,
    left_padded,
    make,
    sampled,
)


def lora():
    modules = ["q_proj", "v_proj", "down_proj"]
    return peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=modules, init_lora_weights=False)


def adapted(model=None):
    torch.manual_seed(0)
    model = peft.get_peft_model(build() if model is None else model, lora())
    model.add_adapter("other", lora())
    return model.eval()


def follows(decoder, model):
    """Asserts that the decoder answers as the model now does, and returns the answers."""
    wanted = oracle(model, PROMPTS[:3], max_new_tokens=8)
    assert tokens(decoder.generate(PROMPTS[:3], max_new_tokens=8)) == wanted
    return repr(wanted)


@every_layout
def test_the_decoder_follows_the_active_adapter(layout):
    model = adapted()
    decoder = make(model, layout=layout)
    seen = {follows(decoder, model)}
    with model.disable_adapter():
        seen.add(follows(decoder, model))
    model.set_adapter("other")
    seen.add(follows(decoder, model))
    assert len(seen) == 3
    assert follows(decoder, model.merge_and_unload()) in seen


def test_an_adapter_that_is_added_to_the_model_later():
    model = build()
    decoder = make(model)
    before = follows(decoder, model)
    torch.manual_seed(0)
    model.add_adapter(lora())
    assert follows(decoder, model) != before


def test_defaults_come_from_the_wrappers_generation_config():
    model = adapted()
    model.generation_config = GenerationConfig(repetition_penalty=3.0, pad_token_id=0)
    found = tokens(make(model).generate(PROMPTS, max_new_tokens=12))
    assert found == oracle(model, PROMPTS, max_new_tokens=12)


def test_the_hook_on_a_peft_model():
    model, inputs = adapted(), left_padded(PROMPTS[:2]) | {"max_new_tokens": 6}
    decoder = make(model)
    assert torch.equal(model.generate(**inputs, custom_generate=decoder), model.generate(**inputs))


@pytest.mark.parametrize(
    ("more", "message"), [({}, "adapter_names"), ({"num_beams": 1, "seed": "x"}, "seed|adapter")]
)
def test_a_refusal_takes_off_the_hooks_that_peft_put_on_for_the_call(more, message):
    model, inputs = adapted(), left_padded(PROMPTS[:2]) | {"max_new_tokens": 6}
    decoder, before = make(model), model.generate(**inputs)
    with pytest.raises((ValueError, TypeError), match=message):
        model.generate(**inputs, **more, custom_generate=decoder, adapter_names=["__base__", "other"])
    assert torch.equal(model.generate(**inputs), before)
    assert torch.equal(model.generate(**inputs, custom_generate=decoder), before)


@pytest.mark.parametrize("role", ["target", "draft", "refused"])
@pytest.mark.parametrize("place", ["", "model.layers.1"])
def test_a_hook_that_finishes_the_model_and_removes_itself(role, place):
    """As compressed-tensors unpacks its weights in the first forward."""
    model = build().train()
    part = model.get_submodule(place)
    weight = model.model.layers[1].mlp.up_proj._parameters.pop("weight")

    def unpack(module, args):
        module.get_submodule("mlp.up_proj" if place else "model.layers.1.mlp.up_proj").weight = weight
        handle.remove()

    handle = part.register_forward_pre_hook(unpack)
    if role == "refused":
        with pytest.raises(UnsupportedModelError), torch.autocast("cpu"):
            make(model, layout="ragged")
    else:
        assert_stock(make(model) if role == "target" else make(drafter=model), model=target())
    assert oracle(model, PROMPTS[:2], max_new_tokens=12) == answers()[:2] and model.training


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_learnt_prompts_are_refused(kind):
    model = peft.get_peft_model(build(), kind(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(UnsupportedModelError, match=kind.__name__):
        Decoder(model)


def test_an_unsupported_adapter_that_is_added_later_is_refused():
    model = adapted()
    decoder, config = make(model), lora()
    config.alora_invocation_tokens = [5, 6]
    model.add_adapter("activated", config)
    model.set_adapter("activated")
    with pytest.raises(UnsupportedModelError, match="LoraConfig"):
        decoder.generate(PROMPTS)


@sampled(layout=LAYOUTS, where=["disk", "cpu"])
def test_offloaded_weights(layout, where, tmp_path):
    if where == "disk":
        kept = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm"]
        places = dict.fromkeys(kept, "cpu") | {"model.layers.1": "disk", "lm_head": "disk"}
        model = dispatch_model(build(), places, main_device="cpu", offload_dir=tmp_path)
    else:
        model = cpu_offload(build(), torch.device("cpu"))
    assert_stock(make(model, layout=layout), model=target())
    assert model.lm_head.weight.is_meta
    ids = torch.tensor(PROMPTS[:1])
    torch.testing.assert_close(model(ids).logits, target()(ids).logits)


def never_compiles(graph, inputs):
    raise AssertionError("the caller's compiled wrapper ran")


@every_layout
def test_compiled_wrappers_are_looked_through(layout):
    in_place = build()
    in_place.compile(backend=never_compiles)
    wrapped = [torch.compile(model, backend=never_compiles) for model in (target(), draft())]
    assert_stock(make(*wrapped, layout=layout), model=target())
    assert_stock(make(in_place, layout=layout), model=target())
    for model in (torch.compile(adapted(), backend=never_compiles), adapted(torch.compile(build()))):
        follows(make(model, layout=layout), adapted())


def test_a_replaced_forward_keeps_the_aligned_layout():
    model = build()
    original = model.forward
    model.forward = lambda *args, **kwargs: original(*args, **kwargs)
    assert_stock(make(model), model=target())
    with pytest.raises(UnsupportedModelError, match="ragged"):
        make(model, layout="ragged")


@pytest.mark.parametrize("layout", ["auto", "aligned"])
def test_a_model_that_is_changed_between_calls(layout):
    model = build()
    decoder = make(model, layout=layout)
    before = follows(decoder, model)
    model.set_attn_implementation("eager")
    assert follows(decoder, model) == before
    model.load_state_dict(build(seed=5).state_dict(), assign=True)
    assert follows(decoder, model) != before
    follows(decoder, model.double())


@every_layout
def test_a_model_in_training_mode_is_decoded_without_dropout_and_stays_in_it(layout):
    model = build("gpt2").train()
    assert_stock(make(model, layout=layout), model=target("gpt2"))
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("layout", ["auto", "aligned"])
def test_under_autocast(layout):
    decoder = make(layout=layout)
    with torch.autocast("cpu", torch.float16):
        follows(decoder, target())
    follows(decoder, target())


@every_layout
def test_another_default_device(layout):
    with torch.device("meta"):
        results = make(layout=layout).generate(PROMPTS, max_new_tokens=12)
    assert tokens(results) == answers()

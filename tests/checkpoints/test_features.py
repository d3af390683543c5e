"""What a packed target is to its caller, and to the decoder's drafts and options."""

import copy
import functools
import pickle

import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from batchspec import Decoder, UnsupportedModelError, loading
from batchspec.decoder import assembly_of
from batchspec.model.forward.native import NativeForward
from batchspec.model.forward.packed import PackedForward
from batchspec.model.weights.packed import PackedTensor
from tests.checkpoints.support import PROMPTS, assert_near, calm, is_native, load, packed
from tests.checkpoints.writers import write_gguf, write_groupwise
from tests.combinations.drafts import eagle3
from tests.combinations.targets import new_folder
from tests.decoding.models import oracle as oracle_of
from tests.decoding.models import prompts, tokens
from tests.decoding.support import Scripted, make
from tests.heads import oracles

pytestmark = pytest.mark.eager
NEW = {"max_new_tokens": 12}


@functools.cache
def saved(kind=Type.Q8_0):
    path = new_folder() / "model.gguf"
    return path, write_gguf(path, calm(), (kind,))


def model_of(path, dtype="float32"):
    return loading.load_model(path, dtype, "cpu")


def acceptance(decoder):
    return decoder.stats.draft_acceptance_rate


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
@pytest.mark.parametrize("options", [{}, {"layout": "aligned"}, {"backend": "reference", "layout": "ragged"}])
def test_each_way_is_near_the_oracle(dtype, options):
    path, oracle = saved()
    decoder = load(path, dtype=dtype, **options)
    assert is_native(decoder) == (options.get("layout") != "aligned")
    assert decoder.target.dtype == (torch.float16 if dtype == "auto" else torch.bfloat16)
    assert_near(decoder, oracle)


@pytest.mark.parametrize(
    ("family", "exact"), [("llama", False), ("llama", True), ("gemma2", True), ("qwen3_moe", True)]
)
def test_no_batch_draft_or_shared_prefix_changes_a_bit(tmp_path, family, exact):
    """The native forward needs no `exact` for that."""
    write_groupwise(tmp_path, calm(family, moe_intermediate_size=32, num_experts_per_tok=2), "awq")
    model, (stem,) = model_of(tmp_path, "float16"), prompts([70])
    rows, settings = [*PROMPTS, [*stem, 5], [*stem, 6, 7]], NEW | {"logprobs": True}
    alone = make(model, None, batch_size=1, prefix_sharing=False, exact=exact).generate(rows, **settings)
    decoder = make(model, Scripted(tokens(alone), lambda row: len(row.tokens) % 4), exact=exact)
    assert decoder.generate(rows, **settings) == alone
    assert decoder.stats.num_cached_prompt_tokens and 0 < acceptance(decoder) < 1


@pytest.mark.parametrize("float_output", [False, True])
def test_a_head_gets_the_hidden_states_of_the_native_forward(tmp_path, monkeypatch, float_output):
    oracle = write_groupwise(tmp_path, calm(), "gptq") if float_output else saved()[1]
    head, seen, call = copy.deepcopy(eagle3(None)), [], NativeForward.__call__
    head.taps = (2, 1)
    decoder = make(model_of(tmp_path if float_output else saved()[0]), head)
    monkeypatch.setattr(NativeForward, "__call__", lambda *given: seen.append(call(*given)) or seen[-1])
    monkeypatch.setattr(PackedForward, "__call__", None)
    decoder.generate(PROMPTS[1:2], **NEW)
    states = oracle(torch.tensor(PROMPTS[1:2]), output_hidden_states=True).hidden_states
    wanted = torch.cat([states[2][0], states[1][0]], 1)
    assert (torch.cat([one.hidden for one in seen])[: len(wanted)] - wanted).norm() < 0.03 * wanted.norm()
    assert decoder.stats.num_draft_tokens


def test_a_packed_draft_is_shared_and_not_copied():
    (path, _), (small, _) = saved(), saved(Type.Q4_0)
    decoder = load(path, small, num_draft_tokens=3)
    assert tokens(decoder.generate(PROMPTS, **NEW)) == tokens(load(path).generate(PROMPTS, **NEW))
    draft = assembly_of(decoder).draft
    prepared, (weight,) = draft.source.prepare(), draft.source.module.lm_head.weight.weights
    assert prepared.model.layers["lm_head"].weight.codes is weight.codes
    assert not isinstance(prepared.native, str) and 0.3 < acceptance(decoder) < 1
    assert 0.5 < draft.cost.share < 0.6


def test_an_8_bit_target_drafts_for_itself_and_a_4_bit_one_is_refused():
    decoder = load(saved()[0], "self", num_draft_tokens=3)
    assert tokens(decoder.generate(PROMPTS, **NEW)) == tokens(load(saved()[0]).generate(PROMPTS, **NEW))
    layers = assembly_of(decoder).draft.source.prepare().model.layers
    assert [layer.bits for layer in layers.values()] == [4] * 14 + [8] and 0.3 < acceptance(decoder) < 1
    with pytest.raises(ValueError, match="already 4-bit"):
        load(saved(Type.Q4_0)[0], "self")
    with pytest.raises(UnsupportedModelError, match='draft="mtp"'):
        load(saved()[0], "mtp")


def test_a_rounded_target_has_the_mtp_layer_of_its_checkpoint(tmp_path):
    folder = oracles.save_with_mtp(tmp_path, "glm4_moe", **oracles.EXPERTS, n_routed_experts=4)
    decoder = make(model := loading.load_model(folder, "auto", "cpu", "int8"), "mtp")
    assert tokens(decoder.generate(PROMPTS, **NEW)) == oracle_of(model, PROMPTS, **NEW)
    assert decoder.stats.num_draft_tokens


def test_an_adapter_loads_onto_a_packed_base(tmp_path):
    oracle = write_groupwise(tmp_path / "base", calm(), "gptq")
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    oracle.name_or_path = str(tmp_path / "base")
    (adapted := peft.get_peft_model(oracle, config)).save_pretrained(tmp_path / "adapter")
    decoder = load(tmp_path / "adapter")
    assert len(packed(decoder.target)) == 14 and not is_native(decoder)
    assert_near(decoder, adapted)


def test_changes_to_the_floats_of_a_packed_target_are_followed(tmp_path):
    oracle = write_groupwise(tmp_path, calm("qwen2"), "gptq")
    decoder = load(tmp_path)
    for model in (oracle, decoder.target):
        for name in ("model.norm.weight", "model.layers.0.self_attn.v_proj.bias", "lm_head.weight"):
            model.get_parameter(name).data[::3] *= -1
    assert_near(decoder, oracle)
    assert is_native(decoder)
    decoder.target.half()
    assert len(packed(decoder.target)) == 14 and decoder.target.dtype == torch.float16
    assert_near(decoder, oracle)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("granite", {"residual_multiplier": 0.95}), ("granite", {"embedding_multiplier": 1.1}), ("helium", {})],
)
def test_a_target_that_is_nearly_a_llama_runs_its_own_code(tmp_path, family, settings):
    calm(family, **settings).save_pretrained(tmp_path)
    assert not is_native(Decoder(loading.load_model(tmp_path, "auto", "cpu", "int4")))


def test_compiling_the_models_own_code(tmp_path, monkeypatch):
    compile_with = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **kw: compile_with(function, backend="eager", **kw)
    )
    oracle = write_groupwise(tmp_path, calm(hidden_act="gelu"), "awq")
    assert_near(load(tmp_path, compile=True), oracle)


def test_a_packed_weight_reads_as_floats_and_refuses_writes(tmp_path):
    path, oracle = saved()
    model, wanted = model_of(path), oracle.lm_head.weight
    weight = model.lm_head.weight
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(weight[3:9, 1], wanted[3:9, 1]) and torch.equal(weight.T + 0, wanted.T)
            with pytest.raises(RuntimeError, match="cannot be changed"):
                weight.mul_(2)
    (other := copy.deepcopy(weight)).data = -wanted.data
    assert torch.equal(other, -wanted)
    assert torch.equal(pickle.loads(pickle.dumps(weight)), wanted)
    assert isinstance(copy.deepcopy(model).lm_head.weight, PackedTensor)
    assert not packed(copy.deepcopy(model).double()) and not packed(copy.deepcopy(model).to("meta"))
    model.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight, wanted)


def test_tied_weights_are_saved_once(tmp_path):
    oracle = write_gguf(path := tmp_path / "tied.gguf", calm(tie_word_embeddings=True), (Type.Q8_0,))
    model_of(path).save_pretrained(tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight, oracle.lm_head.weight)


def test_mistaken_names_say_what_to_give():
    path, oracle = saved()
    with pytest.raises(ValueError, match=r"name its GGUF file, such as .*model\.gguf"):
        load(path.parent)
    with pytest.raises(OSError, match="did you mean ngram"):
        load(path, "ngrams", local_files_only=True)
    with pytest.raises(ValueError, match="nothing to load"):
        loading.load_draft("self", oracle)
    with pytest.raises(TypeError, match="draft_tokenizer must be a tokenizer, not str"):
        Decoder(oracle, oracle, draft_tokenizer="folder")

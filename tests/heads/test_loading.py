"""What loads as which kind of draft, and what is refused before any decoding."""

import copy
import functools
import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Qwen3_5Config, Qwen3_5ForConditionalGeneration

from batchspec import Decoder, UnsupportedModelError, cli, load_draft
from tests.decoding.models import TEXT_VOCAB, VOCAB, build, draft, oracle, target, tokenizer
from tests.heads import oracles
from tests.heads.oracles import DEPTH, EXPERTS, SHORT_PROMPTS, deep_target, edit_config, edit_tensors
from tests.heads.support import decoder_for, recording

GLM = EXPERTS | {"n_routed_experts": 4}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each call gives a new copy of that form's folder."""
    made, writers = {}, {"glm4_moe": functools.partial(oracles.save_with_mtp, family="glm4_moe", **GLM)}

    def copy_of(form):
        if form not in made:
            writers.get(form, getattr(oracles, form))(folder := tmp_path_factory.mktemp(form))
            made[form] = folder  # only now, since a missing oracle skips the test
        return shutil.copytree(made[form], tmp_path_factory.mktemp(form), dirs_exist_ok=True)

    return copy_of


@pytest.fixture(scope="module")
def glm(folders):
    """Its MTP layer may be read from any copy of its folder."""
    return AutoModelForCausalLM.from_pretrained(folders("glm4_moe"))


def load_mtp(model, folder):
    with mock.patch.object(model, "name_or_path", str(folder)):
        return load_draft("mtp", model)


def test_an_ordinary_model_loads_as_one(tmp_path):
    draft().save_pretrained(tmp_path)
    loaded = load_draft(tmp_path, target(), dtype="bfloat16")
    assert type(loaded) is type(draft())
    assert loaded.dtype == torch.bfloat16


@pytest.fixture(scope="module")
def with_text(tmp_path_factory):
    """A target with an MTP layer and a tokenizer, and its answer to "Hello"."""
    folder = oracles.save_with_mtp(tmp_path_factory.mktemp("text"), "glm4_moe", **GLM, vocab_size=TEXT_VOCAB)
    tokenizer().save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    return folder, model, *oracle(model, [tokenizer().encode("Hello")], max_new_tokens=4)


@pytest.mark.parametrize("kind", ["dflash", "mtp"])
def test_the_command_line_takes_a_head(kind, with_text, tmp_path):
    folder, model, answer = with_text
    name = kind if kind == "mtp" else str(oracles.assistant(tmp_path / "head", model).draft)
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "Hello"}))
    flags = f"--target {folder} --draft {name} --input {tmp_path}/in.jsonl --output {tmp_path}/out.jsonl"
    flags += " --raw --max-new-tokens 4 --num-draft-tokens 2 --device cpu"
    with recording([answer], logits=False) as drafted:
        assert cli.main(["generate", *flags.split()]) == 0
    assert drafted
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == tokenizer().decode(answer)


def test_only_the_shards_with_the_mtp_layer_are_opened(folders, glm):
    folder, whole = folders("glm4_moe"), load_draft("mtp", glm).state_dict()
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    shards = {name: f"{'mtp' if '.layers.2.' in name else 'absent'}.safetensors" for name in tensors}
    save_file({name: tensors[name] for name in tensors if ".layers.2." in name}, folder / "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    torch.testing.assert_close(load_mtp(glm, folder).state_dict(), whole, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["zlab", "assistant", "specforge"])
@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"hidden_size": 16}, "hidden size of 32, and the target has 16"),
        ({"num_hidden_layers": 2}, "8 layers, and the target has 2|reads hidden states"),
        ({"vocab_size": 5}, "vocabulary of 64, and the target has 5|mask token 5"),
    ],
)
def test_a_head_for_another_target_is_refused(folders, form, sizes, cause):
    folder, other = folders(form), target(**{"num_hidden_layers": DEPTH} | sizes)
    with pytest.raises(UnsupportedModelError, match=f"made for another target.*({cause})"):
        load_draft(folder, other)
    with pytest.raises(UnsupportedModelError, match=f"made for another target.*({cause})"):
        Decoder(other, load_draft(folder, deep_target()))


@pytest.mark.parametrize(
    ("form", "changes", "cause"),
    [
        ("zlab", {"hidden_norm.weight": None}, r"missing tensors \(hidden_norm.weight\)"),
        ("zlab", {"markov_head.weight": torch.ones(1)}, r"unknown tensors \(markov_head.weight\)"),
        ("assistant", {"encoder.fc.weight": torch.ones(32, 32)}, r"fc.weight is \[32, 32\], not \[32, 64\]"),
        ("specforge", {"midlayer.hidden_norm.weight": None}, "missing tensors.*hidden_norm"),
        ("specforge", {"lm_head.weight": None}, "missing tensors.*lm_head"),
        ("specforge", {"mask_hidden": torch.ones(1)}, "unknown tensors.*mask_hidden"),
        ("specforge", {"d2t": None}, "no d2t"),
        ("specforge", {"d2t": oracles.DRAFT_IDS}, "its d2t does not give"),
        ("glm4_moe", {"model.layers.2.enorm.weight": None}, "missing tensors.*enorm"),
        ("glm4_moe", {"model.layers.2.shared_head.norm.weight": None}, "missing tensors.*norm"),
        ("glm4_moe", {"model.layers.2.self_attn.o_proj.weight": None}, "missing tensors.*o_proj"),
        ("glm4_moe", {"model.layers.2.mlp.gate.weight": torch.ones(1, 1)}, "wrong shape.*mlp.gate"),
        ("glm4_moe", {"model.layers.2.mixer.weight": torch.ones(1)}, "unknown tensors.*mixer"),
    ],
)
def test_a_faulty_tensor_is_refused_by_name(folders, glm, form, changes, cause):
    edit_tensors(folder := folders(form), changes)
    with pytest.raises(UnsupportedModelError, match=cause):
        load_mtp(glm, folder) if form == "glm4_moe" else load_draft(folder, deep_target())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dflash_config": {"other": 1}}, "unknown keys"),
        ({"speculators_model_type": "dspark"}, "'dspark' form"),
        ({"sliding_window": 2}, "shorter than the block"),
    ],
)
def test_a_config_is_refused_before_the_weights_are_read(folders, changes, cause):
    edit_config(folder := folders("assistant"), **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UnsupportedModelError, match=f"cannot be used as a draft: .*{cause}"):
        load_draft(folder, deep_target())


def test_other_trainers_names_for_the_same_tensors(folders):
    """TorchSpec renames three of DFlash's and stores the target's embedding. NeMo prefixes EAGLE-3's."""
    torchspec = {"fc.": "context_proj.", "hidden_norm.": "context_norm.", "norm.": "final_norm."}
    for form, prefixes in (
        ("zlab", torchspec),
        ("specforge", {"midlayer.": "model.layers.0.", "fc.": "model.fc."}),
    ):
        expected = copy.deepcopy(load_draft(folder := folders(form), deep_target()).state_dict())
        changes = (
            {"embed_tokens.weight": deep_target().get_input_embeddings().weight} if form == "zlab" else {}
        )
        for name, tensor in load_file(folder / "model.safetensors").items():
            for ours in filter(name.startswith, prefixes):
                changes |= {name: None, name.replace(ours, prefixes[ours]): tensor.clone()}
        edit_tensors(folder, changes)
        torch.testing.assert_close(load_draft(folder, deep_target()).state_dict(), expected)


@pytest.mark.parametrize("stores", ["nothing", "an output layer", "a reordered one"])
def test_an_eagle3_with_the_whole_vocabulary(folders, stores):
    model, own = deep_target(), torch.randn(VOCAB, 32, generator=torch.Generator().manual_seed(0))
    ids = torch.arange(VOCAB).roll(1 if stores == "a reordered one" else 0)
    keys = {
        "logit_scale": 0.5,
        "eagle_config": {"return_hidden_post_norm": True},
    }  # so `logits` does not norm
    edit_config(folder := folders("specforge"), draft_vocab_size=VOCAB, **keys)
    weight = None if stores == "nothing" else own[ids]
    edit_tensors(folder, {"lm_head.weight": weight, "d2t": ids - torch.arange(VOCAB)})
    logits = load_draft(folder, model).borrowing(model).logits(torch.eye(32))
    torch.testing.assert_close(logits, 0.5 * (model.lm_head.weight if weight is None else own).T)


@pytest.mark.parametrize("stored", [{"per_position": True}, {"mask_token_id": 7}])
def test_a_mask_embedding_for_other_masks_is_refused(folders, stored):
    torch.save(stored | {"embedding": torch.ones(32)}, (folder := folders("assistant")) / "mask_embedding.pt")
    with pytest.raises(UnsupportedModelError, match=next(iter(stored))):
        load_draft(folder, deep_target())


def test_a_float64_target_is_refused(folders, glm):
    model, folder = copy.deepcopy(deep_target()), folders("assistant")
    head = load_draft(folder, model)
    decoder, wide = Decoder(model, head, num_draft_tokens=2), model.double()
    with_mtp = copy.deepcopy(glm).double()
    for attempt in (
        lambda: load_draft(folder, wide),
        lambda: Decoder(wide, head),
        lambda: Decoder(with_mtp, "mtp"),
        lambda: decoder.generate(SHORT_PROMPTS, max_new_tokens=2),
    ):
        with pytest.raises(UnsupportedModelError, match=r"no kernel for torch\.float64"):
            attempt()


def test_an_mtp_layer_with_other_inputs_is_refused(folders):
    edit_config(folder := folders("glm4_moe"), mtp_hidden_states_first=True)
    with pytest.raises(UnsupportedModelError, match="mtp_hidden_states_first"):
        load_draft("mtp", AutoModelForCausalLM.from_pretrained(folder))


def test_an_earlier_eagle_does_not_pass_for_an_ordinary_model(tmp_path):
    build(num_hidden_layers=1).save_pretrained(tmp_path)
    edit_tensors(tmp_path, {"fc.weight": torch.ones(32, 64)})
    with pytest.raises(UnsupportedModelError, match="EAGLE-1 or EAGLE-2"):
        load_draft(tmp_path, target())


def test_a_folder_without_weights_is_refused(folders):
    ((folder := folders("assistant")) / "model.safetensors").unlink()
    with pytest.raises(OSError, match=r"found neither model\.safetensors"):
        load_draft(folder, deep_target())


def test_mtp_needs_a_checkpoint_with_such_a_layer(tmp_path):
    model = copy.deepcopy(target())
    with pytest.raises(UnsupportedModelError, match='draft="mtp": it was not loaded from a checkpoint'):
        Decoder(model, "mtp")
    model.save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match='draft="mtp": its checkpoint has no MTP layer'):
        Decoder(AutoModelForCausalLM.from_pretrained(tmp_path), "mtp")


def test_an_fp8_mtp_layer_gets_its_scales(folders, glm):
    """DeepSeek-V3 is published so. On a CPU transformers turns it into the target's dtype."""
    folder, changes = folders("glm4_moe"), {}
    plain = load_draft("mtp", glm).state_dict()
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith("_proj.weight") and "eh_proj" not in name:
            changes[name] = (64 * weight).to(torch.float8_e4m3fn)
            changes[f"{name}_scale_inv"] = torch.full([size // 8 for size in weight.shape], 1 / 64)
    edit_tensors(folder, changes)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    rounded = load_draft("mtp", AutoModelForCausalLM.from_pretrained(folder)).state_dict()
    torch.testing.assert_close(rounded, plain, rtol=1 / 16, atol=1e-3)


@pytest.mark.eager
def test_mtp_in_a_multimodal_checkpoint(tmp_path):
    """As Qwen3.5 is published. Its text decoder must draft as the same weights do without the wrapper."""
    sizes = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    text = AutoModelForCausalLM.from_pretrained(
        oracles.save_with_mtp(tmp_path / "text", "qwen3_5_text", **sizes)
    )
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    whole = Qwen3_5ForConditionalGeneration(
        Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    )
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path / "whole")
    stored = load_file(tmp_path / "text" / "model.safetensors")
    edit_tensors(tmp_path / "whole", {name: stored[name] for name in stored if name.startswith("mtp.")})
    answers, drafts = oracle(text, SHORT_PROMPTS, max_new_tokens=4), []
    for model in (text, Qwen3_5ForConditionalGeneration.from_pretrained(tmp_path / "whole")):
        with recording(answers) as drafted:
            decoder_for(oracles.Case(model, "mtp", None)).generate(SHORT_PROMPTS, max_new_tokens=4)
        drafts.append(torch.cat([found.logits for found in drafted]))
    torch.testing.assert_close(*drafts)

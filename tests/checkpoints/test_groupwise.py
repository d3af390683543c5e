"""GPTQ, AWQ and compressed-tensors checkpoints, and float ones that are rounded as they load."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchspec import Decoder, loading
from batchspec.checkpoints import tensor_files
from batchspec.checkpoints.groupwise import scheme_of
from batchspec.model.weights import packed as packed_module
from tests.checkpoints.support import (
    assert_near,
    assert_same_weights,
    calm,
    dequantised,
    is_native,
    load,
    packed,
)
from tests.checkpoints.writers import write_groupwise
from tests.decoding.models import tokenizer
from tests.images import tiny as images

pytestmark = [pytest.mark.eager, pytest.mark.oldest]
CT, WIDE = "compressed-tensors", {"hidden_size": 64, "intermediate_size": 96}


def weights_of(folder, quantization=None, **keywords):
    return loading.load_model(folder, "auto", "cpu", quantization, **keywords)


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("gptq", {"symmetric": True}),
        ("gptq", {"shuffled": True}),
        ("gptq", {"bits": 8, "group": 0}),
        ("gptq", {"bits": 2, "group": 64}),  # which leaves a short group
        ("gptq_v2", {}),
        ("awq", {}),
        (CT, {"symmetric": True, "group": 64}),
        (CT, {"shuffled": True}),
        (CT, {"bits": 8, "group": 0, "symmetric": True}),
        (CT, {"bits": 8}),
    ],
)
def test_each_layout_keeps_its_values(tmp_path, monkeypatch, method, options):
    monkeypatch.setattr(packed_module, "_SLICE_VALUES", 32 * 64)
    oracle = write_groupwise(tmp_path, calm(**WIDE), method, **options)
    model = weights_of(tmp_path)
    assert len(packed(model)) == 2 * 7
    assert_same_weights(model, oracle, 0 if options.get("symmetric") else 1e-3)  # offsets keep 11 bits


@pytest.mark.parametrize(
    ("family", "method", "native"),
    [("qwen2", "gptq", True), ("llama", "awq", True), ("gemma2", CT, False), ("qwen3_moe", "gptq", False)],
)
def test_decoding(tmp_path, family, method, native):
    settings = {"tie_word_embeddings": family != "qwen2", "moe_intermediate_size": 32}
    oracle = write_groupwise(tmp_path, calm(family, **WIDE | settings), method, shuffled=method == "gptq")
    decoder = load(tmp_path, exact=True)
    assert is_native(decoder) == native
    assert len(packed(decoder.target)) == (2 * 6 if family == "qwen3_moe" else 2 * 7)
    assert_near(decoder, oracle)


def test_groups_that_no_kernel_takes_are_dequantised_with_a_notice(tmp_path):
    oracle = write_groupwise(tmp_path, calm(), "gptq", group=16, shuffled=True)
    with pytest.warns(UserWarning, match="14 with groups of 16"):
        assert_same_weights(weights_of(tmp_path), oracle)


def test_other_schemes_are_left_to_transformers(tmp_path):
    write_groupwise(tmp_path, calm(), CT)
    plain = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    group = plain["config_groups"]["group_0"]
    assert scheme_of(plain)
    for settings in [
        plain | {"config_groups": {"group_0": group | {"input_activations": {"num_bits": 8}}}},
        plain | {"format": "float-quantized"},
        plain | {"kv_cache_scheme": {"num_bits": 8}},
        plain | {"transform_config": {"config_groups": {"R1": {}}}},
        {"quant_method": "gptq", "bits": 3},
        {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"},
        {"quant_method": "gptq", "bits": 4, "is_marlin_format": True},
        {"quant_method": "awq", "bits": 4, "version": "gemv"},
        {"quant_method": "bitsandbytes"},
    ]:
        assert scheme_of(settings) is None


UP = "model.layers.1.mlp.up_proj."


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(f"{UP}scales"), f"incomplete: it lacks {UP}scales"),
        (lambda tensors: tensors.pop(f"{UP}qweight"), f"incomplete: it lacks {UP}weight"),
        (lambda tensors: tensors.pop("model.norm.weight"), "incomplete: it lacks model.norm.weight"),
        (lambda tensors: tensors[f"{UP}scales"][0, 3].fill_(torch.nan), f"{UP}qweight in .* is damaged"),
        (lambda tensors: tensors[f"{UP}g_idx"][0].fill_(9), "damaged: .*g_idx"),
        (lambda tensors: tensors.update({f"{UP}qweight": tensors[f"{UP}qweight"][:, :8]}), "damaged"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(9, 32)}), "does not fit its config"),
    ],
)
def test_a_damaged_checkpoint(tmp_path, change, message):
    write_groupwise(tmp_path, calm(), "gptq")
    rewrite(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        weights_of(tmp_path)


def test_a_cut_checkpoint(tmp_path):
    write_groupwise(tmp_path, calm(), "awq")
    whole = (path := tmp_path / "model.safetensors").read_bytes()
    for size in (0, 100, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"model\.safetensors is cut short"):
            weights_of(tmp_path)


@pytest.mark.parametrize(
    ("family", "format", "native"),
    [
        ("llama", "int4", True),
        ("phi3", "int8", True),
        ("gpt2", "int4", False),
        ("gemma3_text", "int8", False),
        ("falcon", "int8", False),
        ("mixtral", "int4", False),
        ("qwen3_5_text", "int8", False),
    ],
)
def test_floats_are_rounded(tmp_path, family, format, native):
    source = calm(family, tie_word_embeddings=family in ("llama", "gpt2"))
    source.generation_config.repetition_penalty = 1.0
    source.save_pretrained(tmp_path, max_shard_size=30000)
    tokenizer().save_pretrained(tmp_path)
    model = (decoder := load(tmp_path, quantization=format)).target
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    assert [layer.bits for layer in ends] == [8, 8]
    assert (ends[0].weight is ends[1].weight) == source.config.tie_word_embeddings
    assert {one.bits for one in model.modules() if hasattr(one, "bits") and one not in ends} == {
        int(format[3])
    }
    assert sum(model.get_parameter(name).numel() for name in packed(model)) > 0.5 * model.num_parameters()
    assert model.generation_config.repetition_penalty == 1.0 and is_native(decoder) == native
    assert_same_weights(model, source, 0.13 if format == "int4" else 0.009)
    assert_near(decoder, dequantised(model))


def test_only_one_matrix_of_floats_is_held_at_a_time(tmp_path, monkeypatch):
    calm().save_pretrained(tmp_path)
    read, held = tensor_files.TensorFiles.read, []

    def watched(self, key):
        if (tensor := read(self, key)).dim() == 2:
            assert all(earlier.expired() for earlier in held)
            held.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(tensor_files.TensorFiles, "read", watched)
    weights_of(tmp_path, "int4")
    assert len(held) == 2 * 7 + 2


def test_a_pickled_variant(tmp_path):
    (source := calm()).config.save_pretrained(tmp_path)
    torch.save(source.state_dict(), tmp_path / "pytorch_model.ema.bin")
    assert_same_weights(weights_of(tmp_path, "int8", variant="ema"), source, 0.009)


def test_a_vision_tower_stays_as_it_is(tmp_path):
    images.target("llava").save_pretrained(tmp_path)  # under other names than its modules have
    decoder = load(tmp_path, quantization="int8", tokenizer=images.processor("llava"))
    assert all("language_model" in name or "lm_head" in name for name in packed(decoder.target))
    assert len(packed(decoder.target)) == 2 * 7 + 2 and is_native(decoder)
    floats = Decoder(dequantised(decoder.target), None, images.processor("llava"))
    found, wanted = (one.score([(chat, "ab") for chat in images.CHATS]) for one in (decoder, floats))
    torch.testing.assert_close(
        *([one.logprobs for one in some] for some in (found, wanted)), atol=0.1, rtol=0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "int3"}, "must be one of"),
        ({"device": "meta"}, "is for a CPU.*On a GPU, load a GPTQ"),
        ({"device": None, "device_map": {"model": 0, "lm_head": "cpu"}}, "is for a CPU"),
        ({"dtype": torch.float64}, "cannot go with dtype=float64"),
        ({"quantization_config": {}}, "cannot go with quantization_config"),
    ],
)
def test_what_cannot_be_rounded_costs_no_download(options, message):
    with pytest.raises(ValueError, match=message):
        load("someone/model", local_files_only=True, **{"quantization": "int4"} | options)


def test_on_another_device_transformers_loads_it(tmp_path, monkeypatch):
    write_groupwise(tmp_path, calm(), "gptq")
    with pytest.raises(ValueError, match="is for float checkpoints"):
        weights_of(tmp_path, "int8")
    monkeypatch.setattr(
        loading.models.AutoModelForCausalLM, "from_pretrained", lambda _, **given: given["device_map"]
    )
    assert loading.load_model(tmp_path, "auto", "meta") == torch.device("meta")

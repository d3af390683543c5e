"""GGUF files: each type and architecture, the tokenizer, and files that are cut or damaged."""

import functools
import struct

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import RopeScalingType

from batchspec import loading
from batchspec.checkpoints.gguf_file import read_gguf
from batchspec.checkpoints.names import locate_gguf
from batchspec.model.weights import packed as packed_module
from tests.checkpoints.support import assert_near, assert_same_weights, calm, is_native, load, packed
from tests.checkpoints.writers import write_gguf
from tests.decoding.models import TEXT_VOCAB, tokenizer

pytestmark = [pytest.mark.eager, pytest.mark.oldest]
PACKED = (Type.Q8_0, Type.Q4_0, Type.Q5_0, Type.Q4_K, Type.Q5_K, Type.Q6_K)
NO_WINDOW = {"use_sliding_window": False, "layer_types": None}
weights_of = functools.partial(loading.load_model, dtype="float32", device="cpu")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def test_each_type_keeps_its_values_and_its_size(path, monkeypatch):
    monkeypatch.setattr(packed_module, "_SLICE_VALUES", 48 * 256)  # which cuts through heads
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 70}
    oracle = write_gguf(path, calm(**sizes), PACKED)
    model = weights_of(path)
    assert_same_weights(model, oracle, 1e-6)
    weights = [model.get_parameter(name).weights[0] for name in packed(model)]
    assert len(weights) == 2 * 7 + 2 and len({weight.format for weight in weights}) == len(PACKED)
    assert sum(weight.nbytes for weight in weights) < 1.06 * path.stat().st_size
    assert_near(load(path), oracle)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 16}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", NO_WINDOW),
        ("qwen3", NO_WINDOW | {"head_dim": 16}),
        ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 6}),
        ("qwen3_moe", {"use_sliding_window": False, "moe_intermediate_size": 32, "norm_topk_prob": True}),
        ("mixtral", {"sliding_window": None, "num_local_experts": 4}),
    ],
)
def test_architectures(path, family, settings):
    oracle = write_gguf(path, calm(family, **settings), PACKED[:3])
    decoder = load(path, dtype="float32")
    assert_same_weights(decoder.target, oracle)
    assert is_native(decoder) != hasattr(oracle.config, "num_experts_per_tok")
    matrices = {name for name, weight in oracle.named_parameters() if weight.dim() > 1}
    assert packed(decoder.target) == {name for name in matrices if not name.endswith(".gate.weight")}
    assert_near(decoder, oracle)


def llama3(writer, rotary):
    plain = 10000.0 ** -torch.arange(0, 1, 1 / len(rotary.inv_freq))
    writer.add_tensor("rope_freqs.weight", (plain / rotary.inv_freq).numpy())


def longrope(writer, rotary):
    for name in ("short", "long"):
        factors = np.float32(rotary.config.rope_parameters[f"{name}_factor"])
        writer.add_tensor(f"rope_factors_{name}.weight", factors)
    writer.add_rope_scaling_orig_ctx_len(64)
    writer.add_rope_scaling_attn_factors(rotary.attention_scaling)


def by_factor(writer, rotary):
    writer.add_rope_scaling_type(RopeScalingType(rotary.rope_type))
    writer.add_rope_scaling_factor(4.0)
    writer.add_rope_scaling_orig_ctx_len(64)


@pytest.mark.parametrize(
    ("family", "rope", "add"),
    [
        ("llama", {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}, llama3),
        (
            "phi3",
            {"rope_type": "longrope", "short_factor": [1, 2, 3, 4], "long_factor": [5, 6, 7, 8]},
            longrope,
        ),
        ("qwen3", {"rope_type": "yarn"}, by_factor),
        ("llama", {"rope_type": "linear"}, by_factor),
    ],
)
def test_scaled_positions(path, family, rope, add):
    original = {"original_max_position_embeddings": 64} if rope["rope_type"] != "linear" else {}
    rope = rope | {"rope_theta": 10000.0, "factor": 4.0} | original
    model = calm(family, rope_parameters=rope, max_position_embeddings=256, **original)
    write_gguf(path, model, more=functools.partial(add, rotary=model.model.rotary_emb))
    ours = weights_of(path).model.rotary_emb
    for length in (60, 200):
        inputs = torch.empty(0), torch.arange(length)[None]
        torch.testing.assert_close(ours(*inputs), model.model.rotary_emb(*inputs), atol=1e-4, rtol=0)


def test_another_type_is_dequantised_with_a_notice(path):
    oracle = write_gguf(path, calm(), (Type.Q8_0, Type.Q4_1, Type.F16, Type.BF16))
    with pytest.warns(UserWarning, match=r"dequantised to torch.float32.*: 4 Q4_1$"):
        decoder = load(path, dtype="float32")
    assert_same_weights(decoder.target, oracle)
    assert len(packed(decoder.target)) == 4 and not is_native(decoder)
    assert_near(decoder, oracle)


def test_a_file_of_floats_stays_so_unless_it_is_to_be_rounded(path):
    oracle = write_gguf(path, calm(), (Type.BF16,))
    model = weights_of(path, dtype="auto")
    assert model.dtype == torch.bfloat16 and not packed(model)
    assert_near(load(path, quantization="int8", dtype="float32"), oracle)
    write_gguf(path, oracle)
    with pytest.raises(ValueError, match="is for float checkpoints"):
        load(path, quantization="int4")


def test_the_tokenizer_and_the_ends_of_an_answer_come_from_the_file(path):
    write_gguf(path, calm(vocab_size=TEXT_VOCAB), vocabulary=True, more=lambda one: one.add_eot_token_id(9))
    tokenizer().save_pretrained(path.parent)
    (path.parent / "chat_template.jinja").write_text("another model's")
    decoder, chat = load(path.parent, gguf_file=path.name), [{"role": "user", "content": "Hé, 12?"}]
    ids = tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    by_chat, by_ids = decoder.generate([chat, ids], max_new_tokens=6)
    assert by_chat.token_ids == by_ids.token_ids and by_chat.text is not None
    assert decoder.tokenizer("Hé").input_ids == tokenizer()("Hé").input_ids
    assert decoder.tokenizer.tokenize("a   1") == ["a", "ĠĠĠ", "1"]  # a digit takes no space with it
    assert decoder.target.generation_config.eos_token_id == [2, 9]
    assert loading.local_tokenizer(decoder.target).get_vocab() == decoder.tokenizer.get_vocab()


def test_a_split_file_on_the_hub(tmp_path):
    repository = tmp_path / "models--someone--model"
    (folder := repository / "snapshots" / ("0" * 40) / "q8").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    oracle = write_gguf(folder / "m.gguf", calm(), split_max_tensors=12)
    hub = {"cache_dir": tmp_path, "local_files_only": True}
    assert_same_weights(weights_of("someone/model", gguf_file="q8/m-00001-of-00002.gguf", **hub), oracle)
    assert_same_weights(weights_of("someone/model/q8/m-00002-of-00002.gguf", **hub), oracle)
    (folder / "m-00002-of-00002.gguf").unlink()
    with pytest.raises(FileNotFoundError, match=r"no file .*00002-of-00002"):
        weights_of(folder / "m-00001-of-00002.gguf")


def test_names():
    assert locate_gguf("someone/model") is None
    assert locate_gguf("m.gguf") == (".", "m.gguf")
    assert locate_gguf("someone/model.GGUF", "m.gguf") == ("someone/model.GGUF", "m.gguf")
    with pytest.raises(ValueError, match="cannot name another"):
        locate_gguf("/a/b/m.gguf", "n.gguf")


def test_a_file_that_is_cut_anywhere_says_so(path):
    write_gguf(path, calm(vocab_size=TEXT_VOCAB), vocabulary=True)
    whole = path.read_bytes()
    for size in (*range(4, 6000, 149), len(whole) // 2, len(whole) - 33):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"model\.gguf is cut short"):
            load(path)


def test_a_damaged_header_gives_a_clear_error_or_a_model(path):
    write_gguf(path, calm())
    whole, rng, errors = path.read_bytes(), np.random.default_rng(0), 0
    end = min(tensor.offset for tensor in read_gguf([str(path)])[1].values())
    for place in rng.integers(0, end, 60):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ rng.integers(1, 256)]) + whole[place + 1 :])
        try:
            weights_of(path)
        except ValueError as error:
            assert "model.gguf" in str(error)
            errors += 1
    assert errors > 45


@pytest.mark.parametrize("name", ["blk.1.ffn_up.weight", "output_norm.weight"])
def test_values_that_are_not_finite(path, name):
    write_gguf(path, calm())
    with path.open("r+b") as file:
        file.seek(read_gguf([str(path)])[1][name].offset)
        file.write(b"\xff" * 4)
    with pytest.raises(ValueError, match=f"{name} in .* is damaged"):
        load(path)


def test_what_is_no_model(path):
    with pytest.raises(FileNotFoundError, match="no file"):
        load(path)
    for content, message in [
        (b"version https://git-lfs", "not a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "names no architecture"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load(path)
    write_gguf(path, calm(), more=lambda one: one.add_tensor("blk.0.sinks.weight", np.ones(4, np.float32)))
    with pytest.raises(ValueError, match=r"no place for its tensor blk\.0\.sinks"):
        load(path)

"""Loading by name: options, checkpoints that wrap a text decoder, adapters, and odd configs."""

import copy
import inspect
import json
import re
from unittest import mock

import peft
import pytest
import torch
import transformers
from transformers import ProcessorMixin

from batchspec import Decoder, UnsupportedModelError, cli, loading
from tests.decoding.models import TEXT_VOCAB, build, draft, oracle, target, tokenizer, tokens
from tests.decoding.support import PROMPTS, answers, assert_stock, every_layout, forwards, left_padded, make
from tests.families import sweep

CHAT = [{"role": "user", "content": "hi"}]
# As processors' templates do, it shows nothing of a message that is not a list of parts.
PARTS_ONLY = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}!{% endfor %}"


def assert_briefly(decoder, model=None):
    return assert_stock(decoder, PROMPTS[:2], model, max_new_tokens=6)


def save(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def publish(cache, name, **revisions):
    """Lays models out as the Hub's cache does."""
    repository = cache / f"models--someone--{name}"
    (repository / "refs").mkdir(parents=True)
    for number, (revision, model) in enumerate(revisions.items()):
        (repository / "refs" / revision).write_text(commit := str(number) * 40)
        save(model, repository / "snapshots" / commit)
    return f"someone/{name}"


def test_a_revision_from_a_cache_folder_is_the_targets_alone(tmp_path):
    name = publish(tmp_path, "target", main=build(seed=5), old=target())
    small = publish(tmp_path, "draft", main=draft())
    hub = {"cache_dir": tmp_path, "local_files_only": True, "token": "unused"}
    decoder = Decoder.from_pretrained(name, small, revision="old", device="cpu", num_draft_tokens=2, **hub)
    assert_briefly(decoder, target())
    assert decoder.stats.num_accepted_draft_tokens


def test_the_choice_of_kernels_and_the_device_reach_transformers(tmp_path, monkeypatch):
    name, dense = save(target("qwen3_moe"), tmp_path / "experts"), save(draft(), tmp_path / "dense")
    options = {"attn_implementation": "eager", "experts_implementation": "batched_mm"}
    config = Decoder.from_pretrained(name, dense, device="cpu", **options).target.config
    assert (config._attn_implementation, config._experts_implementation) == tuple(options.values())
    monkeypatch.setattr(transformers.PreTrainedModel, "to", lambda *_: pytest.fail("moved after loading"))
    load = mock.Mock(wraps=transformers.AutoModelForCausalLM.from_pretrained)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load)
    loading.load_model(dense, "auto", "cpu")
    assert load.call_args.kwargs["device_map"] == torch.device("cpu")


def test_a_subfolder_and_a_variant_are_the_targets_alone(tmp_path):
    root = save(build(seed=5), tmp_path)
    target().save_pretrained(root / "step-9", variant="ema")  # with no tokenizer of its own
    options = {
        "subfolder": "step-9",
        "variant": "ema",
        "device_map": {"": "cpu"},
        "torch_dtype": torch.float32,
    }
    decoder = Decoder.from_pretrained(root, root, batch_size=2, **options)
    assert_briefly(decoder, target())
    assert decoder.tokenizer.get_vocab() == tokenizer().get_vocab()
    tokenizer().save_pretrained(root / "step-9")
    (root / "step-9" / "chat_template.jinja").write_text("{{ messages[0].content }}?")
    assert loading.load_tokenizer(root, subfolder="step-9").apply_chat_template(CHAT, tokenize=False) == "hi?"


def test_other_keywords_reach_transformers_and_a_draft_gets_only_those_for_the_hub(tmp_path, monkeypatch):
    load = mock.Mock(side_effect=[target(), draft()])
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load)
    own = {"quantization_config": object(), "device_map": "auto", "max_memory": {"cpu": "1GiB"}}
    own["config"], both = target().config, {"force_download": True}
    Decoder.from_pretrained(save(target(), tmp_path), tmp_path, torch_dtype="float32", **own, **both)
    first, second = (call.kwargs for call in load.call_args_list)
    assert (own | both | {"dtype": "float32"}).items() <= first.items()
    assert (both | {"dtype": "float32", "device_map": torch.device("cpu")}).items() <= second.items()
    assert second.keys() & own.keys() == {"device_map"}


def test_every_loading_keyword_of_transformers_is_known():
    function = transformers.PreTrainedModel.from_pretrained
    named = [p.name for p in inspect.signature(function).parameters.values() if p.kind == p.KEYWORD_ONLY]
    popped = re.findall(r'= \(?kwargs.pop\("([a-z]\w+)"', inspect.getsource(function))
    assert "device_map" in popped
    # The first cannot go with a name, and the second asks for a tuple in place of the model.
    assert {*named, *popped} - {*loading.KEYWORDS} == {"state_dict", "output_loading_info", "dtype"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batchsize": 2}, TypeError, "'batchsize' .* did you mean batch_size"),
        ({"devicemap": "auto"}, TypeError, "did you mean device_map"),
        ({"rope_theta": 1.0}, TypeError, "pass config="),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"dtype": "fp16"}, ValueError, "dtype"),
        ({"device": "cpu", "device_map": "auto"}, ValueError, "only one"),
    ],
)
def test_a_bad_option_costs_no_download(options, error, message, monkeypatch):
    monkeypatch.setattr(loading.source, "cached_file", lambda *_, **__: pytest.fail("it looked for a file"))
    with pytest.raises(error, match=message):
        Decoder.from_pretrained("someone/model", local_files_only=True, **options)


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        *[(name, "an encoder-decoder model") for name in ("t5", "whisper")],
        ("vit", "no causal language model"),
    ],
)
def test_a_model_of_another_kind_is_refused_by_its_config_alone(family, reason, tmp_path, capsys):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match=reason):
        Decoder.from_pretrained(tmp_path)
    assert cli.main(["check", "--target", str(tmp_path)]) == 2
    assert reason in capsys.readouterr().err


def test_an_encoder_decoder_draft_is_refused_before_the_target_is_loaded(tmp_path):
    target().config.save_pretrained(tmp_path / "target")
    transformers.T5Config().save_pretrained(tmp_path / "draft")
    with pytest.raises(UnsupportedModelError, match="draft is not supported: it is an encoder-decoder model"):
        Decoder.from_pretrained(tmp_path / "target", tmp_path / "draft")


def test_code_in_a_checkpoint_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    folder = save(target(), tmp_path / "model")
    (folder / "own.py").write_text(
        "import transformers\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked on the terminal"))
    with pytest.raises(ValueError, match="trust_remote_code"):
        Decoder.from_pretrained(folder, device="cpu")
    assert not (tmp_path / "modules").exists()
    decoder = Decoder.from_pretrained(folder, device="cpu", trust_remote_code=True)
    assert type(decoder.target).__name__ == "Own"
    assert_briefly(decoder, target())


@pytest.mark.parametrize("family", ["mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"])
def test_a_checkpoint_that_wraps_a_text_decoder(family, tmp_path):
    model = sweep.build(family, wrapped=True)
    decoder = Decoder.from_pretrained(save(model, tmp_path), "ngram", device="cpu", layout="ragged")
    assert_briefly(decoder, model)
    inputs = left_padded(PROMPTS[:2]) | {"max_new_tokens": 4}
    kinds = {"gemma3": "token_type_ids", "mistral3": None}.get(family, "mm_token_type_ids")
    inputs |= {kinds: torch.zeros_like(inputs["input_ids"])} if kinds else {}
    hooked = model.generate(**inputs, custom_generate=Decoder(model, "ngram", layout="aligned"))
    assert torch.equal(hooked, model.generate(**inputs))


def test_a_processor_serves_as_the_tokenizer():
    class Processor(ProcessorMixin):
        def __init__(self, tokenizer, chat_template):
            super().__init__(tokenizer, chat_template=chat_template)

    model, before = target(vocab_size=TEXT_VOCAB), tokenizer().chat_template
    decoder = make(model, None, Processor(tokenizer(), PARTS_ONLY))
    ids = [tokenizer()("hi")["input_ids"], tokenizer()("hi!", add_special_tokens=False)["input_ids"]]
    results = decoder.generate(["hi", CHAT], max_new_tokens=6)
    assert tokens(results) == oracle(model, ids, max_new_tokens=6)
    assert results[0].text and tokenizer().chat_template == before


def test_a_template_that_only_a_processor_would_read(tmp_path):
    tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_ONLY}))
    assert loading.load_tokenizer(tmp_path).apply_chat_template(CHAT, tokenize=False) == "hi!"


def test_an_adapter_loads_with_its_base_model_and_that_models_tokenizer(tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(target()), config).eval()
    config.base_model_name_or_path = str(save(target(), tmp_path / "base"))
    adapted.save_pretrained(tmp_path / "adapter")
    decoder = Decoder.from_pretrained(tmp_path, tmp_path / "base", subfolder="adapter", device="cpu")
    assert tokens(assert_briefly(decoder, adapted)) != [row[:6] for row in answers()[:2]]
    assert decoder.tokenizer.get_vocab() == tokenizer().get_vocab()

    save(build(num_hidden_layers=1), tmp_path / "base")
    with pytest.raises(ValueError, match="does not fit"):
        Decoder.from_pretrained(tmp_path / "adapter", device="cpu")


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_unified"])
def test_gemma4_with_shared_keys_gets_the_ragged_layout(family):
    model = sweep.build(family)
    decoder = make(model, "ngram")
    with forwards(model) as seen:
        assert_briefly(decoder)
    assert model.config.get_text_config().num_kv_shared_layers and {forward.rows for forward in seen} == {1}


@every_layout
def test_router_logits_in_the_config_do_not_stop_a_decode(layout):
    model = build("qwen3_moe", output_router_logits=True)
    assert_briefly(make(model, None, layout=layout), target("qwen3_moe"))
    assert model.config.output_router_logits


class Int8Linear(torch.nn.Module):
    """As in bitsandbytes: inputs are rounded to 8 bits, but for the columns in which any token is large."""

    def __init__(self, linear):
        super().__init__()
        self.scale = linear.weight.detach().abs().max() / 127
        self.weight = torch.nn.Parameter((linear.weight / self.scale).round().to(torch.int8), False)

    def forward(self, x):
        step = x.abs().amax(-1, keepdim=True) / 127
        large = (x.abs() > 2).flatten(0, -2).any(0)
        return torch.where(large, x, (x / step).round() * step) @ (self.weight * self.scale).T


def assert_within_rounding_of_the_best(decoder):
    found = tokens(decoder.generate(PROMPTS[:3], max_new_tokens=8))
    for prompt, answer in zip(PROMPTS[:3], found, strict=True):
        logits = decoder.target(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
        assert (logits.amax(-1) - logits[range(8), answer]).max() < 0.1 * logits.std()


@every_layout
def test_int8_layers_are_allowed_their_own_rounding(layout):
    model = build()
    for layer in model.model.layers:
        layer.mlp.up_proj = Int8Linear(layer.mlp.up_proj)
    assert_within_rounding_of_the_best(make(model, layout=layout))


@every_layout
@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_bitsandbytes_int8(layout, threshold, tmp_path):
    """Without outlier columns, a token's rounding does not depend on the others."""
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=threshold)
    options = {"quantization_config": config, "device_map": "cpu", "layout": layout, "num_draft_tokens": 3}
    decoder = Decoder.from_pretrained(save(target("qwen2"), tmp_path), draft(), **options)
    (assert_within_rounding_of_the_best if threshold else assert_stock)(decoder)

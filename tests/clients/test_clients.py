"""Other projects, unchanged, get stock's output through the hook. `make test-clients` runs them."""

import copy
import functools
import json
from importlib.resources import files

import lm_eval
import outlines
import pytest
import torch
import transformers
import xgrammar
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from batchspec import Decoder
from tests.decoding.models import oracle, target
from tests.decoding.support import every_layout, make

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "Ann is 31. As JSON:",
    "The capital of France is",
    "Here is a record of a very old dog called Rex:\n",
]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer", "maximum": 99}},
    "required": ["name", "age"],
}


@functools.cache
def loaded():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")


def own_draft(layout):
    model, words = loaded()
    return Decoder(model, model, words, layout=layout, batch_size=2, num_draft_tokens=2)


@every_layout
def test_lm_evaluation_harness(layout, tmp_path):
    rows = [("1, 2, 3,", " 4"), ("The capital of France is", " Paris"), ("a b c d e f g h", " i")]
    rows += [("Monday, Tuesday,", " Wednesday"), ("Two and two make", " five")]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"q": q, "a": a}) + "\n" for q, a in rows))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "q",
        "doc_to_target": "a",
        "generation_kwargs": {"until": [",", "."], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    decoder, runs = own_draft(layout), []
    for hook in ({"custom_generate": decoder}, None):
        found = lm_eval.simple_evaluate(
            HFLM(decoder.target, tokenizer=copy.deepcopy(decoder.tokenizer), batch_size=3),
            tasks=[copy.deepcopy(task)],
            gen_kwargs=hook,
            task_manager=TaskManager(include_defaults=False),
        )
        runs.append((found["results"], [sample["resps"] for sample in found["samples"]["local"]]))
    assert runs[0] == runs[1]
    assert 0 < runs[0][0]["local"]["exact_match,none"] < 1
    assert decoder.stats.num_accepted_draft_tokens


@every_layout
def test_xgrammar(layout):
    decoder, (model, words) = own_draft(layout), loaded()
    info = xgrammar.TokenizerInfo.from_huggingface(words, vocab_size=model.config.vocab_size)
    grammar = xgrammar.GrammarCompiler(info).compile_json_schema(SCHEMA, any_whitespace=False)
    inputs = words(TEXTS, padding=True, return_tensors="pt")
    ours, stock = (
        model.generate(
            **inputs,
            **hook,
            max_new_tokens=24,
            logits_processor=[xgrammar.contrib.hf.LogitsProcessor(grammar)],
        )
        for hook in ({"custom_generate": decoder}, {})
    )
    assert torch.equal(ours, stock)
    assert json.loads(words.decode(ours[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))["age"]


@every_layout
def test_outlines(layout):
    decoder, (model, words) = own_draft(layout), loaded()
    wrapped = outlines.from_transformers(model, copy.deepcopy(words))
    generator = outlines.Generator(wrapped, outlines.types.Regex(r" ([A-Z][a-z]{2,6}|[0-9]{2}( [0-9]{2})?)"))
    ours = generator.batch(TEXTS, max_new_tokens=10, custom_generate=decoder)
    assert ours == generator.batch(TEXTS, max_new_tokens=10)
    assert ours[1].startswith(" Paris") and decoder.stats.rounds


@pytest.mark.parametrize("file", ["mistral_instruct_tokenizer_241114.model.v7", "tekken_240911.json"])
def test_mistrals_own_tokenizers(file):
    words = transformers.MistralCommonBackend(str(files("mistral_common") / "data" / file))
    model = target(vocab_size=len(words))
    decoder, chat = make(model, None, words), [{"role": "user", "content": "Name a colour."}]
    begun = [*chat, {"role": "assistant", "content": "It is"}]
    ids = [
        words.apply_chat_template(chat, return_dict=False),
        words.apply_chat_template(begun, continue_final_message=True, return_dict=False),
    ]
    results = decoder.generate([chat, begun], max_new_tokens=6, stop_strings="never")
    assert [result.token_ids for result in results] == oracle(model, ids, max_new_tokens=6)
    before, whole = words.decode([ids[1], ids[1] + results[1].token_ids], skip_special_tokens=True)
    assert before + results[1].text == whole

    call = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    used = [*chat, {"role": "assistant", "content": None, "tool_calls": [call]}]
    used.append({"role": "tool", "tool_call_id": "abcdefghi", "name": "add", "content": "3"})
    (result,) = decoder.generate([used], max_new_tokens=1)
    assert result.num_prompt_tokens == len(words.apply_chat_template(used, return_dict=False))

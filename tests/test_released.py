"""Programs written against the releases d5c2c7d and 7460226. Later ones may add here, and change nothing."""

import copy
import dataclasses
import inspect
import json
import re
from types import SimpleNamespace

import pytest
import torch
from transformers import DynamicCache

import batchspec
import specdec_kernels
from batchspec import compare
from batchspec.cli import main
from batchspec.ray import Generate
from specdec_kernels import compat
from tests import tiny_chat
from tests.decoding.models import oracle, tokens
from tests.heads import oracles

ROWS = [[5, 6, 7], [8]]
# Names before the star may be passed by position.
SIGNATURES = {
    batchspec.Decoder: "target draft=None tokenizer=None schedule='exspec' layout='auto' batch_size=8 "
    "window=None num_draft_tokens='auto' backend='auto' exact=False compile=False "
    "* sort_by_length=False kv_budget=None",
    batchspec.Decoder.from_pretrained: "target draft=None * dtype='auto' device=None",
    batchspec.Decoder.generate: "self prompts *",
    batchspec.Decoder.stream: "self prompts *",
    batchspec.Request: "prompt *",
    batchspec.Result: "token_ids text finish_reason num_prompt_tokens logprobs=None *",
    batchspec.Update: "index sample token_ids text result *",
    batchspec.realign_cache: "cache keep backend='auto' *",
    compare.compare: "decoder prompts max_new_tokens repeats=1 *",
    compare.plain_generate: "model prompts batch_size max_new_tokens *",
    compare.match: "expected actual *",
    compare.first_difference: "expected actual *",
    Generate: "target draft=None * prompt_field=None raw=False",
    main: "argv=None *",
    specdec_kernels.accept: "logits draft backend='auto' *",
    specdec_kernels.available_backends: "*",
    specdec_kernels.gather_rows: "kv index backend='auto' *",
    specdec_kernels.linear: "x weight bias=None backend='auto' *",
    specdec_kernels.ragged_attention: "query key value key_pages value_pages batch backend='auto' "
    "* scale=None window=None softcap=None sinks=None",
    specdec_kernels.RaggedBatch: "table num_tokens most_new_tokens num_pages *",
    specdec_kernels.RaggedBatch.plan: "num_cached num_new pages device='cpu' *",
    specdec_kernels.realign: "kv keep backend='auto' * width=None start=None",
    specdec_kernels.rebuild: "input_ids keep pad_token_id backend='auto' * width=None",
    compat.install: "*",
    compat.pad_sequences_for_alignment_fixed: "generated_ids accepted_tokens matched_tokens "
    "tokenizer device *",
    compat.realign_kv_cache: "model past_key_values original_content_lengths new_padding_lengths "
    "old_padding_lengths accepted_token_lengths *",
    compat.lazy_align_sequences_and_kv_cache: "sequences individual_kv_caches pad_token_id device *",
}
HUB = "revision=None token=None cache_dir=None local_files_only=False trust_remote_code=False"
HUB += " attn_implementation=None"
ADDED_BY_7460226 = {
    batchspec.Decoder: "target * cuda_graphs='auto' draft_quantization='auto' prefix_sharing=True",
    batchspec.Decoder.from_pretrained: f"target * {HUB} experts_implementation=None",
    batchspec.Decoder.generate: "self prompts * progress=False",
    batchspec.Decoder.stream: "self prompts * progress=False",
    batchspec.Decoder.engine: "self *",
    batchspec.Decoder.release_memory: "self *",
    batchspec.Engine.add: "self prompt *",
    batchspec.Engine.step: "self *",
    batchspec.Engine.abort: "self index *",
    batchspec.Engine.reset_prefix_cache: "self *",
    batchspec.Engine.close: "self *",
    batchspec.Result: "token_ids text finish_reason num_prompt_tokens logprobs=None top_logprobs=None "
    "prompt_logprobs=None error=None *",
    batchspec.load_draft: f"name target * dtype='auto' {HUB}",
    compare.compare: "decoder prompts max_new_tokens * temperature=0.0",
    Generate: "target * template=None system=None",
    specdec_kernels.gumbel_argmax: "scores keys greedy backend='auto' *",
}
STATS = "rounds num_grouped_rounds num_generated_tokens num_drafts num_draft_tokens num_accepted_draft_tokens"
STATS += " kv_bytes_moved peak_kv_bytes seconds stage_seconds"
RATES = "draft_acceptance_rate mean_acceptance_length grouping_rate"


@pytest.mark.parametrize(
    ("function", "signature"),
    [
        pytest.param(*pair, id=pair[0].__qualname__)
        for pair in (*SIGNATURES.items(), *ADDED_BY_7460226.items())
    ],
)
def test_names_order_and_defaults(function, signature):
    positional, keywords = (part.split() for part in signature.split("*"))
    given = [p for p in inspect.signature(function).parameters.values() if p.kind != p.VAR_KEYWORD]
    spelt = {p.name + ("" if p.default is p.empty else f"={p.default!r}"): p for p in given}
    assert list(spelt)[: len(positional)] == positional
    assert all(spelt[name].kind == spelt[name].POSITIONAL_OR_KEYWORD for name in positional)
    assert set(keywords) <= set(spelt)
    assert all(p.default is not p.empty for p in given[len(positional) :])


def test_a_decoder_made_by_position_and_all_that_it_returns():
    model, words = tiny_chat.model(), tiny_chat.tokenizer()
    decoder = batchspec.Decoder(model, model, words, "eqspec", "aligned", 2, 2, 3, "cpu", False, False)
    assert (decoder.target, decoder.tokenizer, decoder.batch_size) == (model, words, 2)
    assert decoder.stats == batchspec.Stats()
    request = batchspec.Request(ROWS[1], logprobs=True)
    assert (request.prompt, request.settings) == (ROWS[1], {"logprobs": True})

    first, second = decoder.generate([ROWS[0], request], max_new_tokens=5)
    wanted = oracle(model, ROWS, max_new_tokens=5)
    assert first == batchspec.Result(wanted[0], words.decode(wanted[0]), "length", 3, None)
    assert (second.token_ids, len(second.logprobs)) == (wanted[1], 5)
    stats = decoder.stats
    assert [field.name for field in dataclasses.fields(stats)][:10] == STATS.split()
    assert all(stats.to_dict()[name] == getattr(stats, name) for name in f"{STATS} {RATES}".split())
    assert set(stats.stage_seconds) >= {"prefill", "draft", "verify", "realign"}
    assert (stats.rounds, stats.num_generated_tokens, stats.draft_acceptance_rate) == (2, 10, 1)

    updates = decoder.stream(iter(ROWS[:1]), max_new_tokens=5)
    early, last = updates
    assert (early.index, early.sample, early.token_ids, early.result) == (0, 0, wanted[0][:4], None)
    assert (early.text + last.text, last.result) == (first.text, first)
    updates.close()

    ids = torch.tensor(ROWS[:1])
    assert model.generate(ids, max_new_tokens=5, custom_generate=decoder)[0, 3:].tolist() == wanted[0]


def test_a_drafter_by_its_methods_alone():
    class Own:
        def __init__(self):
            self.heard = []

        def propose(self, rows, counts):
            self.heard += [(row.index, row.num_prompt_tokens, list(row.tokens), hash(row)) for row in rows]
            return [[1] * count for count in counts]

        def observe(self, row, num_accepted):
            self.heard.append(num_accepted)

        def release(self, row):
            self.heard.append(hash(row))

    own, model = Own(), tiny_chat.model()
    assert isinstance(own, batchspec.Drafter)
    (result,) = batchspec.Decoder(model, own, num_draft_tokens=1).generate(ROWS[:1], max_new_tokens=2)
    assert [result.token_ids] == oracle(model, ROWS[:1], max_new_tokens=2)
    assert own.heard == [(0, 3, ROWS[0], own.heard[-1]), 0, own.heard[-1]]


def test_loading_comparing_and_realigning(tmp_path):
    name = tiny_chat.save(tmp_path)
    options = {"sort_by_length": True, "kv_budget": 2**20, "tokenizer": tiny_chat.tokenizer()}
    decoder = batchspec.Decoder.from_pretrained(name, "ngram", dtype=torch.float32, device="cpu", **options)
    found = compare.compare(decoder, ROWS, 3, 1)
    assert isinstance(found, compare.Comparison)
    assert (found.batch_size, found.max_new_tokens, found.repeats, found.mismatches) == (8, 3, 1, [])
    assert (found.exact_match, found.partial_match, len(found.texts)) == (1, 1, 2)
    assert found.speedup == found.tokens_per_second / found.plain_tokens_per_second
    assert found.stats["rounds"] and "exact match" in found.report() and "speedup" in found.to_json()
    assert compare.Mismatch(0, 1, 2, 3, None).batchspec_token == 3

    cache = DynamicCache()
    cache.update(torch.ones(2, 1, 3, 2), torch.ones(2, 1, 3, 2), 0)
    same, mask, positions = batchspec.realign_cache(cache, torch.tensor([[1, 0, 0], [1, 0, 1]]), "cpu")
    assert (same is cache, mask.tolist(), positions.tolist()) == (True, [[0, 1], [1, 1]], [[0, 0], [0, 1]])
    assert issubclass(batchspec.UnsupportedModelError, ValueError)


def test_what_the_kernels_return():
    keep = torch.tensor([[1, 0, 1]])
    assert specdec_kernels.realign([], keep)._fields == ("kv", "attention_mask", "position_ids")
    assert specdec_kernels.rebuild(keep, keep, 0)._fields == ("input_ids", "attention_mask", "position_ids")
    assert specdec_kernels.accept(torch.zeros(1, 4, 2), keep)._fields == ("lengths", "next_tokens")
    assert specdec_kernels.RaggedBatch.PAGE_SIZE == 64


# What 7460226 added.


@pytest.fixture(scope="module")
def decoder():
    options = {"cuda_graphs": False, "draft_quantization": "int8", "prefix_sharing": True}
    return batchspec.Decoder(tiny_chat.model(), tiny_chat.model(seed=1), tiny_chat.tokenizer(), **options)


def test_the_names_that_are_exported():
    assert {"Engine", "load_draft"} <= set(batchspec.__all__) and "gumbel_argmax" in specdec_kernels.__all__


def test_an_engine(decoder):
    def spoil(ids, scores):
        return scores * torch.nan

    with decoder.engine(max_new_tokens=3) as engine:
        assert isinstance(engine, batchspec.Engine) and engine.step() == []
        assert [engine.add(ROWS[0]), engine.add(prompt=ROWS[1], max_new_tokens=50)] == [0, 1]
        engine.add(batchspec.Request(ROWS[1], do_sample=True, logits_processor=[spoil]))
        assert engine.num_unfinished == 3
        engine.abort(index=1)
        engine.reset_prefix_cache()
        results = {}
        while engine.num_unfinished:
            results |= {update.index: update.result for update in engine.step()}
        assert isinstance(engine.stats, batchspec.Stats) and engine.stats.rounds
    engine.close()
    assert [results[index].finish_reason for index in range(3)] == ["length", "abort", "error"]
    assert results[0].error is None and isinstance(results[2].error, str)
    decoder.release_memory()
    wanted = oracle(decoder.target, ROWS[:1], max_new_tokens=3)
    assert [results[0].token_ids] == tokens(decoder.generate(ROWS[:1], max_new_tokens=3)) == wanted


@pytest.mark.parametrize(("sharing", "cached"), [(True, 20), (False, 0)])
def test_shared_prefixes_are_counted(sharing, cached):
    decoder = batchspec.Decoder(tiny_chat.model(), draft_quantization=None, prefix_sharing=sharing)
    decoder.generate([[*range(5, 25), last] for last in (3, 4)], max_new_tokens=1)
    added = {"num_prompt_tokens": 42, "num_cached_prompt_tokens": cached}
    assert list(dataclasses.asdict(decoder.stats).items())[10:12] == list(added.items())
    assert added.items() <= decoder.stats.to_dict().items()


def test_log_probabilities_and_progress(decoder, capsys):
    settings = {"max_new_tokens": 1, "top_logprobs": 2, "prompt_logprobs": True, "progress": True}
    (result,) = decoder.generate(ROWS[:1], **settings)
    scores = decoder.target(torch.tensor(ROWS[:1])).logits[0].log_softmax(-1)
    values, ids = (part.tolist() for part in scores[-1].topk(2))
    assert result.top_logprobs == [pytest.approx(dict(zip(ids, values, strict=True)), abs=1e-4)]
    assert result.logprobs == pytest.approx(values[:1], abs=1e-4)
    assert result.prompt_logprobs == pytest.approx([None, *scores[[0, 1], ROWS[0][1:]].tolist()], abs=1e-4)
    assert "1/1" in capsys.readouterr().err
    assert [update.result for update in decoder.stream(ROWS[:1], **settings)] == [result]
    assert "1/1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("penalty", "wanted"), [("presence_penalty", [9, 9, 9]), ("frequency_penalty", [9, 9, 8])]
)
def test_penalties(penalty, wanted):
    """Token 9 leads token 8 by 1.5, and the others by far."""
    logits = torch.zeros(257).index_put([torch.tensor([8, 9])], torch.tensor([50, 51.5]))
    model = tiny_chat.model()
    model.lm_head.register_forward_hook(lambda module, args, out: logits.expand_as(out).clone())
    (result,) = batchspec.Decoder(model).generate(ROWS[:1], max_new_tokens=3, **{penalty: 1})
    assert result.token_ids == wanted


def test_special_tokens_can_be_shown(decoder):
    settings = {"max_new_tokens": 1, "forced_eos_token_id": 0}
    shown = batchspec.Request(ROWS[0], skip_special_tokens=False)
    assert [result.text for result in decoder.generate([ROWS[0], shown], **settings)] == ["", "</s>"]


def test_structured_output(decoder):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    grammars = {
        "json_schema": schema | {"additionalProperties": False},
        "regex": "[0-9]{3}",
        "choices": ["yes", "no"],
    }
    rows = [batchspec.Request("x", **{name: value}) for name, value in grammars.items()]
    record, number, choice = decoder.generate(rows, max_new_tokens=20)
    assert json.loads(record.text) in ({"a": True}, {"a": False})
    assert re.fullmatch("[0-9]{3}", number.text) and choice.text in ("yes", "no")


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "a</s>b"),
        ({"continue_final_message": False}, "a</s>b</s>>"),
        ({"chat_template_kwargs": {"mood": "calm"}}, "calma</s>b"),
        ({"tools": [{"type": "function", "function": {"name": "add"}}]}, "adda</s>b"),
    ],
)
def test_chats(decoder, settings, text):
    words = tiny_chat.tokenizer()
    words.chat_template = "{{ mood }}{{ tools[0].function.name if tools }}" + tiny_chat.TEMPLATE
    chat = [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": "b"},
    ]
    (result,) = batchspec.Decoder(decoder.target, None, words).generate([chat], max_new_tokens=4, **settings)
    ids = words(text)["input_ids"]
    assert result.num_prompt_tokens == len(ids)
    assert [result.token_ids] == oracle(decoder.target, [ids], max_new_tokens=4)


def test_loading_drafts_of_each_kind(tmp_path):
    hub = {"revision": "main", "token": False, "cache_dir": tmp_path / "cache", "local_files_only": True}
    hub |= {"trust_remote_code": False, "attn_implementation": "eager", "dtype": torch.float32}
    name = oracles.save_with_mtp(tmp_path / "target", "glm4_moe", **oracles.EXPERTS, n_routed_experts=4)
    tiny_chat.tokenizer().save_pretrained(name)
    fixed = {"num_draft_tokens": 2}
    first = batchspec.Decoder.from_pretrained(
        str(name), "mtp", experts_implementation="eager", **hub, **fixed
    )
    model = first.target
    assert model.config._attn_implementation == model.config._experts_implementation == "eager"
    dflash, eagle3 = oracles.assistant(tmp_path / "dflash", model), oracles.specforge(tmp_path / "eagle3")
    pairs = [("mtp", model), (name, model), (dflash.draft, model), (eagle3.draft, eagle3.target)]
    others = [
        batchspec.Decoder(target, batchspec.load_draft(draft, target, **hub), **fixed)
        for draft, target in pairs
    ]
    for decoder in (first, *others):
        found = tokens(decoder.generate(ROWS, max_new_tokens=5))
        assert found == oracle(decoder.target, ROWS, max_new_tokens=5) and decoder.stats.num_draft_tokens


def test_comparing_samples(decoder):
    found = compare.compare(decoder, ROWS, 3, temperature=0.5)
    assert (found.temperature, found.exact_match, found.partial_match) == (0.5, None, None)
    assert found.mismatches is None and "temperature 0.5" in found.heading
    assert found.to_dict()["speedup"] == json.loads(found.to_json())["speedup"] == found.speedup


def test_a_ray_stage_with_a_template_and_a_system_prompt(decoder, tmp_path):
    stage = Generate(tiny_chat.save(tmp_path), template="Say {word}", system="Be brief", max_new_tokens=4)
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Say hi"}]
    assert list(stage({"word": ["hi"]})["text"]) == [decoder.generate([chat], max_new_tokens=4)[0].text]


def test_the_hook_takes_a_streamer_and_returns_scores(decoder):
    steps, inputs = [], {"input_ids": torch.tensor(ROWS[:1]), "max_new_tokens": 3}
    inputs |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    streamer = SimpleNamespace(put=steps.append, end=lambda: steps.append(torch.tensor([])))
    ours = decoder.target.generate(**inputs, streamer=streamer, custom_generate=copy.deepcopy(decoder))
    stock = decoder.target.generate(**inputs)
    assert [step.tolist() for step in steps] == [ROWS[:1], *stock.sequences[0, 3:, None].tolist(), []]
    for field in ("sequences", "scores", "logits"):
        torch.testing.assert_close(ours[field], stock[field], atol=1e-4, rtol=0)


def test_gumbel_argmax():
    scores = torch.tensor([[0, 1, 0], [-torch.inf, -torch.inf, 0], [0, torch.nan, 0]])
    found = specdec_kernels.gumbel_argmax(scores, torch.arange(3), torch.tensor([True, False, False]), "cpu")
    assert (found.tolist(), found.dtype) == ([1, 2, -1], torch.int64)

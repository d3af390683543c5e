"""A program written against the release d5c2c7d. Later releases may add to this file, and change nothing."""

import dataclasses
import inspect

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
from tests.decoding.models import oracle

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
STATS = "rounds num_grouped_rounds num_generated_tokens num_drafts num_draft_tokens num_accepted_draft_tokens"
STATS += " kv_bytes_moved peak_kv_bytes seconds stage_seconds"
RATES = "draft_acceptance_rate mean_acceptance_length grouping_rate"


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__qualname__)
def test_names_order_and_defaults(function):
    positional, keywords = (part.split() for part in SIGNATURES[function].split("*"))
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

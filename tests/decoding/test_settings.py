"""Processors, stopping criteria and defaults act as if each prompt were decoded alone."""

import functools

import pytest
import torch
import transformers
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from batchspec import Request
from batchspec.sampling import choice, sampler
from tests.decoding.models import CONTEXT, build, oracle, prompts, target, tokens
from tests.decoding.support import LAYOUTS, MODES, PROMPTS, Scripted, answers, assert_stock, expected, make

both_ways = pytest.mark.parametrize("mode", [MODES[0], MODES[3]], ids=lambda mode: "-".join(mode.values()))
shared = functools.cache(make)
FEW = PROMPTS[:3]  # the last has one token

PROCESSED = {
    "repetition_penalty": lambda a: {"repetition_penalty": 1.8},
    "encoder_repetition_penalty": lambda a: {"encoder_repetition_penalty": 2.0},
    "no_repeat_ngram_size": lambda a: {"no_repeat_ngram_size": 1},
    "encoder_no_repeat_ngram_size": lambda a: {"encoder_no_repeat_ngram_size": 1},
    "bad_words_ids": lambda a: {"bad_words_ids": [a[0][2:4], a[1][:1], [PROMPTS[2][-1], a[2][0]]]},
    "sequence_bias": lambda a: {"sequence_bias": [[a[0][1:3], -20.0], [[9], 2.0]]},
    "sequence_bias as a dict": lambda a: {"sequence_bias": {tuple(a[0][1:3]): -20.0}},
    "suppress_tokens": lambda a: {"suppress_tokens": a[1][:3]},
    "begin_suppress_tokens": lambda a: {"begin_suppress_tokens": [row[0] for row in a]},
    "min_length": lambda a: {"min_length": 8, "eos_token_id": [row[1] for row in a]},
    "min_new_tokens": lambda a: {"min_new_tokens": 5, "eos_token_id": [row[1] for row in a]},
    "forced_bos_token_id": lambda a: {"forced_bos_token_id": 1},
    "forced_eos_token_id": lambda a: {"forced_eos_token_id": 2},
    "length_penalty": lambda a: {"exponential_decay_length_penalty": (3, 1.8), "eos_token_id": 2},
    "renormalize_logits": lambda a: {"renormalize_logits": True, "repetition_penalty": 1.8},
    "watermark": lambda a: {"watermarking_config": transformers.WatermarkingConfig(bias=4.0)},
}


@pytest.mark.parametrize(("number", "name"), list(enumerate(PROCESSED)), ids=list(PROCESSED))
def test_a_stock_processor(number, name):
    plain = [row[:8] for row in answers()[: len(FEW)]]
    results = assert_stock(
        shared(layout=LAYOUTS[number % 2]), FEW, max_new_tokens=8, **PROCESSED[name](plain)
    )
    assert tokens(results) != plain


def test_allowed_tokens_are_asked_by_the_prompts_number():
    results = shared().generate(
        PROMPTS, max_new_tokens=3, prefix_allowed_tokens_fn=lambda i, ids: [len(ids) + i]
    )
    assert tokens(results) == [[len(row) + i + n for n in range(3)] for i, row in enumerate(PROMPTS)]


class Counting:
    """Bans a token that depends on how often it has been called, in place."""

    def __init__(self):
        self.histories = []

    def __call__(self, input_ids, scores):
        self.histories += input_ids.tolist()
        scores[:, len(self.histories) % 3 :: 3] = -torch.inf
        return scores


@both_ways
def test_a_stateful_processor_sees_each_history_once_and_no_rejected_token(mode):
    ours, stock = [Counting() for _ in PROMPTS], [Counting() for _ in PROMPTS]
    wanted = [
        oracle(target(), [prompt], max_new_tokens=9, logits_processor=LogitsProcessorList([processor]))[0]
        for prompt, processor in zip(PROMPTS, stock, strict=True)
    ]
    decoder = make(drafter=Scripted(wanted, lambda row: row.index), **mode)
    rows = [
        Request(prompt, logits_processor=[processor]) for prompt, processor in zip(PROMPTS, ours, strict=True)
    ]
    assert tokens(decoder.generate(rows, max_new_tokens=9)) == wanted
    assert [processor.histories for processor in ours] == [processor.histories for processor in stock]


def test_a_processor_that_was_built_for_a_whole_batch_is_refused():
    with pytest.raises(ValueError, match=r"one row .* \[5, 64\]"):
        shared().generate(PROMPTS, logits_processor=[lambda ids, scores: scores + torch.eye(5, 64)])


@both_ways
def test_a_stopping_criterion_sees_each_whole_history_once(mode):
    seen = []

    def criterion(input_ids, scores):
        seen.extend(input_ids.tolist())
        return input_ids.sum(1) % 5 == 0

    results = make(drafter=target(), **mode).generate(
        PROMPTS, max_new_tokens=12, stopping_criteria=[criterion]
    )
    ours, seen[:] = sorted(seen), []
    stock = oracle(target(), PROMPTS, max_new_tokens=12, stopping_criteria=StoppingCriteriaList([criterion]))
    assert tokens(results) == stock != answers()
    assert ours == sorted(seen)


def test_the_callers_criteria_and_processors_replace_stock_ones_of_their_type():
    stops = StoppingCriteriaList([transformers.EosTokenCriteria(answers()[0][6])])
    assert_stock(shared(), FEW[:1], eos_token_id=answers()[0][0], stopping_criteria=stops)
    longer = StoppingCriteriaList([transformers.MaxLengthCriteria(13)])
    results = assert_stock(shared(), FEW[:2], max_new_tokens=2, stopping_criteria=longer)
    assert {result.finish_reason for result in results} == {"length"}
    penalty = LogitsProcessorList([transformers.RepetitionPenaltyLogitsProcessor(0.7)])
    assert_stock(shared(), FEW[:1], repetition_penalty=5.0, logits_processor=penalty)


def test_max_time_ends_a_row_after_its_first_token():
    assert tokens(shared().generate(PROMPTS, max_time=1e-9)) == [row[:1] for row in answers()]


@both_ways
def test_settings_differ_from_prompt_to_prompt(mode):
    own = [
        {},
        {"max_new_tokens": 2},
        {"repetition_penalty": 1.0},
        {"no_repeat_ngram_size": 1},
        {"max_length": 9},
    ]
    rows = [Request(prompt, **settings) for prompt, settings in zip(PROMPTS, own, strict=True)]
    results = shared(**mode).generate(rows, max_new_tokens=8, repetition_penalty=1.5)
    for prompt, settings, result in zip(PROMPTS, own, results, strict=True):
        common = {"repetition_penalty": 1.5} | ({} if "max_length" in settings else {"max_new_tokens": 8})
        assert [result.token_ids] == expected(target(), [prompt], **common | settings)


@functools.cache
def with_defaults():
    model = build()
    model.generation_config.update(max_new_tokens=7, repetition_penalty=2.0, eos_token_id=answers()[0][1])
    return make(model)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"max_new_tokens": 9, "repetition_penalty": 1.0},
        {"repetition_penalty": None, "eos_token_id": None},
        {"generation_config": GenerationConfig(max_new_tokens=4, no_repeat_ngram_size=1)},
    ],
    ids=["none", "overridden", "unset", "a config"],
)
def test_defaults_come_from_the_models_generation_config(given):
    decoder = with_defaults()
    assert tokens(decoder.generate(FEW, **given)) == oracle(decoder.target, FEW, **given)


def test_the_default_length_is_stock_and_ends_with_the_context():
    rows = prompts((3, CONTEXT - 4))
    found = tokens(shared().generate(rows))
    assert found == oracle(target(), rows)
    assert list(map(len, found)) == [20, 4]


def test_a_model_that_samples_by_default():
    model = build()
    model.generation_config.update(do_sample=True, temperature=1.5, top_k=3, max_new_tokens=12)
    decoder, greedy = make(model), answers()[: len(FEW)]
    spelt_out = shared().generate(FEW, do_sample=True, temperature=1.5, top_k=3, max_new_tokens=12, seed=4)
    assert tokens(decoder.generate(FEW, seed=4)) == tokens(spelt_out) != greedy
    assert tokens(decoder.generate(FEW, do_sample=False)) == greedy
    assert tokens(decoder.generate(FEW, temperature=0)) == greedy
    model.generation_config.temperature = 0.0
    assert tokens(decoder.generate(FEW)) == greedy


def test_temperature_0_is_greedy_whatever_else_is_set():
    own = [
        {"temperature": 0, "top_p": 0.9},
        {"temperature": 0.0, "do_sample": True, "top_k": 5},
        {"temperature": 1e-30, "do_sample": True, "num_return_sequences": 2},
    ]
    results = shared().generate([Request(PROMPTS[0], **settings) for settings in own], max_new_tokens=12)
    assert tokens(results) == answers()[:1] * 4


def test_plain_greedy_decoding_builds_no_processor_and_no_noise(monkeypatch):
    monkeypatch.delattr(transformers.GenerationMixin, "_get_logits_processor")
    monkeypatch.delattr(choice, "gumbel_argmax")
    monkeypatch.delattr(sampler.Sampler, "_commit_stepwise")
    results = shared().generate(PROMPTS, max_new_tokens=12, repetition_penalty=1.0, min_new_tokens=0)
    monkeypatch.undo()
    assert tokens(results) == answers()

"""Bad prompts, settings and options are named before any decoding."""

import copy
import functools

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

from batchspec import Decoder, Request
from tests.decoding.models import CONTEXT, TEXT_VOCAB, VOCAB, build, prompts, target, tokenizer, tokens
from tests.decoding.support import PROMPTS, answers, assert_stock, every_layout, forwards, make


@functools.cache
def plain():
    return make(drafter=None)


@functools.cache
def with_tokenizer():
    return make(target(vocab_size=TEXT_VOCAB), None, tokenizer())


def assert_refused(decoder, error, message, prompts, **settings):
    with forwards(decoder.target) as seen, pytest.raises(error, match=message):
        decoder.generate(prompts, **settings)
    assert not seen


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        ([], ValueError, "empty"),
        ("", ValueError, "empty"),
        (torch.tensor([]), ValueError, "empty"),
        ([3, VOCAB], ValueError, "token id 64, outside the vocabulary of 64"),
        ([-1, 3], ValueError, "token id -1"),
        ([3] * (CONTEXT + 1), ValueError, "257 tokens .* context of 256"),
        (Request([3] * 250, max_new_tokens=8), ValueError, "250 tokens and 8 new ones"),
        (Request([3] * 9, max_length=9), ValueError, "max_length=9"),
        ([3.0], TypeError, "integers"),
        ([[3, 4]], TypeError, "integers"),
        (None, TypeError, "NoneType"),
        (3, TypeError, "int"),
        (b"text", TypeError, "bytes"),
        ("text", ValueError, "no tokenizer"),
        (Request([3], stop_strings="a"), ValueError, "stop_strings .* tokenizer"),
        (Request([3], num_beams=2), ValueError, "num_beams"),
        (Request([3], seed=1.5), TypeError, "seed"),
    ],
)
def test_a_bad_prompt_is_named(prompt, error, message):
    assert_refused(plain(), error, f"^prompt 5: .*{message}", iter([*PROMPTS, prompt]))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [("", "empty"), ("a\ud800", "surrogate"), ([{"content": "a"}], "role"), ([{"role": "user"}, 3], "role")],
)
def test_bad_text_is_named(prompt, message):
    assert_refused(with_tokenizer(), ValueError, f"^prompt 1: .*{message}", ["fine", prompt])


HUGE = 10**6


@pytest.mark.parametrize(
    "huge",
    [
        lambda: Request("a" * HUGE),
        lambda: Request([{"role": "user", "content": "a" * HUGE}]),
        lambda: Request([{"role": "user", "content": [{"type": "text", "text": "a" * 1000}] * 1000}]),
        lambda: Request([{"role": "user", "content": "a"}] * HUGE),
        lambda: Request([None] * HUGE),  # were they read, they would be refused as no integers
        lambda: Request(torch.zeros(1).expand(2**60)),
    ],
    ids=["text", "chat", "parts", "messages", "ids", "tensor"],
)
def test_a_huge_prompt_is_refused_before_it_is_read(huge, monkeypatch):
    decoder, sizes, call = with_tokenizer(), [], type(tokenizer()).__call__

    def counting(self, text, **options):
        sizes.append(len(text))
        return call(self, text, **options)

    monkeypatch.setattr(type(tokenizer()), "__call__", counting)
    assert_refused(decoder, ValueError, f"^prompt 0: .* context of {CONTEXT}", [huge()])
    assert sum(sizes) < HUGE / 20


def test_a_long_text_that_fits_is_tokenized_whole():
    words, word = copy.deepcopy(tokenizer()), "x" * 333
    words.add_tokens([word])
    decoder = make(target(vocab_size=len(words)), None, words)
    (result,) = decoder.generate([word * 99], max_new_tokens=1)
    assert result.num_prompt_tokens == 100


@pytest.mark.parametrize("lone", ["text", Request([3]), {"input_ids": [3]}])
def test_a_lone_prompt_is_not_taken_for_many(lone):
    for method in (plain().generate, plain().stream):
        with pytest.raises(TypeError, match="list of prompts"):
            method(lone)


def test_prompts_may_be_tensors_arrays_tuples_or_none_at_all():
    decoder = plain()
    rows = [torch.tensor(PROMPTS[0]), np.array(PROMPTS[1]), tuple(PROMPTS[2])]
    assert tokens(decoder.generate(rows, max_new_tokens=np.int64(12))) == answers()[:3]
    assert decoder.generate([]) == list(decoder.stream([])) == []


@every_layout
def test_a_prompt_that_fills_the_context(layout):
    assert_stock(make(layout=layout), prompts((CONTEXT, 2)), max_new_tokens=1)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"num_beams": 2}, ValueError),
        ({"penalty_alpha": 0.6}, ValueError),
        ({"guidance_scale": 2.0}, ValueError),
        ({"token_healing": True}, ValueError),
        ({"output_hidden_states": True}, ValueError),
        ({"return_dict_in_generate": True}, ValueError),
        ({"cache_implementation": "quantized"}, ValueError),
        ({"prompt_lookup_num_tokens": 3}, ValueError),
        ({"streamer": object()}, TypeError),
        ({"max_new_tokens": 0}, ValueError),
        ({"max_new_tokens": 2.0}, TypeError),
        ({"temperature": 0.5}, ValueError),
        ({"temperature": -0.1, "do_sample": True}, ValueError),
        ({"temperature": float("nan"), "do_sample": True}, ValueError),
        ({"top_p": 1.5, "do_sample": True}, ValueError),
        ({"top_k": -1, "do_sample": True}, ValueError),
        ({"do_sample": "no"}, TypeError),
        ({"num_return_sequences": 2}, ValueError),
        ({"repetition_penalty": 0.0}, ValueError),
        ({"eos_token_id": "2"}, TypeError),
        ({"bad_words_ids": [[VOCAB]]}, ValueError),
        ({"forced_eos_token_id": VOCAB}, ValueError),
        ({"sequence_bias": [[[VOCAB], 1.0]]}, ValueError),
        ({"exponential_decay_length_penalty": (2, 1.5)}, ValueError),
        ({"stop_strings": [""]}, ValueError),
        ({"logits_processor": [3]}, TypeError),
        ({"generation_config": {"top_k": 3}}, TypeError),
        ({"seed": [1, 2]}, ValueError),
        ({"seed": "1"}, TypeError),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_setting_is_named_and_no_prompt_is_blamed(settings, error):
    name = next(iter(settings)).removeprefix("repetition_")  # as its processor calls it
    assert_refused(plain(), error, f"^(?!prompt \\d).*{name}", PROMPTS, **settings)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_tokens": 3}, "max_new_tokens"),
        ({"max_completion_tokens": 3}, "max_new_tokens"),
        ({"n": 2}, "num_return_sequences"),
        ({"stop": "a"}, "stop_strings"),
        ({"ignore_eos": True}, "eos_token_id=None"),
        ({"stop_token_ids": [3]}, "eos_token_id"),
        ({"logit_bias": {3: 1.0}}, "sequence_bias"),
        ({"response_format": {}}, "json_schema"),
        ({"top_k": -1}, "top_k=0"),
        ({"logprobs": 5}, "top_logprobs"),
        ({"temprature": 1.0}, "temperature"),
        ({"eos_is_default": True}, "is not a generation setting"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_another_librarys_setting_is_answered_with_ours(theirs, ours):
    message = f"{next(iter(theirs))}.*{ours}"
    assert_refused(plain(), (TypeError, ValueError), message, PROMPTS, **theirs)
    assert_refused(plain(), (TypeError, ValueError), f"^prompt 0: .*{message}", [Request([3], **theirs)])


def test_beams_in_a_config_are_refused_unless_overridden():
    model = build()
    model.generation_config.num_beams = 4
    decoder = make(model, None)
    assert_refused(decoder, ValueError, "num_beams", PROMPTS)
    assert_refused(plain(), ValueError, "num_beams", PROMPTS, generation_config=GenerationConfig(num_beams=2))
    assert_stock(decoder, PROMPTS[:1], num_beams=1)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"schedule": "fast"}, ValueError),
        ({"layout": "paged"}, ValueError),
        ({"backend": "tpu"}, ValueError),
        ({"backend": "cuda"}, ValueError),  # never a silent fallback for a model on the CPU
        ({"batch_size": 0}, ValueError),
        ({"batch_size": 2.0}, TypeError),
        ({"window": 4, "batch_size": 8}, ValueError),
        ({"window": 16, "schedule": "eqspec"}, ValueError),
        ({"num_draft_tokens": -1}, ValueError),
        ({"num_draft_tokens": "many"}, TypeError),
        ({"kv_budget": 0}, ValueError),
        ({"exact": True, "layout": "aligned"}, ValueError),
        ({"draft": "a-model-name"}, ValueError),
        ({"draft": 3}, TypeError),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))) as raised:
        Decoder(target(), **options)
    assert raised.type is error


@pytest.mark.parametrize("model", ["a-model-name", torch.nn.Linear(2, 2), None])
def test_a_target_that_is_no_transformers_model(model):
    with pytest.raises(TypeError, match="transformers model"):
        Decoder(model)

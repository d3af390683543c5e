"""What a chat becomes before it is decoded."""

import copy
import functools
import warnings

import pytest
import torch
import transformers
from transformers import GenerationConfig

from batchspec import Drafter, Request
from tests.decoding.models import BOS, CONTEXT, EOS, build, target
from tests.decoding.support import make
from tests.requests.words import plain_decoder, tokenizer

WORDS = tokenizer("byte-level")
USER = {"role": "user", "content": "Hi"}
BEGUN = {"role": "assistant", "content": '{"a":'}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {}}}


class Listener(Drafter):
    def propose(self, rows, counts):
        self.prompt = rows[0].tokens[: rows[0].num_prompt_tokens]
        return [[]]


@functools.cache
def listening():
    listener = Listener()
    return make(target(vocab_size=len(WORDS)), listener, WORDS), listener


def rendered(chat, **settings):
    (decoder, listener), before = listening(), copy.deepcopy(chat)
    decoder.generate([Request(chat, **settings)], max_new_tokens=4)
    assert chat == before
    return WORDS.decode(listener.prompt)


def calling(arguments, **message):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call], **message}, {"role": "tool", "content": "3"}]


def parts(*texts):
    return [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}]


@pytest.mark.parametrize(
    ("chat", "settings", "text"),
    [
        ([USER], {}, "<s>user: Hi</s>assistant:"),
        ([USER, BEGUN], {}, '<s>user: Hi</s>assistant: {"a":'),
        ([BEGUN], {"continue_final_message": False}, '<s>assistant: {"a":</s>assistant:'),
        ([USER], {"continue_final_message": True}, "<s>user: Hi"),
        (parts("Hi"), {}, "<s>user: Hi</s>assistant:"),
        (parts("H", "i"), {}, "<s>user: Hi</s>assistant:"),
        ([USER | {"tool_calls": None}], {}, "<s>user: Hi</s>assistant:"),
        (calling({"a": 1}, content=None), {}, '<s>assistant: {"a": 1}</s>tool: 3</s>assistant:'),
        (calling('{"a":1}'), {}, '<s>assistant: {"a": 1}</s>tool: 3</s>assistant:'),
        ([USER], {"tools": [TOOL]}, "<s>[add]user: Hi</s>assistant:"),
        ([USER], {"chat_template_kwargs": {"enable_thinking": False}}, "<s>user: Hi</s>assistant: END"),
    ],
)
def test_the_prompt_of_a_chat(chat, settings, text):
    assert rendered(chat, **settings) == text


def test_a_begun_answer_goes_on_as_in_the_pipeline():
    decoder, _ = listening()
    pipe = transformers.pipeline("text-generation", decoder.target, tokenizer=WORDS, device="cpu")
    (stock,) = pipe([USER, BEGUN], max_new_tokens=6, do_sample=False)
    (result,) = decoder.generate([[USER, BEGUN]], max_new_tokens=6)
    assert stock["generated_text"] == [USER, BEGUN | {"content": BEGUN["content"] + result.text}]


def test_the_ids_are_the_templates_own_and_not_those_of_its_text(monkeypatch):
    def apply(self, chat, tokenize=True, **options):
        return [1, 7, 8] if tokenize else "[INST]"

    monkeypatch.setattr(type(WORDS), "apply_chat_template", apply)
    assert rendered([USER]) == WORDS.decode([1, 7, 8])


@pytest.mark.parametrize(
    ("chat", "settings", "error", "message"),
    [
        (
            [{"role": "user", "content": [{"type": "image_url"}]}],
            {},
            ValueError,
            "must be a PIL image",
        ),
        ([{"role": "user", "content": ["Hi"]}], {}, ValueError, "each part"),
        ([{"role": None, "content": "Hi"}], {}, ValueError, "role"),
        ([{"role": "user", "content": None}], {}, ValueError, "null"),
        ([{"role": "user", "content": "\ud800"}], {}, ValueError, "surrogate"),
        ([USER], {"chat_template_kwargs": {"truncation": True}}, ValueError, "truncation"),
        ([USER], {"chat_template_kwargs": {"chat_template": "a"}}, ValueError, "chat_template is"),
        ([USER], {"chat_template_kwargs": "{}"}, TypeError, "chat_template_kwargs"),
        ([USER], {"tools": TOOL}, TypeError, "tools"),
        ([USER], {"continue_final_message": "no"}, TypeError, "continue_final_message"),
    ],
)
def test_a_bad_chat_is_named(chat, settings, error, message):
    with pytest.raises(error, match=f"prompt 0: .*{message}"):
        rendered(chat, **settings)


BASE_EOS = 0  # the only one in the config of a chat model that has kept its base model's
SAYS_EOS = {"sequence_bias": {(EOS,): 99.0}, "max_new_tokens": 3}


@functools.cache
def with_base_eos():
    model = build(vocab_size=len(WORDS))
    model.generation_config.eos_token_id = BASE_EOS
    return make(model, "ngram", WORDS)


@pytest.mark.parametrize(
    ("prompt", "settings", "stops"),
    [
        ([USER], {}, True),
        ([USER, BEGUN], {}, True),
        ([USER], {"generation_config": GenerationConfig(top_k=3, do_sample=True)}, True),
        ("Hi", {}, False),
        ([BOS, 7], {}, False),
        ([USER], {"eos_token_id": BASE_EOS}, False),
        ([USER], {"eos_token_id": None}, False),
        (Request([USER], eos_token_id=BASE_EOS), {}, False),
        ([USER], {"generation_config": GenerationConfig(eos_token_id=BASE_EOS)}, False),
        ([USER], {"stopping_criteria": [transformers.EosTokenCriteria(BASE_EOS)]}, False),
    ],
)
def test_the_tokenizers_eos_ends_a_chats_turn_unless_the_caller_names_the_eos(prompt, settings, stops):
    (result,) = with_base_eos().generate([prompt], **SAYS_EOS, **settings)
    assert (result.token_ids, result.finish_reason) == (([EOS], "stop") if stops else ([EOS] * 3, "length"))


def test_the_end_of_a_turn_is_an_eos_like_the_models_own():
    def answer(decoder, **settings):
        return decoder.generate([[USER]], **SAYS_EOS | settings)[0].token_ids

    assert answer(with_base_eos(), sequence_bias={(BASE_EOS,): 99.0}) == [BASE_EOS]
    assert answer(with_base_eos(), min_new_tokens=1).index(EOS) == 1
    assert answer(plain_decoder("byte-level")) == [EOS]  # its config has none


def test_the_end_of_a_turn_ends_a_grammar():
    pytest.importorskip("llguidance")
    (result,) = with_base_eos().generate([[USER]], regex="1[0-9]*", **SAYS_EOS)
    assert (result.text, result.token_ids[1:], result.finish_reason) == ("1", [EOS], "stop")


def test_the_hook_goes_past_the_end_of_a_turn_as_stock_does():
    decoder = with_base_eos()
    inputs = dict(
        WORDS.apply_chat_template([USER], add_generation_prompt=True, return_tensors="pt"), **SAYS_EOS
    )
    hooked = decoder.target.generate(**inputs, custom_generate=decoder)
    assert torch.equal(hooked, decoder.target.generate(**inputs))
    assert hooked[0, -3:].tolist() == [EOS] * 3


ONLY_TEXT = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "settings", "ignored"),
    [
        (ONLY_TEXT, {"tools": [TOOL]}, ["tools"]),
        ("Use no tools. " + ONLY_TEXT, {"tools": [TOOL]}, ["tools"]),
        (ONLY_TEXT, {"tools": []}, []),
        ({"default": ONLY_TEXT, "tool_use": "{{ tools | length }}"}, {"tools": [TOOL]}, []),
        ("{{ tools[0].function.name }}", {"tools": [TOOL]}, []),
        (WORDS.chat_template, {"tools": [TOOL], "chat_template_kwargs": {"enable_thinking": True}}, []),
        (WORDS.chat_template, {"chat_template_kwargs": {"enable_thinkng": False}}, ["enable_thinkng"]),
    ],
    ids=range(7),
)
def test_what_a_template_never_reads_is_warned_about_once_a_call(template, settings, ignored, monkeypatch):
    decoder = plain_decoder("byte-level")
    monkeypatch.setattr(WORDS, "chat_template", template)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        decoder.generate([Request([USER], **settings)] * 2, max_new_tokens=1)
    wanted = [f"{name} has no effect: the chat template does not read it" for name in ignored]
    assert [str(warning.message) for warning in caught] == wanted


def test_a_chat_is_measured_by_what_its_template_keeps():
    assert rendered([USER | {"reasoning_content": "red " * 10_000}]) == "<s>user: Hi</s>assistant:"
    with pytest.raises(ValueError, match=f"context of {CONTEXT}"):
        rendered([USER | {"content": "red " * 10_000}])

"""What a chat becomes before it is decoded."""

import copy
import functools

import pytest
import transformers

from batchspec import Drafter, Request
from tests.decoding.models import target
from tests.decoding.support import make
from tests.requests.words import tokenizer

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
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, ValueError, "images.*image_url"),
        ([{"role": "user", "content": ["Hi"]}], {}, ValueError, "each part"),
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

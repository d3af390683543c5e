"""`Result.message`, `tool_choice`, and grammars after reasoning."""

import copy
import json

import jsonschema
import pytest
import transformers

from batchspec import Request
from tests.decoding.models import oracle, perturbed
from tests.decoding.support import Scripted, every_layout, make
from tests.requests import thinker, words
from tests.requests.thinker import ADD, CALL, CHAT, PARSED, RESPONSE_TEMPLATE, TOOLS, saying

BAD = '<tool_call>{"name": "add", "arguments": {"a": </tool_call>'
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA |= {"additionalProperties": False}
with_and_without_tokens = pytest.mark.parametrize("tags", [True, False])


def answer(text, decoder=None, chat=CHAT, begun="", **settings):
    decoder = decoder or thinker.decoder()
    settings = saying(decoder.tokenizer, text) | {"chat_template_kwargs": {"begun": begun}} | settings
    return decoder.generate([chat], **settings)[0]


def with_calls(**field):
    return RESPONSE_TEMPLATE | {"fields": {"tool_calls": field, "content": {}}}


@with_and_without_tokens
@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("Hello", {"content": "Hello"}),
        ("", {}),
        (
            f"<think>\nHm\n</think>\n\nSo\n{CALL}\n{CALL}",
            {"reasoning_content": "Hm", "content": "So", "tool_calls": [PARSED] * 2},
        ),
        (f"<think>Hm</think>So {BAD} on", {"reasoning_content": "Hm", "content": f"So {BAD} on"}),
        (f"So\n{CALL}\n{BAD}\n{CALL}", {"content": f"So\n{BAD}", "tool_calls": [PARSED] * 2}),
        (CALL + CALL[:30], {"content": CALL[:30], "tool_calls": [PARSED]}),
        ("<tool_call>[1]</tool_call>", {"content": "<tool_call>[1]</tool_call>"}),
        (CALL.replace("name", "nome"), {"content": CALL.replace("name", "nome")}),
        (CALL.replace("1", "NaN"), {"content": CALL.replace("1", "NaN")}),
    ],
    ids=["plain", "empty", "all", "bad", "mixed", "cut", "list", "nameless", "nan"],
)
def test_a_message_has_what_can_be_parsed_and_the_rest_as_content(text, fields, tags):
    result = answer(text, thinker.decoder(tags=tags), tools=TOOLS)
    assert result.text == text and result.message == {"role": "assistant", "content": ""} | fields


def test_a_message_goes_back_into_the_chat_as_it_is():
    text = '<think>Hm</think>So<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    first = answer(text, tools=TOOLS)
    second = answer("", chat=[*CHAT, first.message, {"role": "tool", "content": "1"}], tools=TOOLS)
    rest = thinker.tokenizer().tokenize("<|im_start|>tool\n1<|im_end|><|im_start|>assistant\n")
    assert second.num_prompt_tokens == first.num_prompt_tokens + len(first.token_ids) + len(rest)


def test_the_template_is_the_settings_or_the_tokenizers_or_the_models_or_none():
    text, llama, own = (
        f"<think>Hm</think>{CALL}",
        thinker.decoder("llama"),
        copy.deepcopy(thinker.tokenizer()),
    )
    own.response_template = RESPONSE_TEMPLATE | {"defaults": {"role": "own"}}
    parsed = {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [PARSED]}
    assert answer(text).message == answer(text, llama, response_template=RESPONSE_TEMPLATE).message == parsed
    assert answer(text, mine := make(thinker.model(), None, own)).message == parsed | {"role": "own"}
    assert answer(text, mine, response_template=RESPONSE_TEMPLATE).message == parsed
    for plain in (answer(text, llama), answer(text, response_template=False)):
        assert plain.message == {"role": "assistant", "content": text}
    assert llama.generate(["Hi"], max_new_tokens=1)[0].message is None


def test_a_message_begins_in_the_prompt_and_ends_before_a_stop_string():
    assert answer("Hm</think>So", begun="<think>\n").message["reasoning_content"] == "Hm"
    assert answer("<think>Hm</think>So on, and", stop_strings=" on").message["content"] == "So"
    assert answer(CALL + "So", stop_strings="</tool_call>").message["tool_calls"] == [PARSED]
    elsewhere = {"response_template": RESPONSE_TEMPLATE | {"start_anchor": "no such turn"}}
    assert answer("So", **elsewhere).message == {"role": "assistant", "content": "So"}
    assert answer("Hm</think>So", begun="<think>\n", **elsewhere).message["content"] == "So"
    chat, spaced = [*CHAT, {"role": "assistant", "content": "the"}], words.plain_decoder("metaspace")
    for template in (None, RESPONSE_TEMPLATE | {"start_anchor": "assistant:"}):
        settings = saying(spaced.tokenizer, "red") | {"response_template": template}
        assert spaced.generate([chat], **settings)[0].message == {"role": "assistant", "content": "the red"}


def test_neither_invalid_bytes_nor_a_bad_template_costs_an_answer():
    decoder = words.plain_decoder("byte-fallback")
    byte, broken = decoder.tokenizer.convert_tokens_to_ids(["<0x41>", "<0xFF>"])
    bias = {(byte,): 50.0, (byte, broken): 99.0, (broken, decoder.tokenizer.convert_tokens_to_ids("x")): 99.0}
    template = RESPONSE_TEMPLATE | {"start_anchor": "assistant:"}
    (result,) = decoder.generate([CHAT], sequence_bias=bias, max_new_tokens=3, response_template=template)
    assert result.message["content"].endswith("\N{REPLACEMENT CHARACTER}x")
    faulty = with_calls(open="<tool_call>", content="xml-inline", content_args={"tag_pattern": "("})
    assert answer(CALL, response_template=faulty).message["content"] == CALL
    later = copy.deepcopy(thinker.tokenizer())
    later.response_template = RESPONSE_TEMPLATE | {"version": 99}
    with pytest.warns(UserWarning, match="answers are not parsed.*version"):
        assert answer(CALL, make(thinker.model(), None, later)).message["content"] == CALL


def test_a_streamed_answer_has_the_same_message():
    *_, last = thinker.decoder().stream([CHAT], **saying(thinker.tokenizer(), CALL))
    assert last.result.message["tool_calls"] == [PARSED]


def test_no_call_is_parsed_under_none():
    result = answer(f"<think>Hm</think>{CALL}", tools=TOOLS, tool_choice="none")
    assert result.message == {"role": "assistant", "reasoning_content": "Hm", "content": CALL}


def greet(formal: bool, times: int | None = None):
    """Greets.

    Args:
        formal: Whether to bow.
        times: How often.
    """


@with_and_without_tokens
def test_a_random_model_makes_valid_calls_when_it_must(tags):
    choices = ["required"] * 4 + [{"type": "function", "function": {"name": "add"}}, "now"]
    ending = {(thinker.tokenizer().eos_token_id,): 9.0}
    results = make(thinker.model(), "ngram", thinker.tokenizer(tags)).generate(
        [Request(CHAT, tool_choice=choice) for choice in choices],
        **{"tools": TOOLS, "do_sample": True, "temperature": 5.0, "seed": 0, "max_new_tokens": 150},
        sequence_bias=ending,
        chat_template_kwargs={"begun": "<think></think>"},
    )
    calls = [[call["function"] for call in result.message["tool_calls"]] for result in results]
    assert {(result.finish_reason, result.message["content"]) for result in results} == {("stop", "")}
    assert {call["name"] for each in calls[:4] for call in each} == {"add", "now"}
    assert [[call["name"] for call in each] for each in calls[4:]] == [["add"], ["now"]]
    for call in (call for each in calls for call in each):
        jsonschema.validate(
            call["arguments"], ADD["function"]["parameters"] if call["name"] == "add" else {"const": {}}
        )


def test_required_allows_reasoning_and_several_calls_and_a_function_only_one():
    text = f"<think>Hm</think>\n\n{CALL}\n{CALL}"
    assert answer(text, tools=TOOLS, tool_choice="required").text == text
    assert answer(text, tools=TOOLS, tool_choice="add").message["tool_calls"] == [PARSED]
    call = '<tool_call>{"name": "greet", "arguments": {"formal": true, "times": 2}}</tool_call>'
    assert answer(call, tools=[ADD, greet], tool_choice=greet).text == call


def function(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    ("field", "text"),
    [
        (
            {"open_pattern": r"\s*<f=(?P<name>\w+)>", "close_pattern": r"(?:</f>|\|)\n?"}
            | {"transform": function("{name}", "{content}")},
            "<f=now>{}</f>",
        ),
        (
            {"open": "[C]", "transform": function("{content.name}", "{content.parameters}")},
            '[C]{"name": "now", "parameters": {}}',
        ),
        (
            {"open": ["[C]", "[D]"], "transform_each": True, "transform": function("{tool}", "{input}")},
            '[C][{"tool": "now", "input": {}}]',
        ),
    ],
)
def test_calls_follow_the_templates_own_shape(field, text):
    result = answer("", tools=TOOLS, tool_choice="now", response_template=with_calls(content="json", **field))
    assert result.text.replace("\n", "").replace(" ", "") == text.replace(" ", "")
    assert result.message == {"role": "assistant", "content": "", "tool_calls": [function("now", {})]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tool_choice": 3}, 'tool_choice must be "auto"'),
        ({"tool_choice": "any"}, "tool_choice names 'any', and the tools are .'add', 'now'."),
        ({"tools": None}, "tool_choice needs tools"),
        ({"tools": [lambda: 1]}, "tools that have a schema"),
        ({"tools": [{"type": "search"}]}, "functions with names"),
        ({"tools": [{"name": "f", "parameters": {"type": "objekt"}}]}, "tool_choice cannot be used"),
        ({"response_template": False}, "needs a response_template"),
        ({"response_template": with_calls(open="<c>", close="</c>", content="kv-lines")}, "not plain JSON"),
        (
            {
                "response_template": with_calls(
                    open="<c>", content="json", content_args={"unquoted_keys": True}
                )
            },
            "not plain JSON",
        ),
        ({"response_template": with_calls(open_pattern="<[cd]>", content="json")}, "not plain JSON"),
        ({"response_template": {"fields": {}}}, "response_template cannot be used"),
        ({"json_schema": SCHEMA}, "json_schema cannot be combined with tool_choice"),
        ({"stop_strings": "a"}, "tool_choice cannot be combined with stop_strings"),
    ],
)
def test_what_cannot_be_called_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        thinker.decoder().generate([CHAT], **{"tools": TOOLS, "tool_choice": "required"} | settings)


def test_a_call_needs_a_chat_and_json():
    with pytest.raises(ValueError, match="prompt 0: tool_choice is for chats"):
        thinker.decoder().generate(["Hi"], tools=TOOLS, tool_choice="required")
    if transformers.__version__ != "5.17.0":  # which has no template for the text model
        with pytest.raises(ValueError, match=r"tool_choice can be only .* not plain JSON"):
            thinker.decoder("qwen3_5_text").engine(tools=TOOLS, tool_choice="required")


@with_and_without_tokens
def test_a_grammar_starts_after_the_reasoning(tags):
    decoder, valid = thinker.decoder(tags=tags), '{"ok": true}'
    for begun, text in [("", "<think>a {</think>\n\n"), ("<think>\n", "</th</think>"), ("", "")]:
        result = answer(text + valid, decoder, begun=begun, json_schema=SCHEMA)
        assert (result.text, result.message["content"]) == (text + valid, valid)
    again = answer("<think>Hm</think>", decoder, begun="<think></think>", json_schema=SCHEMA)
    assert list(json.loads(again.text)) == ["ok"]
    # The row would rather end, and must not before it has answered.
    assert answer("<think>Hm", decoder, json_schema=SCHEMA).finish_reason == "length"
    assert answer("<think>Hm</think>éa", decoder, regex=r"\w{2}").message["content"] == "éa"
    assert answer("<think>Hm</think>é", decoder, choices=["é", "b"]).message["content"] == "é"


def test_a_model_that_never_reasons_keeps_its_grammar_from_the_first_token():
    plain = copy.deepcopy(thinker.tokenizer(False))
    plain.chat_template = plain.chat_template.replace("think>", "")
    assert answer("<think>", make(thinker.model(), None, plain), choices=["b"]).text == "b"


@every_layout
@with_and_without_tokens
def test_reasoning_is_free_and_drafts_are_accepted_on_both_sides_of_its_end(layout, tags):
    model, tokenizer = thinker.model(), thinker.tokenizer(tags)
    prompt = tokenizer.apply_chat_template(
        CHAT, add_generation_prompt=True, begun="<think>", return_dict=False
    )
    (free,) = oracle(model, [prompt], max_new_tokens=9)
    closing = tokenizer.encode("</think>", add_special_tokens=False)
    bias = {(*free[-3:], *closing[: n + 1]): 99.0 for n in range(len(closing))}
    settings = {"regex": "[a-z]{12}", "sequence_bias": bias, "max_new_tokens": 40}
    settings["chat_template_kwargs"] = {"begun": "<think>"}
    (plain,) = thinker.decoder(tags=tags).generate([CHAT], **settings)
    assert plain.token_ids[: 9 + len(closing)] == free + closing and len(plain.message["content"]) == 12
    for draft in (perturbed(model), Scripted([plain.token_ids])):
        decoder = make(model, draft, tokenizer, layout=layout, num_draft_tokens=5)
        assert decoder.generate([CHAT], **settings) == [plain]
    assert decoder.stats.rounds == -(-len(plain.token_ids) // 6)

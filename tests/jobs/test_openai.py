import json
import random

import pytest

from batchspec.jobs.formats.openai import RESULTS
from batchspec.jobs.records import Answer, InputRow
from batchspec.jobs.rows import Reader
from batchspec.messages import Result
from batchspec.spelling import Spelling
from tests.jobs.conftest import write_rows
from tests.requests import words

CHAT = [{"role": "user", "content": "a"}]


def request(name, url="/v1/chat/completions", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any", **body}}


REQUESTS = [
    request(" chat", messages=CHAT, max_tokens=3, temperature=0, logprobs=True, top_logprobs=2, stream=False),
    request("raw", "/v1/completions", prompt="a", max_tokens=2, logprobs=0, user="me", stop=None),
    request("many", messages=[{"role": "developer", "content": "s"}, *CHAT], n=2, seed=1),
    request("refused", messages=CHAT, stream=True),
]
SAME = [
    {"messages": CHAT, "max_new_tokens": 3, "top_logprobs": 2},
    {"prompt": "a", "max_new_tokens": 2, "logprobs": True},
    {"messages": [{"role": "system", "content": "s"}, *CHAT], "num_return_sequences": 2, "seed": 1},
]


def results(text):
    return sorted(map(json.loads, text.splitlines()), key=lambda line: line["id"])


def test_requests_get_the_answers_of_the_same_plain_rows(generate, target, tmp_path):
    plain = generate("--input", write_rows(tmp_path / "same.jsonl", SAME), "--raw", "--exact").records
    flags = ("--input", write_rows(tmp_path / "in.jsonl", REQUESTS), "--exact")
    assert [(record["id"], record["text"]) for record in generate(*flags).records] == [
        (row["custom_id"], record["text"])
        for row, record in zip(REQUESTS, [*plain, {"text": None}], strict=True)
    ]

    run = generate(*flags, "--output-format", "openai")
    *good, bad = results(run.out)
    assert run.status == 1 and "not used" not in run.err
    assert (bad["custom_id"], bad["response"]) == ("refused", None) and "stream" in bad["error"]["message"]
    for line, record in zip(good, plain, strict=True):
        body, counts = line["response"]["body"], (record["num_prompt_tokens"], record["num_generated_tokens"])
        assert (line["error"], line["response"]["status_code"], body["model"]) == (None, 200, target)
        assert tuple(body["usage"].values()) == (*counts, sum(counts))
    chat, raw, many = (line["response"]["body"] for line in good)
    assert (chat["object"], raw["object"]) == ("chat.completion", "text_completion")

    (choice,) = chat["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (plain[0]["text"], "length")
    for entry, letter, logprob in zip(
        choice["logprobs"]["content"], plain[0]["text"], plain[0]["logprobs"], strict=True
    ):
        best, second = entry.pop("top_logprobs")
        assert entry == best == {"token": letter, "logprob": logprob, "bytes": [ord(letter)]}
        assert second["logprob"] < logprob
    (choice,) = raw["choices"]
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == (plain[1]["text"], plain[1]["logprobs"])
    assert (choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) == (list(choice["text"]), [0, 1])
    assert [(choice["index"], choice["message"]["content"]) for choice in many["choices"]] == [
        (index, sample["text"]) for index, sample in enumerate(plain[2]["samples"])
    ]


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        ({"stop": '["'}, {"stop_strings": ['["']}),
        ({"stop": '["a", "b"]'}, {"stop_strings": ['["a", "b"]']}),
        ({"logit_bias": {"5": 1000, "0": -1.5}}, {"logit_bias": {"5": 100, "0": -1.5}}),
        ({"max_tokens": 9, "max_completion_tokens": 2}, {"max_new_tokens": 2}),
        ({"min_tokens": 2, "n": 2, "best_of": 2}, {"min_new_tokens": 2, "num_return_sequences": 2}),
        ({"tool_choice": "none", "parallel_tool_calls": False}, {"tool_choice": "none"}),
        ({"ignore_eos": False, "stop_token_ids": [], "length_penalty": 1.0, "priority": 3}, {}),
    ],
)
def test_a_bodys_fields_mean_what_they_do_to_openai_and_vllm(body, settings):
    row = Reader().row(1, request("x", messages=CHAT, **body))
    assert (row.error, row.settings) == (None, settings)


def test_each_prompt_of_a_list_gets_its_own_choices(generate, tmp_path):
    prompts = ["One,", [[5, 6]], "Three", ["One,"], ["One,", [5, 6], "Three"], ["One,", [9999]]]
    settings = {"n": 2, "seed": 1, "top_k": -1, "logit_bias": {}}
    rows = [request(str(i), "/v1/completions", prompt=each, **settings) for i, each in enumerate(prompts)]
    rows.append(request("bias", "/v1/completions", prompt=["a", "b"], logit_bias={"0": 100}))
    run = generate("--input", write_rows(tmp_path / "in.jsonl", rows), "--output-format", "openai", "--exact")
    *good, bad, biased = results(run.out)
    *alone, listed, together = (line["response"]["body"] for line in good)
    assert listed["choices"] == alone[0]["choices"] and "9999" in bad["error"]["message"]
    choices = [choice for body in alone for choice in body["choices"]]
    assert together["choices"] == [choice | {"index": i} for i, choice in enumerate(choices)]
    assert together["usage"] == {name: sum(body["usage"][name] for body in alone) for name in listed["usage"]}
    assert [choice["text"] for choice in biased["response"]["body"]["choices"]] == ["!!!!!!"] * 2


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_tokens_that_split_a_character_have_their_bytes_names_and_offsets(kind):
    tokenizer, rng = words.tokenizer(kind), random.Random(0)
    spelling, everything = Spelling(tokenizer), dict.fromkeys(range(len(tokenizer) + 2), -1.0)
    for _ in range(10):
        encoded = tokenizer(f"a{words.sentence(rng, 6)}本日😀\ufffd!", return_offsets_mapping=True)
        ids, text = encoded.input_ids[1:], tokenizer.decode(encoded.input_ids[1:])
        lead = " " * (kind == "byte-fallback")  # which a continuation keeps
        starts = [0, *(start + len(lead) for start, _ in encoded.offset_mapping[2:])]
        ids, starts = [ids[0], tokenizer.bos_token_id, *ids[1:]], [0, starts[1], *starts[1:]]
        tops = [everything, *[{0: -1.0}] * (len(ids) - 1)]
        result = Result(ids, lead + text, "length", 1, [-1.0] * len(ids), tops)
        chat, completion = (
            RESULTS.write(Answer(InputRow(1, turns=["a"], raw=raw), [result]), "", spelling) for raw in (0, 1)
        )
        content = chat["response"]["body"]["choices"][0]["logprobs"]["content"]
        assert b"".join(bytes(each["bytes"]) for each in content).decode().replace("<s>", "") == lead + text
        logprobs = completion["response"]["body"]["choices"][0]["logprobs"]
        assert logprobs["text_offset"] == starts and "bytes:\\x80" in logprobs["tokens"]
        assert len(logprobs["top_logprobs"][0]) == len(everything)
        assert list(logprobs["top_logprobs"][-1]) == ["<pad>", logprobs["tokens"][-1]]


def test_offsets_count_bytes_that_are_no_character_as_the_text_does():
    tokenizer, rng = words.tokenizer("byte-level"), random.Random(0)
    spelling, (letter,) = Spelling(tokenizer), tokenizer.encode("Z", add_special_tokens=False)
    for _ in range(100):
        before = rng.choices(range(len(tokenizer)), k=6)
        head, text = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (before, [*before, letter]))
        assert spelling.offsets([*before, letter], text)[-1] == len(head)


def test_result_lines_resume(generate, tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1)
    out = tmp_path / "out.jsonl"
    flags = ("--input", write_rows(tmp_path / "in.jsonl", REQUESTS), "--output", out, "--resume", "--exact")
    generate(*flags, "--output-format", "openai")
    whole = out.read_text()
    kept = "".join(whole.splitlines(keepends=True)[:2])
    out.write_text(kept + '{"id": "batch')
    assert "output_format was openai" in generate(*flags).err
    run = generate(*flags, "--output-format", "openai")
    assert "2 rows (and 2 before)" in run.err and "1 of 4 rows failed" in run.err
    assert out.read_text().startswith(kept) and results(out.read_text()) == results(whole)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (request("x", "/v1/embeddings", input="a"), "/v1/embeddings"),
        (request("x", [], messages=CHAT), "must be a POST"),
        (request("x", messages=CHAT) | {"method": "GET"}, "must be a POST"),
        (request("x", prompt="a"), "with messages"),
        (request("x") | {"body": "{"}, "must be an object"),
        (request("x", messages=CHAT, prompt="a"), "prompt='a' is not supported"),
        (request("x", messages=CHAT, stream=True), "stream"),
        (
            request("x", messages=CHAT, tool_choice="required", parallel_tool_calls=False),
            "parallel_tool_calls",
        ),
        (request("x", messages=CHAT, temprature=0), "temprature"),
        (request("x", messages=CHAT, response_format={"type": "yaml"}), "response_format"),
        (request("x", "/v1/completions", prompt=["a", 5]), "must be a string"),
        (request("x", "/v1/completions", prompt=["a", ""]), "empty"),
        (request("x", "/v1/completions", prompt=["a"] * 3000, n=2), "more than 4,096 choices"),
        (request("x", messages=CHAT, logit_bias={"yes": 1}), "token ids"),
        (request("x", messages=CHAT, ignore_eos=True), "ignore_eos"),
        (request("x", "/v1/completions", prompt="a", echo=True), "echo"),
        (request("x", "/v1/completions", prompt="a", logprobs=1001), "from 0 to 1,000"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(row, cause):
    read = Reader().row(1, row)
    assert read.id == "x" and cause in read.error


def test_other_rows_may_have_fields_of_these_names():
    row = {"custom_id": "x", "url": "/v1/completions", "body": "a letter"}
    assert Reader(prompt_field="body").row(1, row).turns == ["a letter"]
    assert Reader().row(1, row | {"prompt": "a"}).turns == ["a"]

import json

import pytest

from batchspec.jobs.rows import Reader
from tests.jobs.conftest import write_rows

CHAT = [{"role": "user", "content": "a"}]


def request(name, url="/v1/chat/completions", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any", **body}}


REQUESTS = [
    request(" chat", messages=CHAT, max_tokens=3, temperature=0, logprobs=True, top_logprobs=2, stream=False),
    request("raw", "/v1/completions", prompt="a", max_tokens=2, logprobs=0, user="me", stop=None),
    request("many", messages=[{"role": "developer", "content": "s"}, *CHAT], n=2, seed=1),
    request("refused", messages=CHAT, logit_bias={"5": 100}),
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
    assert (bad["custom_id"], bad["response"]) == ("refused", None) and "logit_bias" in bad["error"][
        "message"
    ]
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
        (request("x", messages=CHAT, tool_choice="required"), "tool_choice"),
        (request("x", messages=CHAT, temprature=0), "temprature"),
        (request("x", messages=CHAT, response_format={"type": "yaml"}), "response_format"),
        (request("x", "/v1/completions", prompt=["a", "b"]), "must be a string"),
        (request("x", "/v1/completions", prompt="a", echo=True), "echo"),
        (request("x", "/v1/completions", prompt="a", logprobs=21), "from 0 to 20"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(row, cause):
    read = Reader().row(1, row)
    assert read.id == "x" and cause in read.error


def test_other_rows_may_have_fields_of_these_names():
    row = {"custom_id": "x", "url": "/v1/completions", "body": "a letter"}
    assert Reader(prompt_field="body").row(1, row).turns == ["a letter"]
    assert Reader().row(1, row | {"prompt": "a"}).turns == ["a"]

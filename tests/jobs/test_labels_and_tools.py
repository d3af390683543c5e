import json
from unittest import mock

import pytest

from batchspec import Decoder
from batchspec.jobs.formats.openai import as_message
from batchspec.jobs.settings import ROW_SETTINGS
from batchspec.ray import Generate
from tests.jobs.conftest import read, write_rows
from tests.jobs.test_openai import request, results
from tests.requests import thinker
from tests.requests.thinker import CHAT, RESPONSE_TEMPLATE, TOOLS

NOW = {"type": "function", "function": {"name": "now", "arguments": {}}}
CLOSED = {"begun": "<think>Hm</think>"}
CALLING = ("--tools", json.dumps(TOOLS), "--tool-choice", "now", "--chat-template-kwargs", json.dumps(CLOSED))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    thinker.model().save_pretrained(folder := tmp_path_factory.mktemp("qwen"))
    thinker.tokenizer().save_pretrained(folder)
    return str(folder)


def test_labels_come_from_the_flag_or_the_row(generate, target, tmp_path):
    source = tmp_path / "in.csv"
    source.write_text('prompt,labels,regex\na,,\nb,"[""x"", ""é""]",\nc,,z\nd,7,\n', encoding="utf-8")
    flagged, own, other, bad = generate(
        "--input", source, "--labels", "yes", "no", "--temperature", 1
    ).records
    (expected,) = Decoder.from_pretrained(target).generate(
        [[CHAT[0] | {"content": "a"}]], labels=["yes", "no"]
    )
    assert flagged["label_probs"] == pytest.approx(expected.label_probs, rel=1e-3)
    assert (flagged["text"], list(own["label_probs"]), other["text"]) == (expected.text, ["x", "é"], "z")
    assert "labels must be a JSON list of strings" in bad["error"]
    (line,) = results(generate("--prompt", "a", "--labels", "yes", "no", "--output-format", "openai").out)
    (choice,) = line["response"]["body"]["choices"]
    assert choice["message"]["content"] == expected.text and list(choice["label_probs"]) == ["yes", "no"]
    run = generate("--prompt", "a", "--labels", "yes", "--regex", "a")
    assert run.status == 2 and "regex cannot be combined with labels" in run.err


def test_a_record_has_the_message_where_a_template_parses_it(generate, target, qwen, tmp_path):
    flags = ("--target", qwen, "--max-new-tokens", 60, *CALLING)
    rows = [{"prompt": "a"}, {"prompt": "a", "tool_choice": "none", "response_template": False, "tools": []}]
    called, plain = generate("--input", write_rows(tmp_path / "in.jsonl", rows), *flags).records
    assert called["message"] == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Hm",
        "tool_calls": [NOW],
    }
    assert called["finish_reason"] == "stop" and "message" not in plain and "error" not in plain
    assert (
        "needs a response_template" in generate("--prompt", "a", *flags, "--response-template", "false").err
    )

    (file := tmp_path / "template.json").write_text(json.dumps(RESPONSE_TEMPLATE))
    (record,) = generate("--prompt", "a", *flags, "--target", target, "--response-template", file).records
    assert record["message"]["tool_calls"] == [NOW]
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "a", "message": "mine"}])
    assert generate("--input", source, "--target", qwen, "--keep", "message").records[0]["message"] == "mine"


def test_openai_results_have_calls_that_a_later_request_can_hold(generate, qwen, tmp_path):
    body = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "now"}}}
    body |= {"chat_template_kwargs": CLOSED, "messages": CHAT}

    def choices(*bodies):
        source = write_rows(tmp_path / "in.jsonl", [request(str(n), **each) for n, each in enumerate(bodies)])
        out = generate("--target", qwen, "--input", source, "--output-format", "openai").out
        return [line["response"]["body"]["choices"][0] for line in results(out)]

    whole, cut = choices(body | {"max_tokens": 60}, body | {"max_tokens": 4})
    call = {"id": "call_1_0_0", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    assert (whole["finish_reason"], whole["message"]["content"]) == ("tool_calls", None)
    assert (whole["message"]["tool_calls"], whole["message"]["reasoning_content"]) == ([call], "Hm")
    assert cut["finish_reason"] == "length" and cut["message"]["content"].startswith("<tool_call>")
    later = [*CHAT, whole["message"], {"role": "tool", "tool_call_id": call["id"], "content": "noon"}]
    assert choices({"messages": later})[0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("content", "text", "expected"),
    [("So", " So\n", " So\n"), ("It is so", " so", " so"), ("So", "<think></think>So", "So")],
)
def test_openais_content_is_the_text_unless_some_of_that_is_no_content(content, text, expected):
    assert as_message({"content": content}, text, "") == {"role": "assistant", "content": expected}


def test_a_job_from_before_these_settings_resumes_as_it_began(generate, qwen, tmp_path):
    """Its rows have columns of their names, and its grammar starts at once, in spite of the open block."""
    row = {"prompt": "a", "labels": ["gold"], "tool_choice": "mine", "response_template": 1}
    source, out = write_rows(tmp_path / "in.jsonl", [row, row]), tmp_path / "out"
    flags = ("--target", qwen, "--input", source, "--output", out, "--regex", "[a-z]{3}", "--resume")
    flags += ("--chat-template-kwargs", '{"begun": "<think>"}')
    before = [name for name in ROW_SETTINGS if name not in row]
    with mock.patch("batchspec.jobs.rows.ROW_SETTINGS", before):
        generate(*flags)
    whole = read(out)
    write_rows(out, whole[:1])
    assert generate(*flags).status == 0 and read(out) == whole
    assert len(whole[1]["text"]) == 3 and whole[1]["finish_reason"] == "stop" and "message" not in whole[1]


def test_the_ray_stage_gives_columns_that_arrow_can_hold(qwen):
    pyarrow = pytest.importorskip("pyarrow")
    stage = Generate(qwen, tools=TOOLS, tool_choice="now", chat_template_kwargs=CLOSED, max_tokens=60)
    out = stage({"prompt": ["a", "b", ""], "labels": [None, ["x", "y"], None]})
    called, labelled, failed = pyarrow.array(out["message"]).to_pylist()
    assert called["tool_calls"][0]["function"] == {"name": "now", "arguments": "{}"} and failed is None
    assert labelled["content"] == max("xy", key=pyarrow.array(out["label_probs"]).to_pylist()[1].get)
    assert stage({"prompt": ["a"], "message": ["mine"]})["message"] == ["mine"]

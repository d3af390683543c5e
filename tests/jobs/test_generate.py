import gc
import io
import json
import os
import select
import socket
import subprocess
import sys
import threading
import warnings
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from batchspec.jobs import models
from batchspec.jobs.answers import Answerer
from batchspec.jobs.job import OUTPUT_FORMATS
from batchspec.jobs.records import InputRow
from tests.jobs.conftest import COMMAND, write_rows
from tests.jobs.tiny import CONTEXT


@pytest.fixture(scope="module")
def plain(target):
    """What transformers answers to one text."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(target), AutoTokenizer.from_pretrained(target)

    def answer(text, max_new_tokens=6):
        ids = tokenizer(text, return_tensors="pt").input_ids
        new = model.generate(ids, max_new_tokens=max_new_tokens, do_sample=False)[0, ids.shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True)

    return answer


def feed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_help_and_bad_input_do_not_import_torch():
    for arguments, status in [(["generate", "--help"], 0), (["generate", "--target=a", "--input=absent"], 2)]:
        run = subprocess.run(
            [sys.executable, "-Ximporttime", *COMMAND[1:], *arguments], capture_output=True, text=True
        )
        imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
        assert run.returncode == status
        assert "batchspec.cli" in imported and not imported & {"torch", "transformers", "ray"}


def test_a_record_and_the_summary(generate, plain, target):
    run = generate(
        "--prompt", "Hello", "--draft", target, "--num-draft-tokens", 2, "--draft-quantization=none"
    )
    assert run.status == 0
    assert run.records == [
        {
            "id": 1,
            "row": 1,
            "text": plain("<u>Hello<a>"),
            "finish_reason": "length",
            "num_prompt_tokens": 11,
            "num_generated_tokens": 6,
        }
    ]
    assert "1/1" in run.err
    assert "6 tokens" in run.err.splitlines()[-1] and "tok/s, acceptance 100%" in run.err.splitlines()[-1]


def test_raw_and_quiet(generate, plain):
    run = generate("--prompt", "Hello", "--prompt", "Bye", "--raw", "--quiet")
    assert [record["text"] for record in run.records] == [plain("Hello"), plain("Bye")]
    assert run.err == ""


def test_decoder_flags_arrive(generate, monkeypatch):
    seen = []
    load = models.load
    monkeypatch.setattr(models, "load", lambda *arguments: seen.append(arguments[1:]) or load(*arguments))
    flags = "--draft ngram --dtype float32 --batch-size 2 --window 4 --schedule exspec --layout aligned"
    flags += " --no-sort-by-length --num-draft-tokens auto --kv-budget 1.5MiB --backend reference"
    flags += " --no-cuda-graphs --no-prefix-sharing"
    assert generate("--prompt", "a", *flags.split()).status == 0
    options = {"dtype": "float32", "device": "cpu", "batch_size": 2, "window": 4, "schedule": "exspec"}
    options |= {"layout": "aligned", "sort_by_length": False, "num_draft_tokens": "auto"}
    options |= {"cuda_graphs": False, "prefix_sharing": False}
    assert seen == [("ngram", {**options, "kv_budget": 3 * 2**19, "backend": "reference"})]


@pytest.mark.parametrize("flags", [("--batch-size", 1), ("--schedule", "eqspec"), ("--draft", "ngram")])
def test_later_turns_see_earlier_answers(generate, plain, tmp_path, flags):
    turns = [["a", "b", "c"], ["single"], ["d", "e"]]
    run = generate("--input", write_rows(tmp_path / "in.jsonl", [{"turns": t} for t in turns]), *flags)
    for row, record in zip(turns, run.records, strict=True):
        history, answers = "", []
        for turn in row:
            answers.append(plain(history := f"{history}<u>{turn}<a>"))
            history += answers[-1]
        assert record["text"] == answers[-1]
        assert record.get("answers") == (answers if len(row) > 1 else None)


def test_rows_have_their_own_settings(generate, plain, tmp_path):
    whole = plain("<u>a<a>")
    rows = [
        {"prompt": "a", "temperature": 0, "max_new_tokens": 3, "category": "x"},
        {
            "messages": [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}],
            "temperature": 0,
        },
        {"prompt": "a", "temperature": 0, "stop_strings": whole[2:4]},
        {"prompt": "a"},
    ]
    run = generate("--input", write_rows(tmp_path / "in.jsonl", rows), "--temperature", 3)
    short, chat, stopped, sampled = run.records
    assert short["text"] == whole[:3] and chat["text"] == plain("<s>s<u>a<a>")
    assert (stopped["finish_reason"], stopped["num_generated_tokens"]) == ("stop", 4)
    assert sampled["text"] != whole
    assert "not used: category" in run.err


def test_samples_follow_the_id_and_not_the_position(generate, tmp_path):
    rows = [{"id": name, "prompt": "same"} for name in "abc"]
    rows += [{"id": name, "prompt": "same", "seed": 5} for name in "de"]

    def texts(rows, *flags):
        run = generate("--input", write_rows(tmp_path / "in.jsonl", rows), "--temperature", 2, *flags)
        return {record["id"]: record["text"] for record in run.records}

    first, reseeded = texts(rows), texts(rows, "--seed", 1)
    assert texts(rows[::-1], "--batch-size", 2, "--draft", "ngram") == first
    assert len(set(first.values())) == 4 and first["d"] == first["e"]
    assert [name for name in "abcde" if reseeded[name] == first[name]] == ["d", "e"]


def test_bad_rows_get_error_records_and_the_job_goes_on(generate, plain, monkeypatch):
    bad = {
        "{oops": "invalid JSON",
        '{"prompt": ""}': "empty",
        json.dumps({"prompt": "x" * (CONTEXT + 1)}): str(CONTEXT),
        json.dumps({"turns": ["a", "x" * CONTEXT]}): str(CONTEXT),
        '{"id": "first", "prompt": "b"}': "duplicate id",
        '{"prompt": "a", "top_p": 7}': "top_p",
        '{"prompt": [99999]}': "token",
        '{"messages": [{"role": "robot", "content": "a"}]}': "unknown role",
    }
    feed(monkeypatch, "\n".join(['{"id": "first", "prompt": "a"}', *bad, '{"prompt": "z"}']).encode())
    run = generate("--input", "-")
    first, *failed, last = run.records
    assert (first["text"], last["text"]) == (plain("<u>a<a>"), plain("<u>z<a>"))
    for line, (record, cause) in enumerate(zip(failed, bad.values(), strict=True), 2):
        assert (record["text"], record["finish_reason"]) == (None, "error")
        assert record["error"].startswith(f"line {line}: ") and cause in record["error"]
    assert run.status == 1 and "8 of 10 rows failed" in run.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target ./absent", "./absent is not a folder"),
        ("--draft ./absent", "./absent is not a folder"),
        ("--target .", "no config.json"),
        ("--target broken", "cannot load"),
        ("--device nonsense", "nonsense"),
        ("--top-p 7", "top_p"),
        ("--temperature -1", "temperature"),
        ("--workers 2", "--workers needs --ray"),
        ("--format csv", "need --input"),
        ("--output absent/out.jsonl", "cannot write"),
        ("--output broken", "cannot write"),
        ("--n 4097", "from 1 to 4,096"),
        ("--logit-bias [1]", "token ids and numbers"),
        ('--logit-bias {"999":1}', "outside the vocabulary"),
        ("--top-k -2", "top_k"),
        ("--no-quoting", "need --input"),
        ("--n 2 --temperature 0", "do_sample"),
        ("--json-schema absent.json", "absent.json"),
        ("--json-schema broken/config.json", "a JSON object"),
        ("--regex a --choices b", "cannot be combined"),
        ("--system a --raw", "--system needs a chat template"),
        ("--keep text", "a record has that field"),
        ("--keep response --output-format openai", "a record has that field"),
        ("--keep typo", "no row has the field typo"),
        ("--template {a}{typo}", "no row has the field typo"),
        ("--output - --resume", "--resume needs"),
    ],
)
def test_a_job_that_cannot_start_says_why_and_leaves_nothing(generate, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/config.json").write_text("{")
    run = generate("--prompt", "a", "--output", "out.jsonl", *flags.split())
    assert run.status == 2 and message in run.err and len(run.err.splitlines()) == 1
    assert os.listdir() == ["broken"]


@pytest.mark.parametrize("data", [b"", b"\n\n"])
def test_empty_input(generate, tmp_path, monkeypatch, data):
    (tmp_path / "in.jsonl").write_bytes(data)
    feed(monkeypatch, data)
    for run in (generate("--input", tmp_path / "in.jsonl"), generate("--input", "-")):
        assert run.status == 2 and "has no rows" in run.err


class Hub(BaseHTTPRequestHandler):
    """Answers with the error that the model's name asks for."""

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


# The Hub's client reads its address when it is imported, and sleeps between its tries.
IMPATIENT = """
import sys, time
time.sleep = lambda _: None
from batchspec.cli import main
print(*(main(["generate", "--target", name, "--prompt", "a"]) for name in sys.argv[1:]))
"""


@pytest.mark.parametrize(
    "messages",
    [{"some/gated": "is gated", "some/typo": "neither a folder nor"}, {"no/network": "cannot be reached"}],
)
def test_hub_faults_are_one_line(tmp_path, messages):
    with HTTPServer(("127.0.0.1", 0), Hub) as server, socket.socket() as deaf:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1] if "no/network" in messages else server.server_port
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "no_proxy": "127.0.0.1"}
        env |= {"HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        arguments = [sys.executable, "-c", IMPATIENT, *messages]
        run = subprocess.run(arguments, env=env, capture_output=True, text=True)
        server.shutdown()
    assert run.stdout.split() == ["2"] * len(messages)
    for line, (name, message) in zip(run.stderr.splitlines(), messages.items(), strict=True):
        assert line.startswith(f"batchspec: {name} ") and message in line


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_no_space_left(generate):
    run = generate("--prompt", "a", "--output", "/dev/full")
    assert run.status == 2 and "No space left" in run.err


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_the_status_is_kept_when_its_message_cannot_be_written():
    with open("/dev/full", "w") as full:
        for flags in (["--target=a", "--input=absent"], ["--no-such-flag"]):
            assert subprocess.run([*COMMAND, "generate", *flags], stdout=full, stderr=full).returncode == 2


def test_an_unexpected_error_is_not_taken_for_a_finished_job(generate, monkeypatch):
    monkeypatch.setattr(models, "load", lambda *_: {}["a fault of ours"])
    run = generate("--prompt", "a")
    assert run.status == 2 and "Traceback" in run.err and "a fault of ours" in run.err


def test_a_warning_is_one_plain_line_shown_once(generate, monkeypatch):
    def prompt(*arguments, original=Answerer.prompt):
        warnings.simplefilter("always")
        warnings.warn("the template never\n  reads tools", stacklevel=1)
        return original(*arguments)

    monkeypatch.setattr(Answerer, "prompt", prompt)
    run = generate("--prompt", "a", "--prompt", "b", "--quiet")
    assert (run.status, run.err) == (0, "warning: the template never reads tools\n")


@pytest.mark.parametrize("format", OUTPUT_FORMATS)
def test_the_summary_counts_the_rows_that_were_cut_off(generate, tmp_path, format):
    rows = [{"json_schema": {"const": "too long for six tokens"}, "n": n} for n in (1, 2)] + [{"regex": "a"}]
    path = write_rows(tmp_path / "in.jsonl", [*(row | {"prompt": "a"} for row in rows), {}])
    flags = ("--input", path, "--output", tmp_path / "out", "--output-format", format, "--resume")
    for run in (generate(*flags), generate(*flags)):
        assert "2 of 4 rows were cut off by --max-new-tokens" in run.err.splitlines()[-2]


def test_a_reader_that_leaves_ends_the_job_silently(generate, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        run = generate("--prompt", "a", "--quiet")
    assert (run.status, run.err) == (141, "")


@pytest.mark.parametrize(
    ("header", "row"),
    [("", "{}\n"), ("", '{{"prompt": "{}"}}\n'), ("prompt,seed\n", "{},1\n"), ("[", '{{"prompt": "{}"}},\n')],
)
def test_a_row_on_a_pipe_is_answered_before_the_next_is_sent(generate, plain, monkeypatch, header, row):
    (reading, sending), (hearing, writing), heard = os.pipe(), os.pipe(), []

    def talk():
        with open(sending, "wb", buffering=0) as questions, open(hearing) as answers:
            for start, prompt in zip([header, "", ""], "abc", strict=True):
                questions.write((start + row.format(prompt)).encode())
                if not select.select([answers], [], [], 120)[0]:
                    return
                heard.append(json.loads(answers.readline())["text"])
            questions.write(b"]" * (header == "["))

    thread = threading.Thread(target=talk, daemon=True)
    thread.start()
    with open(reading) as stdin, open(writing, "w") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", stdin)
        patch.setattr(sys, "stdout", stdout)
        assert generate("--input", "-", "--raw").status == 0
    thread.join()
    assert heard == [plain(prompt) for prompt in "abc"]


def test_a_fault_on_a_pipe_stops_the_job(generate, monkeypatch):
    reading, sending = os.pipe()
    os.write(sending, b'["a", "b"')
    os.close(sending)
    with open(reading) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        run = generate("--input", "-")
    assert run.status == 2 and "cut short" in run.err


def test_a_row_that_fails_while_it_is_decoded_spoils_no_other(target):
    decoder, records = models.load(target, "ngram", {"device": "cpu"}), []
    decoder.target.get_input_embeddings().weight.data[200] = float("nan")
    rows = [InputRow(n, n, n, [prompt]) for n, prompt in enumerate([[5], [5, 200], [6]], 1)]
    answerer = Answerer(decoder, {"max_new_tokens": 4, "num_return_sequences": 3}, raw=True)
    answerer.answer(rows, records.append)
    bad, *good = records
    assert (bad["row"], bad["text"], bad["finish_reason"]) == (2, None, "error")
    assert bad["error"].startswith("line 2: ") and "NaN" in bad["error"]
    alone = []
    answerer.answer(rows[::2], alone.append)
    assert good == alone


def test_a_log_probability_of_nan_is_written_as_json(target):
    decoder, records = models.load(target, None, {"device": "cpu"}), []
    decoder.target.get_input_embeddings().weight.data[200] = float("nan")
    settings = {"max_new_tokens": 1, "top_logprobs": 1, "prompt_logprobs": True}
    for format in OUTPUT_FORMATS.values():
        answerer = Answerer(decoder, settings, raw=True, format=format)
        answerer.answer([InputRow(1, turns=[[5, 200, 6]])], records.append)
    assert records[0]["logprobs"] == [None] and "NaN" not in json.dumps(records)


def test_rows_are_pulled_as_needed_and_nothing_accumulates(draft):
    decoder = models.load(draft, None, {"batch_size": 4, "window": 8, "device": "cpu"})
    pulled, ahead, objects = 0, [], []

    def rows():
        nonlocal pulled
        for pulled in range(1, 601):
            yield InputRow(
                pulled, pulled, turns=["a", "b"][: 1 + pulled % 2], error="bad" if pulled % 3 else None
            )

    def emit(record):
        ahead.append(pulled - len(ahead))
        if len(ahead) in (120, 570):
            gc.collect()
            objects.append(len(gc.get_objects()))

    Answerer(decoder, {"max_new_tokens": 1}, raw=True).answer(rows(), emit)
    assert len(ahead) == 600 and max(ahead) <= 20
    # 150 rows were decoded in between, so one object kept for each would show.
    assert objects[1] - objects[0] < 75


def test_compare(command, target, tmp_path):
    path = write_rows(tmp_path / "in.jsonl", [{"turns": ["a", "b"]}, {"prompt": "c"}, {"prompt": ""}])
    flags = ("compare", "--target", target, "--draft", target, "--input", path, "--max-new-tokens", 5)
    run = command(*flags, "--limit", 2)
    assert run.status == 0 and "2 prompts" in run.out and "exact match    100.0%" in run.out
    run = command(*flags)
    assert run.status == 2 and "line 3: the prompt is empty" in run.err


@pytest.mark.parametrize(("quantization", "tried"), [("auto", ["ngram", "self"]), ("none", ["ngram"])])
def test_compare_tries_the_drafts_that_need_no_model(command, target, quantization, tried):
    flags = ("--target", target, "--draft-quantization", quantization, "--prompt", "a", "--max-new-tokens", 4)
    found = json.loads(command("compare", *flags, "--json").out)["decoders"]
    assert [(row["draft"], row["exact_match"]) for row in found] == [(name, 1) for name in (None, *tried)]


def test_compare_ranks_every_draft_beside_none(command, target):
    flags = ("--target", target, "--draft", target, "--draft", "ngram", "--draft-quantization", "none")
    flags += ("--num-draft-tokens", 2, "--prompt", "a", "--max-new-tokens", 6)
    run = command("compare", *flags, "--json")
    found = json.loads(run.out)
    plain, same, ngram = found["decoders"]
    assert [row["draft"] for row in found["decoders"]] == [None, target, "ngram"]
    assert (plain["stats"]["draft_acceptance_rate"], plain["stats"]["mean_acceptance_length"]) == (None, None)
    assert same["stats"]["draft_acceptance_rate"] == 1 and found["recommendation"].startswith("Use ")
    assert plain["texts"] == same["texts"] == ngram["texts"]
    assert {row["exact_match"] for row in found["decoders"]} == {1}

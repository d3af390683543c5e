import json
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import sys
import time

import pytest
import torch

from batchspec.cli import main
from batchspec.jobs.output import Output
from tests.jobs.conftest import read, write_rows
from tests.jobs.test_generate import feed
from tests.jobs.tiny import save_model

ROWS = [{"id": f"r{i}", "prompt": f"question {i}" * (1 + i % 3)} for i in range(8)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def job(generate, tmp_path, out):
    path = write_rows(tmp_path / "in.jsonl", ROWS)
    return lambda *flags: generate("--input", path, "--output", out, "--temperature", 1, *flags)


def keep_lines(path, count, tail=b""):
    kept = b"".join(path.read_bytes().splitlines(keepends=True)[:count])
    path.write_bytes(kept + tail)
    return kept


def test_an_existing_file_needs_overwrite(job, out):
    out.write_text("precious\n" * 1000)
    for flags, message in [
        ((), "exists"),
        (("--resume",), "cannot resume"),
        (("--overwrite", "--top-p", 7), "top_p"),
    ]:
        run = job(*flags)
        assert run.status == 2 and message in run.err
        assert out.read_text() == "precious\n" * 1000
    assert job("--overwrite").status == 0
    assert [record["id"] for record in read(out)] == [row["id"] for row in ROWS]
    assert json.loads(out.with_name("out.jsonl.job").read_text())["format_version"] == 1


def test_the_input_is_never_the_output(job, tmp_path, out):
    out.symlink_to(tmp_path / "in.jsonl")
    assert "same file" in job("--overwrite").err
    assert len(out.read_text().splitlines()) == len(ROWS)


@pytest.mark.parametrize(
    "flags",
    [
        "--input q.job --output q",
        "--input link --output q",
        "--input q.job --output linked",
        "--input q.job --output q.job/",
        "--input q.job --output q/.",
        "--input - --output q",
        "--input - --output q.job",
        "--prompt a --json-schema q.job --output q",
        "--prompt a --chat-template-kwargs q.job --output q.job",
        "--prompt a --draft . --output config.json",
    ],
)
def test_nothing_that_a_job_reads_is_written(generate, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    write_rows("q.job", ROWS[:1])
    os.symlink("q.job", "link")
    os.link("q.job", "linked.job")
    os.link("q.job", "config.json")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with open("q.job") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        run = generate(*flags.split(), "--overwrite")
    assert run.status == 2 and "same file" in run.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_standard_output_is_not_appended_to_the_input(generate, tmp_path, monkeypatch):
    path = write_rows(tmp_path / "in.jsonl", ROWS)
    with open(path, "a") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        run = generate("--input", path)
    assert "same file" in run.err and len(path.read_text().splitlines()) == len(ROWS)


def test_resume_goes_by_the_content_of_a_settings_file(job, tmp_path, out):
    path = tmp_path / "variables.json"
    path.write_text('{"a": 1, "b": 2}')
    job("--chat-template-kwargs", path)
    keep_lines(out, 3)
    path.write_text('{"b": 2, "a": 1}')
    assert "has changed: chat_template_kwargs" in job("--chat-template-kwargs", path, "--resume").err
    assert job("--chat-template-kwargs", '{"a":1,"b":2}', "--resume").status == 0


def test_resume_finishes_exactly_the_missing_rows(job, out):
    assert job("--resume").status == 0
    whole = read(out)
    tails = [(0, b""), (0, b'{"id'), (3, b""), (3, b'{"id": "\xc3'), (3, b"\0" * 99), (7, b"\0\0\n")]
    for count, tail in [*tails, (8, b""), (8, b"{"), (7, None)]:
        # None stands for a whole record that lacks its newline.
        kept = keep_lines(out, count, out.read_bytes().splitlines()[count] if tail is None else tail)
        run = job("--resume", "--batch-size", 3, "--draft", "ngram")
        assert run.status == 0 and read(out) == whole and out.read_bytes().startswith(kept), (count, tail)
        assert ("already written" if count == 8 else f"\n{8 - count} row") in run.err


def test_errors_and_duplicates_survive_a_resume(job, tmp_path, out):
    write_rows(tmp_path / "in.jsonl", [ROWS[0], ROWS[0], {"prompt": ""}, ROWS[1]])
    job()
    whole = read(out)
    # The duplicate's record is written before that of the row whose id it has.
    assert json.loads(keep_lines(out, 1))["row"] == 2
    run = job("--resume")
    assert read(out) == whole and run.status == 1 and "2 of 4 rows failed" in run.err


def test_resume_refuses_changed_settings(job, out):
    changes = "--seed 1|--temperature 0.5|--max-new-tokens 7|--stop x|--raw|--exact|--dtype bfloat16"
    changes += "|--system x|--template {prompt}|--keep prompt|--output-format openai|--num-return-sequences 2"
    changes += '|--choices a b|--top-logprobs 2|--chat-template-kwargs {"a":1}|--attn-implementation eager'
    changes += '|--logit-bias {"1":1}|--quoting'
    job()
    keep_lines(out, 3, b"{")
    before = out.read_bytes()
    for flags in map(str.split, changes.split("|")):
        run = job("--resume", *flags)
        assert run.status == 2 and flags[0][2:].replace("-", "_") in run.err.partition("has changed")[2], (
            flags
        )
        assert out.read_bytes() == before


def test_resume_goes_by_the_content_of_input_and_model(job, target, tmp_path, out):
    job()
    keep_lines(out, 3)
    moved = shutil.copytree(target, tmp_path / "moved")
    assert job("--resume", "--target", moved).status == 0
    save_model(moved, seed=9, layers=2)
    assert "has changed: target was" in job("--resume", "--target", moved).err
    write_rows(tmp_path / "in.jsonl", [*ROWS[:-1], {**ROWS[-1], "id": "r9"}])
    assert "has changed: input was" in job("--resume").err


def test_a_cached_model_is_known_by_the_commit_of_its_revision(job, target, tmp_path, out, monkeypatch):
    # The Hub's client makes a request for its telemetry, even when it is to use only local files.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("it went online"))
    model = tmp_path / "cache/models--some--model"
    (model / "refs").mkdir(parents=True)
    for revision in "ab":
        (model / "refs" / revision).write_text(revision * 40)
        shutil.copytree(target, model / "snapshots" / (revision * 40))
    flags = ("--target", "some/model", "--cache-dir", model.parent, "--local-files-only", "--resume")
    assert job(*flags, "--revision", "a").status == 0
    keep_lines(out, 3)
    assert f"target was {'a' * 40} and is now {'b' * 40}" in job(*flags, "--revision", "b").err
    assert job(*flags, "--revision", "c").err.endswith("is not a folder or in the local cache\n")


def test_resume_from_standard_input(job, tmp_path, out, monkeypatch):
    data = (tmp_path / "in.jsonl").read_bytes()
    feed(monkeypatch, data)
    job("--input", "-")
    whole = read(out)
    keep_lines(out, 3)
    feed(monkeypatch, data.upper())
    assert "has changed: input was" in job("--input", "-", "--resume").err
    feed(monkeypatch, data)
    assert job("--input", "-", "--resume").status == 0 and read(out) == whole


def test_damage_in_the_middle_is_reported(job, out):
    job()
    whole, lines = read(out), out.read_text().splitlines(keepends=True)
    out.write_text("".join([lines[0], "junk\n", *lines[2:]]))
    assert "line 2 of" in job("--resume").err
    out.write_text("".join([lines[0], *lines[2:]]))
    assert job("--resume").status == 0 and read(out) == whole


def test_an_input_that_changes_during_the_job_stops_it(job, tmp_path, monkeypatch):
    write = Output.write
    monkeypatch.setattr(Output, "write", lambda *a: write_rows(tmp_path / "in.jsonl", ROWS[1:]) and write(*a))
    run = job("--batch-size", 1, "--window", 1)
    assert run.status == 2 and "changed while" in run.err


def start(arguments, log, max_file_size=resource.RLIM_INFINITY):
    """Runs the command in a fork of this process, since a new one would spend seconds importing torch."""

    def child():
        torch.set_num_threads(1)  # a fork has none of its parent's threads
        # A shell starts background commands with SIGINT ignored, and children inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
        with open(log, "a", buffering=1) as sys.stderr:
            status = main(list(map(str, arguments)))
        sys.exit(status)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    return process


def test_a_job_survives_a_full_disk_ctrl_c_and_kill(generate, target, tmp_path, out):
    path, log = write_rows(tmp_path / "in.jsonl", [{"prompt": f"q{i}"} for i in range(150)]), tmp_path / "log"
    flags = ["--input", path, "--temperature", "1", "--max-new-tokens", "4", "--device", "cpu", "--exact"]
    expected = generate(*flags, "--batch-size", 32).records
    flags += ["--output", out, "--resume"]
    arguments = ["generate", "--target", target, *flags, "--batch-size", "1"]

    # A limit on file size fails a write part-way, as a full disk does. Then standard error is on it too.
    for size, more in [(2000, []), (2500, ["--quiet"])]:
        (process := start([*arguments, *more], log, size)).join(300)
        assert process.exitcode == 2 and out.stat().st_size == size
        assert "--resume" in log.read_text() and "Traceback" not in log.read_text()
        os.truncate(log, 2500)

    for how, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        size, process = out.stat().st_size, start(arguments, log)
        try:
            while out.stat().st_size < size + 300 and process.is_alive():
                time.sleep(0.002)
            os.kill(process.pid, signal.SIGSTOP)
            rival = generate(*flags[:-1], "--overwrite")
            os.kill(process.pid, how)
            os.kill(process.pid, signal.SIGCONT)
            process.join(300)
        finally:
            process.kill()
        assert process.exitcode == status and "Traceback" not in log.read_text()
        assert rival.status == 2 and "another job is writing" in rival.err

    assert out.read_text().count("\n") < len(expected)
    assert generate(*flags, "--batch-size", 32).status == 0
    assert read(out) == expected

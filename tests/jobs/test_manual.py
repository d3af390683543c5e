"""Every example in the manual, in order, with tiny models for the named ones."""

import contextlib
import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from batchspec.jobs.local_ray import local_cluster
from batchspec.jobs.settings import ROW_SETTINGS, SETTINGS
from tests.jobs.conftest import environment, read

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/jobs.md").read_text()
# The shell hands each command to this process, since a new one would spend seconds importing torch.
PRELUDE = r"""
set -eo pipefail
exec 3<&0 4>&1 </dev/null >&2
batchspec() { cat > .input; printf '%s\0' "$@" > .arguments; echo >&4; read status <&3; return "$status"; }
"""


@pytest.fixture
def run_examples(command, target, draft, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.chdir(tmp_path)

    def run_in_shell(code):
        pipes, log = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, ""
        with subprocess.Popen(["bash", "-c", PRELUDE + code], text=True, **pipes) as shell:
            for _ in shell.stdout:
                with (
                    subprocess.Popen(["cat", ".input"], stdout=subprocess.PIPE, text=True) as writer,
                    mock.patch.object(sys, "stdin", writer.stdout),
                ):
                    run = command(*Path(".arguments").read_text().split("\0")[:-1])
                log += run.err
                print(run.status, file=shell.stdin, flush=True)
        assert shell.returncode == 0, code + log

    def run_examples(text):
        text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", draft)
        text = re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", target, text)
        for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            if language == "bash":
                run_in_shell(code)
            else:
                assert language == "python"
                with local_cluster() if "import ray" in code else contextlib.nullcontext():
                    exec(code, {})

    return run_examples


def test_the_readmes_jobs(run_examples):
    run_examples((ROOT / "README.md").read_text().partition("\n## Jobs\n")[2].partition("\n## ")[0])
    assert [list(json.loads(record["text"])) for record in read("products.jsonl")] == [["product"]] * 2
    labels = read("labels.jsonl")
    assert {record["text"] for record in labels} <= {"positive", "negative"} and "kettle" in labels[0][
        "review"
    ]
    assert json.loads(Path("results.jsonl").read_text())["response"]["body"]["choices"][0]["message"][
        "content"
    ]


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
def test_examples(run_examples):
    run_examples(MANUAL)
    assert [record["id"] for record in read("on-ray.jsonl")] == [
        record["id"] for record in read("answers.jsonl")
    ]


def test_every_flag_and_setting_is_documented(command):
    helps = command("generate", "--help").out + command("compare", "--help").out
    flag = r"--(?:no-(?!repeat))?([a-z][a-z-]*)"
    settings = {name.replace("_", "-") for name in SETTINGS if name not in ("do_sample", "stop_strings")}
    assert set(re.findall(flag, helps)) == set(re.findall(flag, MANUAL)) | settings
    assert all(f"`{name}`" in MANUAL for name in ROW_SETTINGS)

"""Every example in the manual, in order, with tiny models for the named ones."""

import contextlib
import importlib.util
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from batchspec.jobs.local_ray import local_cluster
from batchspec.jobs.settings import ROW_SETTINGS, SETTINGS
from tests.jobs.conftest import COMMAND, environment, read

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/jobs.md").read_text()


@pytest.fixture
def run_examples(target, draft, tmp_path, monkeypatch):
    env = environment()
    monkeypatch.setenv("PYTHONPATH", env["PYTHONPATH"])
    monkeypatch.chdir(tmp_path)

    def run_examples(text):
        text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", draft)
        text = re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", target, text)
        for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            if language == "bash":
                script = f'set -eo pipefail\nbatchspec() {{ {shlex.join(COMMAND)} "$@"; }}\n{code}'
                run = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
                assert run.returncode == 0, code + run.stderr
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

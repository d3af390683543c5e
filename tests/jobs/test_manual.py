"""Every example in the manual, in order, with tiny models for the named ones."""

import contextlib
import importlib.util
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from batchspec.jobs.local_ray import local_cluster
from batchspec.jobs.settings import SETTINGS
from tests.jobs.conftest import COMMAND, environment, read

MANUAL = (Path(__file__).parents[2] / "docs/jobs.md").read_text()


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
def test_examples(target, draft, tmp_path, monkeypatch):
    text = MANUAL.replace("HuggingFaceTB/SmolLM2-1.7B-Instruct", target)
    text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", draft)
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert {language for language, _ in blocks} == {"bash", "python"}
    env = environment()
    monkeypatch.setenv("PYTHONPATH", env["PYTHONPATH"])
    monkeypatch.chdir(tmp_path)
    for language, code in blocks:
        if language == "bash":
            script = f'set -eo pipefail\nbatchspec() {{ {shlex.join(COMMAND)} "$@"; }}\n{code}'
            run = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
            assert run.returncode == 0, code + run.stderr
        else:
            with local_cluster() if "import ray" in code else contextlib.nullcontext():
                exec(code, {})
    assert [record["id"] for record in read("on-ray.jsonl")] == [
        record["id"] for record in read("answers.jsonl")
    ]


def test_every_flag_and_setting_is_documented(command):
    helps = command("generate", "--help").out + command("compare", "--help").out
    documented = set(re.findall(r"--[a-z][a-z-]+", MANUAL)) | {"--no-sort-by-length"}
    assert set(re.findall(r"--[a-z][a-z-]+", helps)) == documented
    assert all(f"`{name}`" in MANUAL for name in SETTINGS)

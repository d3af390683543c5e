import gc
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from batchspec.cli import main
from batchspec.jobs.local_ray import LOOPBACK_ONLY
from tests.images.tiny import picture, save
from tests.jobs.tiny import save_model

# Some tests import Ray before they start a cluster.
os.environ.update(LOOPBACK_ONLY)
# By default Ray's workers give way to every other test, and this one waits.
os.environ.update(RAY_worker_niceness="0")

COMMAND = [sys.executable, "-m", "batchspec"]
ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/jobs.md").read_text()
# The shell hands each command to this process, since a new one would spend seconds importing torch.
PRELUDE = r"""
set -eo pipefail
exec 3<&0 4>&1 </dev/null >&2
batchspec() { cat > .input; printf '%s\0' "$@" > .arguments; echo >&4; read status <&3; return "$status"; }
"""


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def records(self):
        return parse(self.out)


def environment():
    """For a process in another directory, where a relative PYTHONPATH would find nothing."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def parse(text):
    return sorted(map(json.loads, text.splitlines()), key=lambda record: record["row"])


def read(path):
    return parse(Path(path).read_text(encoding="utf-8"))


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="package", autouse=True)
def quick_collections():
    """Keeps the libraries' objects out of garbage collections, each of which would take half a second."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("target"), seed=0, layers=2)


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("draft"), seed=1)


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return save("idefics3", tmp_path_factory.mktemp("vision"))


@pytest.fixture
def command(capsys):
    """Runs the command in this process."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return Run(status, *capsys.readouterr())

    return run


@pytest.fixture
def generate(command, target):
    """Later flags replace earlier ones."""
    return lambda *flags: command(
        "generate", "--target", target, "--device", "cpu", "--max-new-tokens", 6, *flags
    )


@pytest.fixture
def run_examples(command, target, draft, vision_model, tmp_path, monkeypatch):
    """Runs the examples of a page in order, with tiny models for the named ones, beside two scans."""
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    for number in (1, 2):
        picture(number).save(f"scans/page-{number}.png")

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
        text, names = re.sub(r"HuggingFaceTB/SmolVLM-\w+-Instruct", vision_model, text), {}
        for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            if language == "bash":
                run_in_shell(code)
            else:
                assert language == "python"
                exec(code, names)

    return run_examples

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from batchspec.cli import main
from batchspec.jobs.local_ray import LOOPBACK_ONLY
from tests.jobs.tiny import save_model

# Some tests import Ray before they start a cluster.
os.environ.update(LOOPBACK_ONLY)
# By default Ray's workers give way to every other test, and this one waits.
os.environ.update(RAY_worker_niceness="0")

COMMAND = [sys.executable, "-m", "batchspec"]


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


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("target"), seed=0, layers=2)


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("draft"), seed=1)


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

"""Jobs and `batchspec check` on packed targets."""

import json
import os
import pickle
from pathlib import Path

import pytest

from batchspec import cli
from batchspec.jobs import flags
from tests.checkpoints.support import calm
from tests.checkpoints.writers import write_gguf
from tests.decoding.models import TEXT_VOCAB
from tests.jobs.conftest import read, write_rows
from tests.jobs.test_check import sections

pytestmark = pytest.mark.eager


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, layers in (("model.gguf", 2), ("small.gguf", 1)):
        write_gguf(Path(name), calm(vocab_size=TEXT_VOCAB, num_hidden_layers=layers), vocabulary=True)
    write_rows("rows.jsonl", [{"prompt": text} for text in ("a", "bc", "def")])


@pytest.mark.parametrize("kind", ["gguf", "rounded"])
def test_a_job_resumes_only_on_the_same_weights(generate, kind):
    first, same, other = {
        "gguf": (
            "--target model.gguf",
            "--target . --gguf-file model.gguf --draft small.gguf",
            "--target small.gguf",
        ),
        "rounded": ("--quantization int8", "--quantization int8 --draft self", "--quantization int4"),
    }[kind]
    job = "--input rows.jsonl --output out.jsonl"
    assert generate(*f"{job} {first}".split()).status == 0
    whole, output = read("out.jsonl"), Path("out.jsonl")
    output.write_text(json.dumps(whole[0]) + "\n")
    refused = generate(*f"{job} {other} --resume".split())
    assert refused.status == 2 and ("target" if kind == "gguf" else "quantization") in refused.err
    assert generate(*f"{job} {same} --resume".split()).status == 0
    assert read("out.jsonl") == whole


def test_a_worker_finds_the_files_from_another_directory(monkeypatch):
    arguments = ["generate", "--target", "model.gguf", "--draft", "small.gguf", "--prompt", "a"]
    load = pickle.dumps(cli._job(flags.parser().parse_args([*arguments, "--device", "cpu"])).remote_loader())
    monkeypatch.chdir("..")
    assert pickle.loads(load)().decoder.target.name_or_path.endswith("model.gguf")


def test_mistakes(generate):
    os.truncate("small.gguf", 9000)
    for more, message in [
        ("--target absent.gguf", "absent.gguf is not a file"),
        ("--target .", "name its GGUF file"),
        ("--target model.gguf --draft small.gguf", "small.gguf is cut short"),
        ("--target model.gguf --gguf-file small.gguf", "cannot name another"),
        ("--target model.gguf --quantization int4", "is for float checkpoints"),
        ("--target model.gguf --output model.gguf --overwrite", "are the same file"),
    ]:
        run = generate("--prompt", "a", *more.split())
        assert run.status == 2 and message in run.err and "Traceback" not in run.err


def test_check_says_what_is_packed(command, target):
    given = "--target", target, "--quantization", "int4", "--draft", "small.gguf", "--device", "cpu"
    ours, draft = sections(command("check", *given).out).values()
    assert "% in 4 bits" in ours["weights"] and "% in 8 bits" in ours["weights"]
    assert draft["weights"] == "packed, 0 MB: 100% in 8 bits" and "int8" not in draft
    assert ours["native forward"] == draft["native forward"] == "yes" and ours["exact"].startswith("yes")

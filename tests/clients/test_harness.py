"""`--model batchspec` gives each kind of task what the harness's `hf` model gives it."""

import json
import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import lm_eval
import pytest
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from batchspec.harness import BatchspecLM
from tests.jobs.conftest import environment
from tests.jobs.tiny import save_model

WORDS = ["red", "rest", "r", "green tea"]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": WORDS,
        "doc_to_target": "a",
        "num_fewshot": 2,
    },
    "score": {"output_type": "loglikelihood", "doc_to_target": "q"},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{q * 9}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "q",
        "generation_kwargs": {"until": list("aeiou"), "max_gen_toks": 12},
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    rows = [{"q": f"Question {n}: {'why ' * n}", "a": n % 4} for n in range(8)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder)}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "q"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    save_model(folder / "target", layers=2)
    save_model(folder / "draft", seed=1)
    return folder


def responses(model, arguments, folder, **more):
    manager = TaskManager(include_path=folder, include_defaults=False)
    found = lm_eval.simple_evaluate(
        model, arguments, list(TASKS), task_manager=manager, bootstrap_iters=0, **more
    )
    return {
        name: [each for sample in found["samples"][name] for (each,) in sample["resps"]] for name in TASKS
    }


@pytest.mark.parametrize(("reading", "chat"), [("max_length=64", False), ("think_end_token=K", True)])
def test_every_kind_of_request_gets_the_answer_of_the_hf_model(folder, reading, chat):
    """The short context cuts prompts, and splits the rolling texts into windows."""
    arguments = f"pretrained={folder / 'target'},{reading}"
    stock = responses("hf", arguments, folder, device="cpu", apply_chat_template=chat)
    ours = responses(
        "batchspec",
        f"{arguments},draft={folder / 'draft'},num_draft_tokens=2",
        folder,
        batch_size=3,
        apply_chat_template=chat,
    )
    assert ours["write"] == stock["write"] and len({len(text) for text in ours["write"]}) > 1
    assert ours["roll"] == pytest.approx(stock["roll"], rel=1e-5)
    for name in ("choose", "score"):
        assert ours[name] == [(pytest.approx(total, abs=1e-3), greedy) for total, greedy in stock[name]]


def test_the_command_and_the_entry_point(folder):
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ((name, value),) = project["entry-points"]["lm_eval.models"].items()
    assert EntryPoint(name, value, "lm_eval.models").load() is get_model(name) is BatchspecLM
    flags = f"--model batchspec --model_args pretrained={folder / 'target'},draft=ngram --tasks choose.yaml"
    command = [sys.executable, "-m", "batchspec.harness", *flags.split()]
    run = subprocess.run(command, capture_output=True, text=True, env=environment(), cwd=folder)
    assert run.returncode == 0 and "|choose" in run.stdout, run.stderr

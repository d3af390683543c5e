"""Every example of the manual and the README. Those that need a cluster are in test_ray.py."""

import json
import re
from pathlib import Path

from batchspec.jobs.settings import ROW_SETTINGS, SETTINGS
from tests.jobs.conftest import MANUAL, ROOT, read


def test_the_readmes_jobs(run_examples):
    run_examples((ROOT / "README.md").read_text().partition("\n## Jobs\n")[2].partition("\n## ")[0])
    assert [list(json.loads(record["text"])) for record in read("products.jsonl")] == [["product"]] * 2
    assert [record["id"] for record in read("pages.jsonl")] == ["page-1.png", "page-2.png"]
    labels = read("labels.jsonl")
    assert {record["text"] for record in labels} <= {"positive", "negative"} and "kettle" in labels[0][
        "review"
    ]
    assert json.loads(Path("results.jsonl").read_text())["response"]["body"]["choices"][0]["message"][
        "content"
    ]


def test_examples(run_examples):
    run_examples(MANUAL.partition("\n## Ray\n")[0])
    assert [record["finish_reason"] != "error" for record in read("answers.jsonl")] == [True] * 4


def test_every_flag_and_setting_is_documented(command):
    helps = command("generate", "--help").out + command("compare", "--help").out
    flag = r"--(?:no-(?!repeat))?([a-z][a-z-]*)"
    settings = {name.replace("_", "-") for name in SETTINGS if name not in ("do_sample", "stop_strings")}
    assert set(re.findall(flag, helps)) == set(re.findall(flag, MANUAL)) | settings
    assert all(f"`{name}`" in MANUAL for name in ROW_SETTINGS)

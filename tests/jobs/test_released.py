"""Scripts written against the command of d5c2c7d. Later releases may add to this file, and change nothing.

That release wrote version_1/whole.jsonl with the flags of `JOB`. half.jsonl is its start, with a torn line.
"""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import batchspec
from tests.jobs.conftest import read

FOLDER = Path(__file__).parent / "version_1"
MODEL = FOLDER / "model"
JOB = "--max-new-tokens 6 --temperature 0.9 --top-k 20 --stop ~~ --seed 3 --device cpu"


@pytest.fixture
def run(command):
    return lambda flags, *more: command("generate", "--target", MODEL, *flags.split(), *more)


def released_fields(records, expected):
    return [{name: record[name] for name in old} for record, old in zip(records, expected, strict=True)]


def test_a_half_done_job_resumes_to_the_answers_of_that_release(run, tmp_path):
    out = Path(shutil.copytree(FOLDER, tmp_path / "job"), "half.jsonl")
    kept = out.read_text().rpartition("\n")[0]
    files = ("--input", FOLDER / "rows.jsonl", "--output", out, "--resume")
    assert "top_k was 20 and is now 5" in run(f"{JOB} --top-k 5", *files).err
    assert run(f"{JOB} --draft ngram", *files).status == 1
    expected = read(FOLDER / "whole.jsonl")
    assert out.read_text().startswith(kept) and released_fields(read(out), expected) == expected
    assert "already written" in run(JOB, *files).err


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (
            "--dtype float32 --batch-size 2 --num-draft-tokens 3 --schedule eqspec --layout aligned",
            {
                "dtype": "float32",
                "batch_size": 2,
                "num_draft_tokens": 3,
                "schedule": "eqspec",
                "layout": "aligned",
            },
        ),
        (
            "--window 9 --sort-by-length --kv-budget 2MB --backend cpu --exact --layout ragged",
            {
                "window": 9,
                "sort_by_length": True,
                "kv_budget": 2_000_000,
                "backend": "cpu",
                "exact": True,
                "layout": "ragged",
            },
        ),
        (
            "--compile --no-sort-by-length --num-draft-tokens auto --dtype bfloat16",
            {"compile": True, "sort_by_length": False, "num_draft_tokens": "auto", "dtype": "bfloat16"},
        ),
    ],
)
def test_decoder_flags(run, monkeypatch, flags, options):
    seen, load = [], batchspec.Decoder.from_pretrained

    def spy(target, draft, **given):
        seen.append((draft, given))
        return load(target, draft, **given | {"compile": False})

    monkeypatch.setattr(batchspec.Decoder, "from_pretrained", spy)
    assert run(f"--prompt a --max-new-tokens 2 --draft ngram --device cpu {flags}").status == 0
    assert seen == [("ngram", {"device": "cpu", **options})]


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--temperature 0 --top-k 5", {}),
        ("--temperature 5 --top-k 1", {}),
        ("--temperature 5 --top-p 0.0001", {}),
        ("--temperature 5 --min-p 1", {}),
        ("--repetition-penalty 9", {"repetition_penalty": 9.0}),
        ("--no-repeat-ngram-size 1 --min-new-tokens 24", {"no_repeat_ngram_size": 1, "min_new_tokens": 24}),
    ],
)
def test_setting_flags(run, flags, settings):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer("ab", return_tensors="pt").input_ids
    plain, wanted = (model.generate(ids, max_new_tokens=24, **each)[0, 2:] for each in ({}, settings))
    assert plain.equal(wanted) == (not settings)
    (record,) = run(f"--prompt ab --raw --max-new-tokens 24 --device cpu {flags}").records
    assert record["text"] == tokenizer.decode(wanted, skip_special_tokens=True)


def test_input_and_output_flags(run, tmp_path):
    source, out = tmp_path / "in.dat", tmp_path / "out"
    source.write_bytes("My Text\tid\ncafé\tx\n".encode("cp1252"))
    out.write_text("old")
    (whole,) = run("--prompt café --max-new-tokens 6").records
    flags = "--format tsv --encoding cp1252 --prompt-field my_text --overwrite --quiet --max-new-tokens 6"
    done = run(flags, "--input", source, "--output", out, "--stop", "never", f"--stop={whole['text'][3:5]}")
    assert (done.status, done.out, done.err) == (0, "", "")
    (record,) = read(out)
    assert (record["id"], record["text"], record["finish_reason"]) == ("x", whole["text"][:3], "stop")


@pytest.mark.parametrize(
    ("format", "text"),
    [("jsonl", '"a"\n"b"'), ("json", '["a", "b"]'), ("csv", "prompt\na\nb"), ("text", "a\nb")],
)
def test_formats(run, tmp_path, format, text):
    (tmp_path / "in").write_text(text)
    expected = run("--prompt a --prompt b --max-new-tokens 3 --output -").records
    assert run(f"--format {format} --max-new-tokens 3", "--input", tmp_path / "in").records == expected


def test_ray_flags(run):
    assert "--device is cpu or cuda" in run("--prompt a --device cuda:1 --ray --workers 2").err
    assert "--device is cpu or cuda" in run("--prompt a --device cuda:1 --ray auto").err


def test_compare_flags(command):
    flags = "--draft ngram --prompt a --prompt b --prompt c --limit 2 --repeats 2 --max-new-tokens 4 --raw"
    found = json.loads(command("compare", "--target", MODEL, *flags.split(), "--batch-size", 3, "--json").out)
    assert (found["batch_size"], found["max_new_tokens"], found["repeats"]) == (3, 4, 2)
    assert (found["exact_match"], found["partial_match"], found["mismatches"]) == (1, 1, [])
    assert found["speedup"] == found["tokens_per_second"] / found["plain_tokens_per_second"]
    assert len(found["texts"]) == 2 and found["stats"]["rounds"]

"""Scripts written against the commands of d5c2c7d and 7460226. Later releases may only add to this file.

The first wrote version_1/whole.jsonl with the flags of `JOB`. half.jsonl is its start, with a torn line.
The second wrote each `.out` of release_7460226, and the `.job` beside it, with the flags of `LATER_JOBS`.
"""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import batchspec
from batchspec.jobs import models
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


# By input: the flags, the exit status, and the warning of a job that goes on reading as that release did.
LATER_JOBS = {
    "settings.jsonl": (
        "--temperature 0.9 --seed 3 --frequency-penalty 0.5 --no-skip-special-tokens "
        """--chat-template-kwargs '{"a": 1}' --attn-implementation sdpa""",
        1,
        None,
    ),
    "template.csv": (
        "--template 'Rate: {review}' --keep gold_label --system Brief. --regex '[a-z]{4}' --n 2 --logprobs",
        1,
        None,
    ),
    "openai.jsonl": ("--output-format openai", 1, None),
    "titled.txt": ("", 0, "above the header on line 2 are skipped"),
    "sentence.txt": ("", 0, "goes on taking line 2 for the header"),
    "quotes.tsv": ("", 0, "goes on joining the cells and lines"),
    "binary.parquet": ("", 0, "goes on writing Parquet's binary cells as b'...'"),
}


def assert_extends(new, old):
    """All that the old record had is in the new, which may have more."""
    if isinstance(old, dict):
        for name in old.keys() - {"created"}:
            assert_extends(new[name], old[name])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_extends(*pair)
    else:
        assert new == (pytest.approx(old, abs=1e-4) if isinstance(old, float) else old)


@pytest.mark.parametrize("name", LATER_JOBS)
def test_a_half_done_job_of_7460226_resumes_to_its_answers(command, tmp_path, monkeypatch, name):
    shutil.copytree(MODEL, tmp_path / "version_1/model")
    monkeypatch.chdir(shutil.copytree(FOLDER.with_name("release_7460226"), tmp_path / "job"))
    out, (flags, status, warning) = Path(f"{name}.out"), LATER_JOBS[name]
    lines = out.read_bytes().splitlines(keepends=True)
    kept = b"".join(lines[: len(lines) // 3 or 1])
    out.write_bytes(kept + lines[-1][:20])
    common = f"--target ../version_1/model --device cpu --max-new-tokens 6 --input {name} --output {out}"
    run = command("generate", *common.split(), *shlex.split(flags), "--resume", "--draft", "ngram")
    assert run.status == status and out.read_bytes().startswith(kept)
    assert run.err.count(warning or "warning") == bool(warning)
    new, old = (
        sorted(map(json.loads, each), key=lambda record: record["id"])
        for each in (out.read_bytes().splitlines(), lines)
    )
    assert_extends(new, old)


def test_a_job_that_starts_again_is_read_rightly_and_resumes_so(run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER.with_name("release_7460226"), tmp_path / "job"))
    out, flags = Path("sentence.txt.out"), "--input sentence.txt --output sentence.txt.out --max-new-tokens 6"
    run(f"{flags} --overwrite")
    whole = read(out)
    out.write_text(json.dumps(whole[0]) + "\n")
    assert "warning" not in run(f"{flags} --resume").err and read(out) == whole and len(whole) == 4


def test_the_decoder_flags_of_7460226(command, monkeypatch, tmp_path):
    seen, load = [], models.load
    monkeypatch.setattr(models, "load", lambda *given: seen.append(given[2]) or load(*given))
    flags = f"--target {MODEL} --device cpu --revision main --cache-dir {tmp_path} --local-files-only"
    flags += " --trust-remote-code --attn-implementation eager --experts-implementation eager"
    loading = {"device": "cpu", "revision": "main", "cache_dir": str(tmp_path), "local_files_only": True}
    loading |= {"trust_remote_code": True, "attn_implementation": "eager", "experts_implementation": "eager"}
    more = f"--draft {MODEL} --no-cuda-graphs --prefix-sharing --draft-quantization int8"
    checked = command("check", *flags.split(), *more.split())
    assert checked.status == 0 and "layout" in checked.out
    more = "--draft mtp --cuda-graphs --no-prefix-sharing --draft-quantization none --prompt a"
    command("generate", *flags.split(), *more.split())
    assert seen == [
        loading | {"cuda_graphs": False, "prefix_sharing": True, "draft_quantization": "int8"},
        loading | {"cuda_graphs": True, "prefix_sharing": False, "draft_quantization": None},
    ]


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (
            """--json-schema '{"type": "boolean"}' --tools '[{"name": "f"}]' --continue-final-message""",
            {"json_schema": {"type": "boolean"}, "tools": [{"name": "f"}], "continue_final_message": True},
        ),
        (
            "--choices a b --choices c --num-return-sequences 2 --top-logprobs 3 --prompt-logprobs",
            {
                "choices": ["a", "b", "c"],
                "num_return_sequences": 2,
                "top_logprobs": 3,
                "prompt_logprobs": True,
            },
        ),
        (
            "--presence-penalty 1 --skip-special-tokens --no-continue-final-message --output-format jsonl",
            {"presence_penalty": 1, "skip_special_tokens": True, "continue_final_message": False},
        ),
    ],
)
def test_the_setting_flags_of_7460226(run, monkeypatch, flags, settings):
    seen, add = [], batchspec.Engine.add
    monkeypatch.setattr(batchspec.Engine, "add", lambda *given: seen.append(given[1]) or add(*given))
    assert run("--prompt a --max-new-tokens 2", *shlex.split(flags)).status == 0
    assert {name: seen[0].settings[name] for name in settings} == settings


def test_the_compare_flags_of_7460226(command):
    flags = f"--draft ngram --draft {MODEL} --temperature 0.5 --template Say:{{text}} --system s --prompt a"
    found = json.loads(
        command("compare", "--target", MODEL, *flags.split(), "--max-new-tokens=2", "--json").out
    )
    assert [row["draft"] for row in found["decoders"]] == [None, "ngram", str(MODEL)]
    assert (found["temperature"], found["exact_match"]) == (0.5, None)
    assert all(row["texts"] == found["texts"] for row in found["decoders"])
    assert found["stats"]["num_prompt_tokens"] == len("<s>s<u>Say:a<a>")
    assert found["recommended_draft"] in (None, "ngram", str(MODEL)) and found["recommendation"]

"""Each setting does in a job, as a flag and in a row, what it does in the library."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import batchspec
from tests.jobs.conftest import write_rows
from tests.jobs.tiny import TEMPLATE

CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}


@pytest.fixture(scope="module")
def target(target, tmp_path_factory):
    """Its template shows tools and variables, and one of the tokens that it writes is special."""
    folder = shutil.copytree(target, tmp_path_factory.mktemp("chatty") / "model")
    Path(folder, "chat_template.jinja").write_text("{{ mood }}{{ tools or '' }}" + TEMPLATE)
    decoder = batchspec.Decoder.from_pretrained(folder, device="cpu")
    token = decoder.generate([CHAT], max_new_tokens=24)[0].text[-1]
    decoder.tokenizer.add_special_tokens({"pad_token": token})
    decoder.tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def library(target):
    decoder = batchspec.Decoder.from_pretrained(target, device="cpu")
    return lambda prompt=CHAT, **settings: decoder.generate([prompt], **{"max_new_tokens": 24} | settings)


@pytest.fixture
def job(generate, tmp_path):
    return lambda rows, *flags: generate(
        "--input", write_rows(tmp_path / "in.jsonl", rows), "--max-new-tokens", 24, *flags
    )


FLAGS = {
    "--presence-penalty -2": {"presence_penalty": -2},
    "--frequency-penalty 2": {"frequency_penalty": 2},
    f"--json-schema '{json.dumps(SCHEMA)}'": {"json_schema": SCHEMA},
    "--regex [0-9]{3}": {"regex": "[0-9]{3}"},
    "--choices yes --choices no 'not sure'": {"choices": ["yes", "no", "not sure"]},
    """--tools '[{"name": "f"}]'""": {"tools": [{"name": "f"}]},
    """--chat-template-kwargs '{"mood": "glad"}'""": {"chat_template_kwargs": {"mood": "glad"}},
    "--no-continue-final-message": {"continue_final_message": False},
    "--no-skip-special-tokens": {"skip_special_tokens": False},
    """--logit-bias '{"0": 7}'""": {"logit_bias": {"0": 7}},
}


def test_each_setting_as_a_flag_a_field_and_a_cell(job, library):
    (plain,), rows, expected = library(), [], []
    for flags, settings in FLAGS.items():
        (wanted,) = library(**{"sequence_bias": {(0,): 7.0}} if "logit_bias" in settings else settings)
        assert wanted.text != plain.text, flags
        (record,) = job([{"messages": CHAT}], *shlex.split(flags), "--draft", "ngram").records
        assert record["text"] == wanted.text, flags
        cells = {name: item if isinstance(item, str) else json.dumps(item) for name, item in settings.items()}
        rows += [{"messages": CHAT} | own for own in (settings, cells, {})]
        expected += [wanted.text, wanted.text, plain.text]
    assert [record["text"] for record in job(rows).records] == expected


def test_temperature_0_and_top_k_minus_1_override_a_model_that_samples(job, library, target, tmp_path):
    folder = shutil.copytree(target, tmp_path / "model")
    config = {"do_sample": True, "temperature": 5.0, "top_k": 2, "eos_token_id": 256}
    Path(folder, "generation_config.json").write_text(json.dumps(config))
    own = [{"temperature": 0}, {"temperature": 0, "top_k": -1}, {"top_k": -1}, {}]
    run = job([{"messages": CHAT, "seed": 1} | each for each in own], "--target", folder)
    sampled = [library(do_sample=True, temperature=5.0, top_k=k, seed=[1])[0].text for k in (0, 2)]
    assert [record["text"] for record in run.records] == [library()[0].text] * 2 + sampled
    assert sampled[0] != sampled[1]


def test_openais_names_in_a_plain_row(job, library):
    stop = library(skip_special_tokens=False)[0].text[2:4]
    wrapped = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    pairs = [
        ({"max_tokens": 2}, {"max_new_tokens": 2}),
        ({"max_completion_tokens": 3, "max_tokens": 3}, {"max_new_tokens": 3}),
        ({"stop": stop}, {"stop_strings": [stop]}),
        ({"response_format": wrapped}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
    ]
    run = job([{"messages": CHAT} | own for own, _ in pairs])
    assert [record["text"] for record in run.records] == [library(**same)[0].text for _, same in pairs]
    assert "not used" not in run.err


def test_a_rows_grammar_replaces_the_flags(job, library):
    own = [{}, {"regex": "x{2}"}, {"response_format": {"type": "text"}}, {"regex": "("}]
    *good, bad = job([{"messages": CHAT} | each for each in own], "--choices", "only").records
    assert [record["text"] for record in good] == ["only", "xx", library()[0].text]
    assert bad["finish_reason"] == "error" and "regex" in bad["error"]


def test_samples_and_their_log_probabilities(job, library):
    settings = {"seed": 4, "max_new_tokens": 5, "top_logprobs": 3, "prompt_logprobs": True}
    wanted = library(do_sample=True, num_return_sequences=3, **settings | {"seed": [4]})
    record, refused = job([{"messages": CHAT, "n": 3} | settings, {"turns": ["a", "b"], "n": 2}]).records
    assert len({result.text for result in wanted}) == 3 and "several turns" in refused["error"]
    assert record["samples"][0].items() <= record.items()
    assert record["num_prompt_tokens"] == wanted[0].num_prompt_tokens
    assert record["num_generated_tokens"] == sum(len(result.token_ids) for result in wanted)
    assert record["prompt_logprobs"] == pytest.approx(wanted[0].prompt_logprobs, abs=1e-4)
    for sample, result in zip(record["samples"], wanted, strict=True):
        assert sample["text"] == result.text
        assert sample["logprobs"] == pytest.approx(result.logprobs, abs=1e-4)
        for top, expected in zip(sample["top_logprobs"], result.top_logprobs, strict=True):
            assert {each["token_id"]: each["logprob"] for each in top} == pytest.approx(expected, abs=1e-4)


def test_system_template_and_keep(job, library):
    def chat(system, user):
        return [{"role": "system", "content": system}, {"role": "user", "content": user}]

    rows = [{"text": "a", "Gold Label": [1], "note": " "}, {"text": ""}]
    flags = ("--system", "s", "--template", "Say {text}", "--keep", "gold_label", "--keep", "note")
    run = job(rows, *flags, "--keep", "Text")
    good, bad = run.records
    assert good["text"] == library(chat("s", "Say a"))[0].text and "not used" not in run.err
    assert (good["gold_label"], good["note"], good["Text"]) == ([1], " ", "a")
    assert (bad["finish_reason"], bad["gold_label"], bad["Text"]) == ("error", None, "")

    rows = [{"messages": chat("own", "a")}, {"messages": chat("", "a")[1:]}, {"prompt": [1], "tools": [{}]}]
    *good, bad = job(rows, "--system", "s").records
    assert [record["text"] for record in good] == [library(chat(s, "a"))[0].text for s in ("own", "s")]
    assert "tools is for the chat template" in bad["error"]


def test_the_summary_has_the_share_of_cached_prompt_tokens(job):
    rows = [{"prompt": f"{number}", "max_new_tokens": 1} for number in range(4)]
    shared, apart = (
        job(rows, "--system", "x" * 190, "--batch-size", 1, flag).err
        for flag in ("--prefix-sharing", "--no-prefix-sharing")
    )
    assert f" {3 * 196 / (4 * 200):.0%} of prompt tokens cached" in shared
    assert " 0% of prompt tokens cached" in apart


@pytest.mark.parametrize(("suffix", "reader"), [(".csv", "read_csv"), (".parquet", "read_parquet")])
def test_an_output_named_as_a_table_is_told_how_to_become_one(job, tmp_path, suffix, reader):
    pandas = pytest.importorskip("pandas")
    run = job([{"id": "x", "prompt": "a"}], "--quiet", "--output", tmp_path / f"it's{suffix}")
    warning, command = run.err.splitlines()
    assert run.status == 0 and "will hold JSONL" in warning
    exec(shlex.split(command)[2], {})
    table = getattr(pandas, reader)(tmp_path / f"it's.converted{suffix}")
    assert table.to_dict("records") == [json.loads((tmp_path / f"it's{suffix}").read_text())]

"""Jobs with images: a folder, a column, chats' own parts, and where their paths may lead."""

import base64
import functools
import io
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

from batchspec.jobs.images import ImageFolders
from batchspec.jobs.rows import Reader
from batchspec.ray import Generate
from tests.images.test_files import saved
from tests.images.tiny import FIRST, SECOND, chat, oracle, processor
from tests.jobs.conftest import ROOT, read, write_rows

ASK = "read it."


@functools.cache
def answer(*content):
    """Stock's text for one message of texts and images, which are numbers here."""
    one = chat(*(part if isinstance(part, str) else (FIRST, SECOND)[part - 1] for part in content))
    (tokens,) = oracle("idefics3", [one], max_new_tokens=6)
    return processor("idefics3").tokenizer.decode(tokens, skip_special_tokens=True).lstrip(" ")


def texts(records):
    return [record.get("error") or record["text"].lstrip(" ") for record in records]


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


@pytest.fixture
def see(generate, vision_model):
    return functools.partial(generate, "--target", vision_model)


@pytest.fixture
def scans(tmp_path):
    (folder := tmp_path / "scans").mkdir()
    FIRST.save(folder / "1.png")
    (folder / "later").mkdir()
    SECOND.save(folder / "later" / "Zwölf 2.PNG")
    return folder


def test_a_folder_gives_a_row_for_each_image_and_resumes(see, scans):
    assert answer(1, ASK) != answer(2, ASK)
    (scans / "cut.jpg").write_bytes(saved(FIRST, "JPEG")[:700])
    for name in ("._1.png", "notes.pdf"):
        (scans / name).write_text("no image")
    FIRST.save(os.fsencode(scans) + b"/z\xe9.png", "PNG")
    flags = "--input", scans, "--template", ASK, "--output", scans / "out.jsonl", "--resume"
    run = see(*flags)
    assert run.status == 1 and ": .pdf (1)\n" in run.err
    first, cut, *rest = records = read(scans / "out.jsonl")
    assert [record["id"] for record in records] == ["1.png", "cut.jpg", "later/Zwölf 2.PNG", "z\\xe9.png"]
    assert texts([first, *rest]) == [answer(1, ASK), answer(2, ASK), answer(1, ASK)]
    assert "the image cut.jpg cannot be read" in cut["error"]

    (scans / "out.jsonl").write_text(json.dumps(first) + '\n{"id": "cu')
    assert see(*flags, "--draft", "ngram").status == 1 and read(scans / "out.jsonl") == records
    SECOND.resize((9, 9)).save(scans / "1.png")
    assert "the job has changed: input was" in see(*flags).err


def test_labels_over_a_folder(see, scans):
    records = see("--input", scans, "--template", "what is {id}?", "--labels", "a", "b").records
    assert [sum(record["label_probs"].values()) for record in records] == pytest.approx([1, 1])
    assert records[0]["label_probs"] != records[1]["label_probs"]


def test_a_column_of_paths(see, scans):
    second = "later/Zwölf 2.PNG"
    placed = [{"type": "text", "text": "a"}, {"type": "image", "text": None}, {"type": "text", "text": "b"}]
    rows = [
        {"prompt": ASK, "scan": " 1.png "},
        {"prompt": ASK, "scan": None},
        {"prompt": ASK, "scan": json.dumps([second, data_url(FIRST)])},
        {"messages": [{"role": "user", "content": ASK}], "scan": str(scans / second)},
        {"messages": [{"role": "user", "content": placed}], "scan": ["1.png"]},
        {"turns": [ASK, "and?"], "scan": "1.png"},
        {"messages": [{"role": "user", "content": placed}], "scan": ["1.png", "1.png"]},
        {"prompt": [8, 9], "scan": "1.png"},
        {"prompt": ASK, "scan": "none.png"},
    ]
    run = see("--input", write_rows(scans / "in.jsonl", rows), "--image-field", "Scan")
    wanted = [answer(1, ASK), answer(ASK), answer(2, 1, ASK), answer(2, ASK), answer("a", 1, "b")]
    assert texts(run.records[:5]) == wanted and run.records[5]["answers"][0] == run.records[0]["text"]
    causes = "places for 1", "token ids have no place", "the image none.png cannot be read: No such file"
    assert all(cause in error for cause, error in zip(causes, texts(run.records[6:]), strict=True))
    assert "not used" not in run.err


def test_parquet_as_datasets_writes_it(see, scans):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    large = saved(SECOND) + bytes(11_000_000)  # past the limit of a row's text
    cells = [(saved(FIRST), "/elsewhere/a.png"), (large, None), (None, "1.png"), (b"junk", "b.png")]
    images = [{"bytes": content, "path": path} for content, path in cells]
    parquet.write_table(pyarrow.table({"image": [*images, None]}), scans / "in.parquet")
    run = see("--input", scans / "in.parquet", "--image-field", "image", "--template", ASK, "--keep", "image")
    *found, junk, empty = texts(run.records)
    assert found == [answer(1, ASK), answer(2, ASK), answer(1, ASK)]
    assert "the image b.png cannot be read" in junk and empty == "the row has no image"
    assert run.records[0]["image"] == {"bytes": None, "path": "/elsewhere/a.png"}


def test_an_openai_batch_file(see, tmp_path):
    def request(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": ASK}]
        body = {"messages": [{"role": "user", "content": parts}]}
        return {"custom_id": url[:9], "method": "POST", "url": "/v1/chat/completions", "body": body}

    rows = map(request, [data_url(SECOND), "https://example.invalid/a.png"])
    run = see("--input", write_rows(tmp_path / "in.jsonl", rows), "--output-format", "openai")
    good, bad = sorted(map(json.loads, run.out.splitlines()), key=lambda line: line["id"])
    assert good["response"]["body"]["choices"][0]["message"]["content"] == answer(2, ASK)
    assert "is a URL, and batchspec fetches none" in bad["error"]["message"]


def test_every_path_is_confined(scans, tmp_path):
    (outside := tmp_path / "scans too").mkdir()
    FIRST.save(outside / "1.png")
    (scans / "link.png").symlink_to(outside / "1.png")
    (scans / "door").symlink_to(outside)
    (input := scans / "in.jsonl").touch()

    def forms(path):
        yield {"prompt": "a", "image": path}
        yield {"prompt": "a", "image": [{"bytes": None, "path": path}]}
        parts = [{"type": "image", key: path} for key in ("image", "path", "url")]
        for part in [*parts, {"type": "image_url", "image_url": {"url": path}}]:
            messages = [{"role": "user", "content": [part]}]
            yield {"messages": messages}
            yield {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": messages}}
            yield {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": [messages]}}

    def outcomes(path, input, root=None):
        reader = Reader(image_field="image", image_folders=ImageFolders.of(str(input), root))
        rows = [reader.row(1, fields) for fields in forms(path)]
        assert not any(path in repr(row.turns) for row in rows)
        return {row.error or row.images[0].source for row in rows}

    for path in ("../scans too/1.png", str(outside / "1.png"), "link.png", "door/1.png"):
        assert outcomes(path, input) == {f"the image {path} is not under the input's folder or --image-root"}
        assert outcomes(path, scans, str(outside)) == {str(outside / "1.png")}
    assert outcomes("later/../1.png", input) == {str(scans / "1.png")}
    assert outcomes("1.png", input, str(outside)) == {str(outside / "1.png")}
    assert outcomes(str(scans / "1.png"), input, str(outside)) == {str(scans / "1.png")}
    assert "not under" in outcomes(str(scans / "1.png"), "-").pop()


@pytest.mark.parametrize(
    ("name", "text"), [("in.txt", "1.png\n"), ("in.csv", "ID;Path\n7;1.png\n"), ("in.json", '["1.png"]')]
)
def test_a_list_of_paths_in_any_format(name, text, scans):
    reader = Reader(template=ASK, image_field="path", image_folders=ImageFolders.of(None, str(scans)))
    (row,) = reader.read(io.BytesIO(text.encode()), name)
    assert (row.turns, row.images[0].source) == ([ASK], str(scans / "1.png"))


def test_a_job_that_no_row_could_pass_does_not_start(see, scans, target):
    folder, file = ("--input", scans, "--template", ASK), write_rows(scans / "in.jsonl", [{"prompt": "a"}])
    (scans / "empty").mkdir()
    for flags, message in [
        (folder[:2], "say with --template"),
        ((*folder, "--format", "csv"), "need --input FILE"),
        ((*folder, "--input", scans / "empty"), "has no images"),
        ((*folder, "--template", "{text}"), "no row has the field text"),
        ((*folder, "--image-root", file), "is not a folder"),
        ((*folder, "--raw"), "cannot be combined with --raw"),
        ((*folder, "--target", target), "cannot be given images"),
        ((*folder, "--images-kwargs", '{"size": "large"}'), "the processor refused it"),
        (("--input", file, "--image-field", "scan"), "no row has the field scan, which --image-field names"),
    ]:
        run = see(*flags)
        assert (run.status, run.out) == (2, "") and message in run.err


def test_the_ray_stage_takes_paths_bytes_and_arrays(vision_model, scans):
    stage = Generate(vision_model, template=ASK, image_field="image", image_root=str(scans), max_tokens=6)
    cells = ["1.png", {"bytes": saved(SECOND), "path": None}, saved(FIRST), np.asarray(SECOND), "../1.png"]
    out = stage({"image": cells})
    assert out["text"][:4] == [answer(1, ASK), answer(2, ASK)] * 2 and "not under" in out["error"][4]


def test_the_page_on_images(run_examples):
    page = (ROOT / "docs/images.md").read_text()
    run_examples(page)
    for output in re.findall(r"--output (\S+)", page):
        assert Path(output).read_text() and not any("error" in record for record in read(output))

import csv
import datetime
import gzip
import io
import json
import os
import random
from itertools import islice

import pytest

from batchspec.jobs.errors import JobError
from batchspec.jobs.formats.text import MAX_ROW_CHARACTERS
from batchspec.jobs.rows import Reader
from batchspec.jobs.settings import combine, derive_seed

ROWS = [
    {"id": "a", "prompt": "Hello, world; again", "temperature": 0.5},
    {"id": "007", "prompt": 'Say "café" ✅\n\n```\nand \\ stop]}', "temperature": 1.25},
    {"id": "c", "prompt": "one\u2028line", "temperature": 0.0},
]
SENTENCE = "Explain these words: model, prompt, temperature"
EXPECTED = [
    (n, r["id"], [r["prompt"]], {"temperature": r["temperature"]}, None) for n, r in enumerate(ROWS, 1)
]


def read(data, name, **options):
    return list(Reader(**options).read(io.BytesIO(data.encode() if isinstance(data, str) else data), name))


def summary(rows):
    return [(row.number, row.id, row.turns, row.settings, row.error) for row in rows]


def table(delimiter=",", header=("id", "prompt", "temperature"), pad=()):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([[*header, *pad], *([*row.values(), *pad] for row in ROWS)])
    return text.getvalue()


FILES = {
    "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "lines.json": "".join(json.dumps(row) + "\n" for row in ROWS),
    "a.json": json.dumps(ROWS, ensure_ascii=False),
    "indented.json": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": table(),
    "semicolons.CSV": table(";"),
    "a.tsv": table("\t"),
    "tabs.csv": table("\t"),
}
SAVES = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n  \n{text}\n\n \n".encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "ctrl-z": lambda text: f"{text}\n\x1a".encode(),
}


@pytest.mark.parametrize("save", SAVES)
def test_every_format_reads_the_same_however_it_was_saved(save):
    for name, text in FILES.items():
        assert summary(read(SAVES[save](text), name)) == EXPECTED, name
        assert summary(read(SAVES[save](text), "standard input")) == EXPECTED, name
    assert [row.turns for row in read(SAVES[save]('a, b\n\n  "é" \n'), "a.txt")] == [["a, b"], ['  "é"']]


@pytest.mark.parametrize(
    "text",
    [
        table(header=("ID", " Prompt ", "TEMPERATURE")),
        "Our prompts, 2026\n,,\n" + table(),
        '"An unclosed title\n' + table(),
        "sep=;\n" + table(";").replace("0.5", "0,5").replace("1.25", "1,25"),
        table(pad=("", "")),
        table() + ",,\n\ufeffid,prompt,temperature\n",
        "```csv\n" + table() + "```\n",
        table("|"),
    ],
)
@pytest.mark.filterwarnings("ignore:the lines above the header")
def test_tables_as_people_lay_them_out(text):
    assert summary(read(text, "a.csv")) == EXPECTED


def test_commas_in_a_single_column_belong_to_the_prompt():
    rows = read('Prompt\nHello, world; hi\n"two\nlines"\nprompt\n', "a.csv")
    assert [row.turns for row in rows] == [["Hello, world; hi"], ["two\nlines"], ["prompt"]]


@pytest.mark.parametrize(
    "sentence", [SENTENCE, "Which is longer; prompt; id; or both?", "Say id,\xa0prompt, end."]
)
def test_a_sentence_that_names_columns_is_a_prompt(sentence):
    for place in range(4):
        lines = ["One", "Two, three", "Four"]
        lines.insert(place, sentence)
        text = "\n".join(lines)
        for name, data in [("a.txt", text), ("standard input", text), ("a.csv", f"prompt\n{text}")]:
            assert [row.turns for row in read(data, name)] == [[line] for line in lines]


@pytest.mark.parametrize("header", ["id,prompt,Gold Label", "ID, Prompt, Max New Tokens", "id\tprompt\tA b"])
def test_a_text_file_that_begins_with_a_plain_header_is_a_table(header):
    (row,) = read(header + ("\nx\ta\t1" if "\t" in header else "\nx,a,1"), "a.txt")
    assert (row.id, row.turns, row.error) == ("x", ["a"], None)


def test_lines_above_the_header_are_not_skipped_silently():
    with pytest.warns(UserWarning, match="above the header on line 3 are skipped: line 1 is 'kind,text'"):
        assert len(read("kind,text\nanswer,a\nprompt,b\nanswer,c\n", "a.csv")) == 1


def test_a_table_may_have_very_many_columns():
    names = [f"feature number {i}" for i in range(20_000)]
    text = ",".join([*names, "prompt", "id"]) + "\n" + "1," * len(names) + "a,x\n"
    for name in ("a.csv", "standard input"):
        assert summary(read(text, name)) == [(1, "x", ["a"], {}, None)]
    with pytest.raises(JobError, match="line 1: the row is over the limit"):
        read("x" * MAX_ROW_CHARACTERS + ",prompt\n1,a\n", "a.csv")


def test_tsv_without_quoting():
    assert read('id\tprompt\n1\t"Hi" she said\n', "a.tsv")[0].turns == ['"Hi" she said']
    assert read('prompt\n"Hi" she said\n', "a.tsv")[0].turns == ['"Hi" she said']


@pytest.mark.parametrize(
    ("text", "prompts", "quoted"),
    [
        ('id\tprompt\n1\t"To be\n2\tor\n3\t24"', ['"To be', "or", '24"'], "To be\n2\tor\n3\t24"),
        ('prompt\n"To be\nor\n24"', ['"To be', "or", '24"'], "To be\nor\n24"),
        ('prompt\tnote\n"To be\n24"', ['"To be', '24"'], "To be\n24"),
        ('prompt\tnote\n"To be\t24"', ['"To be'], "To be\t24"),
    ],
)
def test_stray_quotes_merge_nothing_in_a_tsv(text, prompts, quoted):
    with pytest.raises(JobError, match=r"line 2: .*--quoting or --no-quoting"):
        read(text, "a.tsv")
    assert [row.turns for row in read(text, "a.tsv", quoting=False)] == [[prompt] for prompt in prompts]
    assert [row.turns for row in read(text, "a.tsv", quoting=True)] == [[quoted]]


def test_kinds_of_prompt():
    messages = [{"role": "user", "content": "hi"}]
    rows = [
        {"messages": [{"role": " User", "content": "hi"}]},
        {"turns": ["a", "b"]},
        {"prompt": [1, 2]},
        "text",
    ]
    assert [row.turns for row in read(json.dumps(rows), "a.json")] == [
        [messages],
        ["a", "b"],
        [[1, 2]],
        ["text"],
    ]
    assert read('turns\n"[""a"", ""b""]"\n', "a.csv")[0].turns == ["a", "b"]


def test_prompt_field_and_ignored_fields():
    reader = Reader(prompt_field="My Question")
    rows = list(reader.read(io.BytesIO(b"my question,prompt,max_token\nwhy,no,5\n"), "a.csv"))
    assert summary(rows) == [(1, 1, ["why"], {}, None)]
    assert reader.ignored == {"prompt", "max_token"}


def test_settings_in_cells():
    text = "prompt,Max New Tokens,do_sample,stop_strings,seed\n"
    text += 'a,16.0,TRUE,END,\nb,1.6E+01,no,"[""x"",""y""]",3\n'
    assert read('prompt,stop\na,"["""', "a.csv")[0].settings == {"stop_strings": ['["']}
    assert [row.settings for row in read(text, "a.csv")] == [
        {"max_new_tokens": 16, "do_sample": True, "stop_strings": ["END"]},
        {"max_new_tokens": 16, "do_sample": False, "stop_strings": ["x", "y"], "seed": 3},
    ]


def test_another_encoding_is_asked_for_and_not_guessed():
    data = "ok\ncafé\n".encode("cp1252")
    good, bad = read(data, "a.txt")
    assert good.error is None and "--encoding" in bad.error and bad.line == 2
    assert read(data, "a.txt", encoding="cp1252")[1].turns == ["café"]
    for marked in ("utf-8-sig", "utf-16", "utf-32"):
        assert read("café".encode(marked), "a.txt", encoding="cp1252")[0].turns == ["café"]
    with pytest.raises(JobError, match="not a known text encoding"):
        read(data, "a.txt", encoding="hex")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a" "b"}', "invalid JSON"),
        ('{"prompt": "  "}', "empty"),
        ('{"prompt": null}', "empty"),
        ('{"turns": ["a", ""]}', "a turn is empty"),
        ('{"prompt": 5}', "must be a string"),
        ('{"prompt": ["a", "b"]}', "must be a string"),
        ('{"question": "a"}', "--prompt-field"),
        ('{"prompt": "a", "turns": ["b"]}', "both prompt and turns"),
        ('{"prompt": "a", "prompt": "b"}', "twice"),
        ('{"prompt": "a", "Prompt": "b"}', "twice"),
        ('{"messages": [{"from": "human"}]}', "role and content"),
        ('{"messages": [{"role": "user.", "content": "a"}]}', "not a role"),
        ('{"prompt": "\\ud800"}', "invalid text"),
        ('{"prompt": "a", "id": [1]}', "id must be"),
        ('{"prompt": "a", "id": "1"}', "duplicate id"),
        ('{"prompt": "a", "temperature": NaN}', "finite"),
        ('{"prompt": "a", "max_new_tokens": "1.200"}', "without separators"),
        ('{"prompt": "a", "max_new_tokens": true}', "whole number"),
        ('{"prompt": "a", "n": 4097}', "n must be from 1 to 4,096"),
        ('{"prompt": "a", "top_logprobs": 1001}', "from 0 to 1,000"),
        ('{"prompt": "a", "max_tokens": 2, "max_new_tokens": 3}', "disagrees"),
        ('{"prompt": "a", "stop": "[\\"a\\" \\"b\\"]"}', "a JSON list"),
        ('{"prompt": "a", "choices": "yes, no"}', "a JSON list"),
        ('{"prompt": "a", "json_schema": "{"}', "a JSON object"),
        ('{"prompt": "a", "response_format": {"type": "json_schema"}}', "with a schema"),
        ("17", "an object or a string"),
        pytest.param("[" * 50_000 + "]" * 50_000, "nested too deeply", id="deep"),
        pytest.param('{"prompt": "a", "tools": %s}' % ("[" * 200 + "]" * 200), "too deeply", id="tools"),
    ],
)
def test_a_bad_json_row_spoils_no_other(line, cause):
    lines = ['{"prompt": "first"}', line, '{"prompt": "last"}']
    for text in ("\n".join(lines), "[" + ",\n".join(lines) + "]"):
        first, bad, last = read(text, "a.json")
        assert (first.error, last.error, last.id, last.turns) == (None, None, 3, ["last"])
        assert cause in bad.error and bad.line == 2


@pytest.mark.parametrize("first", ['["a"]', "[1, 2]", '[{"prompt": "a"}]', "[", "{", '["a"', "]"])
def test_a_bad_first_line_of_jsonl_spoils_no_other(first):
    names = ["a.jsonl", "standard input"] if first.endswith(('"]', "}]")) else ["a.jsonl"]
    for name in names:
        bad, good = read(first + '\n{"prompt": "b"}\n', name)
        assert bad.error and (good.line, good.turns, good.error) == (2, ["b"], None)


@pytest.mark.parametrize(
    ("line", "cause"),
    [("b,Hello, world", "more cells"), ('b,"Hi" there', "quote"), ("b,", "empty"), ("b", "empty")],
)
def test_a_bad_table_row_spoils_no_other(line, cause):
    _, bad, last = read(f'id,prompt\na,"x\ny"\n{line}\nc,z\n', "a.csv")
    assert cause in bad.error and bad.line == 4
    assert (last.id, last.turns, last.error) == ("c", ["z"], None)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "id,question\n1,a\n", "line 1 is 'id,question'.*--prompt-field"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1: .*two columns"),
        ("a.csv", "Prompt\nid,prompt\n1,a\n", "lines 1 and 2 both look like the header"),
        ("a.csv", 'id,prompt\n1,"open\n2,b\n3,"c"\n', "line 2: a quote is not closed"),
        ("a.txt", "prompt\nhello\n", "line 1 could be a header or a prompt"),
        ("a.txt", "Compare model, prompt, temperature\nhello\n", "line 1 could be a header"),
        ("a.txt", "id, prompt, is it good?\n1, a, b\n", "line 1 could be a header"),
        ("a.txt", "one\n\nmodel, prompt, temperature\nfour\n", "line 3 could be a header"),
        ("standard input", "Our prompts\nid,prompt\n1,a\n", "line 2 could be a header.*--format csv"),
        ("a.txt", "one\nTranslate this\tprompt\n", "line 2 could be a header"),
        ("a.csv", f"one\n{SENTENCE}\nthree\n", "line 2 could be a header.*--format text"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"', "line 2: .*cut short"),
        ("a.json", '["a",\n"b"', "line 2: .*cut short"),
        ("a.json", '["a",\n"b,\n"c"]', "line 2: a quote is not closed"),
        ("a.json", '["a"]\n["b"]', "line 2: text follows"),
        ("a.jsonl", gzip.compress(b"{}", mtime=0)[:-3], "gzip file is damaged"),
        ("a.jsonl", b"\x1f\x8b\x08" + bytes(7) + b"junk", "gzip file is damaged"),
        ("a.parquet", b"PAR1\x15 cut short", "Parquet file is damaged"),
        ("a.csv", b"PK\x03\x04....", "workbook"),
        ("a.txt", "a\nb".encode("utf-16")[:-1], "not valid utf-16"),
    ],
)
def test_what_cannot_be_told_apart_stops_with_the_line_and_cause(name, data, message):
    with pytest.raises(JobError, match=f"^{name}: .*{message}"):
        read(data, name)


@pytest.mark.parametrize(
    ("name", "layout", "filler"),
    [
        ("a.txt", "a\n%s\nz\n", "x"),
        ("a.jsonl", '"a"\n{"prompt": "%s"}\n"z"\n', "x"),
        ("a.json", '["a", {"prompt": "%s"}, "z"]', "x"),
        ("a.csv", "prompt\na\n%s\nz\n", "x"),
        ("a.csv", 'prompt\na\n"%s"\nz\n', "x" * 999 + "\n"),
    ],
    ids=["text", "jsonl", "json", "csv", "csv-lines"],
)
def test_size_limit(name, layout, filler):
    _, bad, last = read(layout % (filler * (MAX_ROW_CHARACTERS // len(filler) + 9)), name)
    assert "over the limit of 10,000,000 characters" in bad.error
    assert last.turns == ["z"]
    large = filler * (MAX_ROW_CHARACTERS // len(filler) - 20)
    assert read(layout % large, name)[1].turns == [large]


def parquet_bytes(rows, **options):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    names = dict.fromkeys(name for row in rows for name in row)
    parquet.write_table(
        pyarrow.Table.from_pylist([names | row for row in rows]), data := io.BytesIO(), **options
    )
    return data.getvalue()


def test_parquet_reads_as_json_does():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    rows = [
        *ROWS,
        {"id": "d", "messages": [{"role": "user", "content": "hi"}, call], "choices": ["x", "y"], "n": 2},
        {"id": "e", "turns": ["a", "b"], "chat_template_kwargs": {"enable_thinking": False}},
        {"id": "f", "prompt": None},
    ]
    for name in ("a.parquet", "standard input"):
        assert summary(read(parquet_bytes(rows), name)) == summary(read(json.dumps(rows), "a.json"))
    odd = {
        "prompt": "a",
        "day": datetime.date(2026, 1, 2),
        "score": float("nan"),
        "temperature": float("nan"),
    }
    (row,) = read(parquet_bytes([odd]), "a.parquet", keep=["day", "score"])
    assert (row.kept, row.settings, row.error) == ({"day": "2026-01-02", "score": None}, {}, None)


def test_parquets_bytes_are_text():
    word = "café".encode()
    rows = [
        {"id": b"a", "prompt": word, "stop": [word]},
        {"id": b"b", "messages": [{"role": b"user", "content": word}]},
        {"id": b"c", "prompt": "café".encode("cp1252")},
    ]
    first, chat, bad = read(parquet_bytes(rows), "a.parquet")
    assert (first.id, first.turns, first.settings) == ("a", ["café"], {"stop_strings": ["café"]})
    assert chat.turns == [[{"role": "user", "content": "café"}]] and "--encoding" in bad.error
    assert read(parquet_bytes(rows), "a.parquet", encoding="cp1252")[2].turns == ["café"]
    assert read(parquet_bytes([{"text": word}]), "a.parquet", template="Say {text}")[0].turns == ["Say café"]


def test_parquets_unused_columns_are_not_read():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {
        "fine": pyarrow.array([1], pyarrow.timestamp("ns")),
        "late": pyarrow.array([253402300800 * 10**6], pyarrow.timestamp("us")),
        "nested": pyarrow.array([[2**62]], pyarrow.list_(pyarrow.timestamp("us"))),
        "image": [b"\xff" * MAX_ROW_CHARACTERS],
        "a.b": ["x"],
        "Prompt": ["a"],
    }
    parquet.write_table(pyarrow.table(columns), stream := io.BytesIO())
    data, reader = stream.getvalue(), Reader()
    assert summary(reader.read(io.BytesIO(data), "a.parquet")) == [(1, 1, ["a"], {}, None)]
    assert reader.ignored == columns.keys() - {"Prompt"}
    (row,) = read(data, "a.parquet", keep=["fine", "late", "a.b"])
    assert row.kept == {
        "fine": "1970-01-01 00:00:00.000000001",
        "late": "10000-01-01 00:00:00.000000",
        "a.b": "x",
    }
    assert "'nested' cannot be read" in read(data, "a.parquet", keep=["nested"])[0].error
    assert "no field named text among ['fine'" in read(data, "a.parquet", prompt_field="text")[0].error


def test_parquet_may_hold_requests():
    body = {"prompt": "a", "max_tokens": 2}
    (row,) = read(parquet_bytes([{"custom_id": "x", "url": "/v1/completions", "body": body}]), "a.parquet")
    assert summary([row]) == [(1, "x", ["a"], {"max_new_tokens": 2}, None)]


def test_gzipped_parquet_on_a_pipe():
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write(gzip.compress(parquet_bytes(ROWS)))
    with open(reading, "rb") as pipe:
        assert summary(Reader().read(pipe, "standard input")) == EXPECTED


def test_packed_input_is_streamed_under_the_same_limit():
    rng = random.Random(0)
    prompts = ["a", "x" * MAX_ROW_CHARACTERS, *(rng.randbytes(200).hex() for _ in range(10_000))]
    rows = [{"prompt": prompt} for prompt in prompts]

    class Counted(io.BytesIO):
        taken = 0

        def read(self, size=-1):
            self.taken += len(data := super().read(size))
            return data

    lines = "\n".join(map(json.dumps, rows)).encode()
    for name, data in [
        ("a.jsonl.gz", gzip.compress(lines, 1)),
        ("a.parquet", parquet_bytes(rows, use_dictionary=False)),
    ]:
        stream = Counted(data)
        first, bad, third = islice(Reader().read(stream, name), 3)
        assert (first.turns, third.turns) == (["a"], [prompts[2]]) and "over the limit" in bad.error
        assert 0 < stream.taken < len(data) / 2


def test_a_template_takes_values_as_plain_text():
    rows = [
        {"My Text": "{choices} {0} {{x}} \\1", "choices": ["é", "b"], "a.b": 1.5, "n": 2},
        {"My Text": '["a"]', "choices": None, "a.b": ""},
        {"My Text": " ", "choices": None, "a.b": ""},
        {"My Text": "x"},
    ]
    first, second, empty, short = read(json.dumps(rows), "a.json", template="{{{my-text}}} {choices}{a.b}")
    assert first.turns == ['{{choices} {0} {{x}} \\1} ["é", "b"]1.5']
    assert (first.settings, second.turns) == ({"num_return_sequences": 2}, ['{["a"]} '])
    assert "empty" in empty.error and "no field named choices" in short.error
    for name, data in [
        ("a.txt", "hi, you\n"),
        ("standard input", 'text,label\n"hi, you",1\n'),
        ("a.csv", "Text\nhi, you"),
    ]:
        assert [row.turns for row in read(data, name, template="Say: {text}", keep=["label"])] == [
            ["Say: hi, you"]
        ]


@pytest.mark.parametrize(
    "template", ["", "no column", "{}", "{text", "{text!r}", "{text:>9}", '{text} as {"a": 1}']
)
def test_a_template_holds_only_names(template):
    with pytest.raises(JobError, match="--template"):
        Reader(template=template)


def test_a_long_json_line_may_be_cut_anywhere(monkeypatch):
    monkeypatch.setattr("batchspec.jobs.formats.text.MAX_ROW_CHARACTERS", 11)
    rng = random.Random(0)
    prompts = ["x" + "".join(rng.choices('\\"[]{}, \n`', k=rng.randrange(30))) for _ in range(300)]
    rows = read(json.dumps([{"prompt": prompt} for prompt in prompts]), "a.json")
    assert [row.turns for row in rows] == [[prompt] for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "head", "row"),
    [
        ("a.txt", "", "hi\n"),
        ("a.csv", "prompt\n", "hi\n"),
        ("a.jsonl", "", '"hi"\n'),
        ("a.json", "[", '"hi",'),
    ],
)
def test_input_is_streamed(name, head, row):
    stream = io.BytesIO((head + row * (MAX_ROW_CHARACTERS // 2)).encode())
    assert next(Reader().read(stream, name)).turns == ["hi"]
    assert stream.tell() < 1.1 * MAX_ROW_CHARACTERS


@pytest.mark.parametrize(
    ("common", "own", "expected"),
    [
        ({}, {}, {}),
        ({"temperature": 0.7}, {}, {"temperature": 0.7, "do_sample": True}),
        ({"top_p": 0.9}, {}, {"top_p": 0.9, "do_sample": True}),
        ({"temperature": 0.7, "top_k": 5}, {"temperature": 0}, {"do_sample": False}),
        ({"temperature": 0.7}, {"do_sample": False}, {"do_sample": False}),
        ({}, {"num_return_sequences": 2}, {"num_return_sequences": 2, "do_sample": True}),
        ({"regex": "a"}, {"choices": ["b"]}, {"json_schema": None, "regex": None, "choices": ["b"]}),
        ({"temperature": 0}, {"temperature": 1}, {"temperature": 1, "do_sample": True}),
    ],
)
def test_sampling_settings_mean_what_users_mean(common, own, expected):
    assert combine(common, own) == {"max_new_tokens": 256, **expected}


def test_seeds_never_change():
    # The first 63 bits of `printf '0\0007' | sha256sum`.
    assert derive_seed(0, 7) == derive_seed(0, "7") == 0xB87BB619CD9AE78D >> 1

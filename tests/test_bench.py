"""The decoding benchmarks run from end to end on tiny models."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from bench import (
    compute,
    draft_step,
    end_to_end,
    equivalence,
    gpu_profile,
    heads,
    limits,
    online,
    peers,
    prefixes,
    quality,
    quantized,
    repeats,
    replay,
    structured,
    tables,
    tasks,
    workloads,
)
from specdec_kernels.cpu import quantized as native
from tests import tiny_chat


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bench")
    categories = [name for name in ("writing", *workloads.NAMED_TASKS) for _ in range(80)]
    rows = [{"category": name, "turns": [f"{index} {name}"]} for index, name in enumerate(categories)]
    questions = directory / "question.jsonl"
    questions.write_text("\n".join(map(json.dumps, rows)))
    model = tiny_chat.save(directory / "model")
    return ["--questions", str(questions), "--target", model, "--draft", model]


@pytest.fixture
def run(inputs, tmp_path):
    def run(benchmark, flags, exit_code=0):
        output = tmp_path / "out.json"
        common = [] if benchmark is gpu_profile else [*inputs, "--dtype", "float32", "--device", "cpu"]
        argv = [*common, "--max-new-tokens", "4", "--output", str(output), *flags.split()]
        assert benchmark.main(argv) == exit_code
        return json.loads(output.read_text())

    return run


def test_end_to_end_matches_generate_and_keeps_earlier_figures(run, tmp_path):
    names = "generate_batch eqspec-2 exspec-2 ragged-0 default ngram random-draft exact generate"
    run(end_to_end, f"--repeats 1 --prompts 2 --batch 1 generate assisted --batch 2 {names}")
    data = run(end_to_end, "--prompts 2 --batch 2 ragged-2 --repeats 2 --update")

    single, double = (group["methods"] for group in data["groups"])
    assert set(double) == {*names.split(), "ragged-2"}
    assert {record["exact_match"] for record in [*single.values(), *double.values()]} == {1}
    ours, plain = double["ragged-2"], double["generate"]
    assert (plain["run"], ours["run"], ours["repeats"], ours["acceptance"]) == (0, 1, 2, 1)
    assert ours["vs_generate"] == ours["tokens_per_second"] / plain["tokens_per_second"]
    with pytest.raises(SystemExit, match="cannot update"):
        run(end_to_end, "--batch 2 default --update --max-new-tokens 5")


def test_in_step_decodes_what_whole_calls_do(run):
    plan = "--prompts 3 --batch 2 ragged-0 ragged-2 --repeats 2"
    [whole], [in_step] = (run(end_to_end, flags)["groups"] for flags in (plan, f"{plan} --in-step"))
    for name, record in in_step["methods"].items():
        assert record["in_step"] and record["repeats"] == 2
        assert record["new_tokens"] == whole["methods"][name]["new_tokens"]
        assert record["stats"]["rounds"] == whole["methods"][name]["stats"]["rounds"]
    assert in_step["methods"]["ragged-2"]["acceptance"] == 1
    [group] = run(end_to_end, "--prompts 2 --batch 2 generate default ragged-1 --in-step --once ragged-1")[
        "groups"
    ]
    assert {name: record["repeats"] for name, record in group["methods"].items()} == {
        "generate": 3,
        "default": 3,
        "ragged-1": 1,
    }


def test_repeats_runs_both_jobs_with_each_draft(run):
    names = ["own-row", "ngram", "model-alone", "default", "self"]
    run(repeats, f"--job edits --repeats 1 --batch 4 {' '.join(names)}")
    edits, samples = run(repeats, "--repeats 1 --batch 4 ngram --update")["groups"]
    assert list(edits["methods"]) == names and (edits["prompts"], samples["prompts"]) == (4, 8)
    assert len({record["new_tokens"] for record in edits["methods"].values()}) == 1


def test_replay_gains_from_other_rows_and_refuses_a_bad_file(tmp_path, capsys):
    (path := tmp_path / "answers.jsonl").write_text(
        json.dumps({"prompt": [51, 52], "answer": [[*range(40)]] * 6})
    )
    speeds = []
    for flags in ([], ["--no-prefix-sharing"]):
        assert replay.main([str(path), "--costs", "0.03", *flags]) == 0
        speeds.append([float(cell) for cell in capsys.readouterr().out.splitlines()[-1].split("|")[2:4]])
    assert speeds[0][1] > 2.5 and max(speeds[0][0], *speeds[1]) <= 1
    with pytest.raises(SystemExit):
        replay.main([str(path), "--answer-field", "output"])
    assert 'record 1 needs the fields "prompt" and "output"' in capsys.readouterr().err


def test_the_plot_has_a_line_for_each_method_measured(run, tmp_path):
    pytest.importorskip("matplotlib")
    from bench import plot

    run(end_to_end, "--repeats 1 --batch 4 generate ragged-0 --batch 8 generate ragged-0")
    plot.main(["--input", str(tmp_path / "out.json"), "--output", str(tmp_path / "plot.svg")])
    svg = (tmp_path / "plot.svg").read_text()
    assert "plain generate" in svg and "ragged, k = 0" in svg and "EQSPEC" not in svg


def test_tasks_covers_all_six_and_a_tenfold_job(run):
    small, large, *groups = run(tasks, "--per-task 1 --scale 2")["groups"]
    assert large["methods"]["default"]["new_tokens"] == 10 * small["methods"]["default"]["new_tokens"]
    assert [group["task"] for group in groups] == ["mt_bench", *workloads.NAMED_TASKS]
    for group in groups:
        assert group["methods"]["ngram"]["exact_match"] == 1
        assert group["methods"]["default"]["peak_rss_mib"] > 0


# It speaks llama-server's protocol, and answers each prompt with its first token and k.
FAKE_SERVER = """
import json, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

if "--version" in sys.argv:
    sys.exit(print("fake 1"))
flags, erased = dict(zip(sys.argv, sys.argv[1:])), []
if flags["--model"] == "broken":
    sys.exit("no such model")

class Handler(BaseHTTPRequestHandler):
    def do_GET(self, answer={}):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "erase" in self.path:
            erased.append(self.path)
            return self.do_GET()
        assert len(erased) == int(flags["--parallel"])
        erased.clear()
        k = int(flags.get("--spec-draft-n-max", 0))
        self.do_GET([{"index": i, "tokens": [ids[0], k]} for i, ids in enumerate(body["prompt"])][::-1])

HTTPServer((flags["--host"], int(flags["--port"])), Handler).serve_forever()
"""


def test_peers_drives_a_server_and_skips_what_is_missing(run, tmp_path, capsys):
    server = tmp_path / "server"
    server.write_text(f"#!{sys.executable}{FAKE_SERVER}")
    server.chmod(0o755)
    before = set(psutil.Process().children())
    plan = f"--llama-server {server} --prompts 2 --batch 2 llama-3 llama-0 openvino-0 default --once llama-0"
    data = run(peers, f"{plan} --llama-models target draft")
    [group] = data["groups"]
    assert {name: record["repeats"] for name, record in group["methods"].items()} == {
        "llama-3": 3,
        "llama-0": 1,
        "default": 3,
    }
    assert group["reference"]["outputs"] == ["16 3", "24 3"]
    assert group["methods"]["llama-0"]["partial_match"] == 0.5
    assert data["runs"][0]["peers"]["llama"]["version"] == "fake 1"
    assert "Skipping openvino. To run it, pip install" in capsys.readouterr().err

    [group] = run(peers, f"{plan} --llama-models broken draft", exit_code=1)["groups"]
    assert (
        "no such model" in group["methods"]["llama-3"]["error"]
        and group["methods"]["default"]["repeats"] == 3
    )
    assert set(psutil.Process().children()) == before


def test_online_answers_alike_and_counts_the_wait(run):
    idle, crowded = run(online, "--rates 0.001 1e6 --requests 6 --batch-size 2")["groups"]
    for name, record in crowded["methods"].items():
        assert record["exact_match"] == idle["methods"][name]["exact_match"] == 1
        assert 0 < record["first_token_seconds"]["median"] <= record["latency_seconds"]["median"]


def test_online_queues_requests_behind_a_fixed_batch(monkeypatch):
    ticks = iter(range(1000))
    monkeypatch.setattr(online, "time", type("Clock", (), {"perf_counter": lambda: next(ticks)}))
    requests = [online.Arrival(at, [5, 6], 2) for at in (10, 11, 11, 11, 100)]
    # A call takes four ticks: its prompts, two tokens and its end.
    assert list(online.serve_generate(tiny_chat.model(), 2, requests)) == [14, 18, 22, 104]
    assert [request.first_token_at for request in requests] == [12, 16, 16, 20, 102]
    assert online.summarise(requests)["latency_seconds"]["median"] == 7


def test_prefixes_counts_the_tokens_that_are_fed(run):
    flags = "--prompts 3 --batch-size 2 --common-tokens 70 --repeats 1 --methods generate no-sharing default"
    groups = run(prefixes, flags)["groups"]
    assert [group["workload"] for group in groups] == list(prefixes.WORKLOADS)
    for group in groups:
        records = group["methods"]
        assert {record["exact_match"] for record in records.values()} == {1}
        assert records["no-sharing"]["fed_prompt_tokens"] == group["prompt_tokens"]
        assert (
            group["distinct_tokens"]
            <= records["default"]["fed_prompt_tokens"]
            < group["distinct_tokens"] + 16
        )
    assert [group["prompt_tokens"] - group["distinct_tokens"] for group in groups] == [140, 16, 0]


def test_equivalence_fills_its_table(run):
    data = run(equivalence, "--per-task 1 --batch-sizes 1 4 --max-prompt-tokens 12")
    assert data["settings"]["prompts"] == 6 and data["settings"]["shortened_prompts"] == 3
    assert data["references"]["exact-sampled"] != data["references"]["exact"]
    for group in data["groups"]:
        matches = {name: record["exact_match"] for name, record in group["methods"].items()}
        assert matches == dict.fromkeys(equivalence.REFERENCES, 1)


@pytest.mark.parametrize("agreement", [0, 1])
def test_the_profile_follows_its_script(run, agreement):
    [group] = run(gpu_profile, f"--quick --agreement {agreement} --batch 2 generate eqspec-2")["groups"]
    assert group["methods"]["generate"]["exact_match"] == group["methods"]["eqspec-2"]["exact_match"] == 1
    assert group["methods"]["eqspec-2"]["acceptance"] == agreement


def test_the_profile_times_a_first_call_and_judges_its_targets(run, capsys):
    data = run(gpu_profile, "--quick --repeats 1 --max-new-tokens 6 --batch 1 default ragged-0 static")
    assert data["groups"][0]["methods"]["static"]["exact_match"] == 1
    assert min(data["first_call"].values()) > 0
    assert "batch 1 default vs_no_draft: " in capsys.readouterr().out
    slow = {1: {"methods": {"default": {"vs_no_draft": 1.5, "tokens_per_second": 221}}}}
    verdicts = gpu_profile.verdicts(slow, {"making": 12, "first": 8, "second": 4})
    assert [line.split(", ")[-1] for line in verdicts] == ["misses 1.6", "meets 220", "misses 15"]


def test_a_failed_method_is_recorded_and_the_rest_go_on(run):
    [group] = run(gpu_profile, "--quick --batch 1 eqspec-2@missing ragged-2", exit_code=1)["groups"]
    assert "missing" in group["methods"]["eqspec-2@missing"]["error"]
    assert group["methods"]["ragged-2"]["exact_match"] == 1


def test_tables_are_printed_from_results_with_their_processor(run, tmp_path):
    data = run(end_to_end, "--prompts 2 --batch 2 ragged-0 ragged-1 ragged-2 default --once ragged-0")
    for name, speed in zip(data["groups"][0]["methods"], (10, 16, 12, 20), strict=True):
        data["groups"][0]["methods"][name]["tokens_per_second"] = speed
    data["environment"] |= {"cpu": "a chip", "cores": 3}
    (tmp_path / "end_to_end.json").write_text(json.dumps(data))
    page = "<!-- end_to_end.json -->\nold\n<!-- end -->\ntext\n<!-- peers.json -->\n<!-- end -->\n"
    filled = tables.fill(page, tmp_path)
    for cells in (
        "plain | 10.0† |",
        "above 0 | 16.0 (k = 1) |",
        "0 included | 1.25",
        "*3 cores of a chip*",
        "text",
        "Not measured",
    ):
        assert cells in filled
    assert "old" not in filled and "`generate`" not in filled and tables.fill(filled, tmp_path) == filled


def test_the_published_tables_are_those_of_the_published_results():
    page = (tables.ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    assert tables.fill(page, tables.ROOT / "bench" / "results") == page


def test_the_workloads_share_no_row():
    assert workloads.workload_rows("short", 8) == list(workloads.SHORT_ROWS)
    assert len({*workloads.workload_rows("short", 40), *workloads.workload_rows("held-out", 40)}) == 80


def test_draft_step_times_each_way(inputs, tmp_path):
    output = tmp_path / "out.json"
    flags = ["--draft", inputs[-1], "--rows", "2", "--context", "5", "--rounds", "2", "--output", str(output)]
    assert draft_step.main(flags) == 0
    [step] = json.loads(output.read_text())["steps"]
    assert all(
        step["step_seconds"][way]["p10"] > 0 < step["prefill_tokens_per_second"][way]
        for way in draft_step.WAYS
    )


@pytest.mark.skipif(not native.path or not shutil.which("c++"), reason="needs AVX2 and a C++ compiler")
def test_forwards_are_set_against_their_limits(inputs, tmp_path, monkeypatch):
    for name, size in {"INNER": 256, "VOCAB": 64}.items():
        monkeypatch.setattr(quantized, name, size)
    for name, size in {"READ_BYTES": 1 << 22, "PEAK_STEPS": 1000}.items():
        monkeypatch.setattr(limits, name, size)
    output = tmp_path / "out.json"
    flags = ["--tokens", "3", "40", "--repeats", "1", "--output", str(output)]
    assert quantized.main(["--layers", "1", *flags]) == 0
    results = json.loads(output.read_text())["forwards"]
    assert [result["weights"] for result in results] == ["Q4_K_M", "Q8_0"]
    assert results[0]["bytes"] < results[1]["bytes"]
    compute.main(["--forwards", inputs[-1], *flags])
    for result in results + json.loads(output.read_text())["forwards"]:
        few, many = (one["share_of_peak"] / one["share_of_bandwidth"] for one in result["forwards"])
        assert 10 < many / few < 14


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_quality_is_near_the_oracle_and_falls_with_the_bits(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(quality, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    output = tmp_path / "out.json"
    assert quality.main(["int8", "int4", *inputs[:4], "--tokens", "6", "--output", str(output)]) == 0
    fine, coarse = json.loads(output.read_text())["results"]
    assert fine["bytes"] > coarse["bytes"]
    assert max(coarse["oracle"]["mean_kl"], fine["float"]["mean_kl"]) < coarse["float"]["mean_kl"] / 5


def test_structured_compares_a_schema_with_free_text(tmp_path):
    model, output = tiny_chat.save(tmp_path), tmp_path / "out.json"
    flags = "--draft none --dtype float32 --device cpu --batch-size 2 --max-new-tokens 20"
    assert structured.main(["--target", model, "--output", str(output), *flags.split()]) == 0
    cases = json.loads(output.read_text())["cases"]
    assert cases["free"]["num_draft_tokens"] == 0 < cases["schema"]["num_accepted_draft_tokens"]
    assert cases["schema"]["tokens_per_second"] > 0


def test_heads_stays_on_its_script(tmp_path):
    flags = f"--shape tiny --device cpu --batch 2 --rounds 2 --output {tmp_path}/out.json"
    assert heads.main(flags.split()) == 0

import contextlib
import ipaddress
import os
import subprocess
import time
from itertools import cycle

import numpy as np
import psutil
import pytest

from batchspec.jobs.cluster import _plan_workers
from batchspec.jobs.errors import JobError
from batchspec.jobs.local_ray import local_cluster
from batchspec.ray import Generate
from tests.jobs.conftest import COMMAND, environment, read, write_rows


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_a_killed_worker_loses_and_repeats_no_row(generate, target, draft, tmp_path):
    pytest.importorskip("ray")
    rows = [{"prompt": f"question {i}"} for i in range(160)]
    rows[5:8] = [{"turns": ["a", "b"]}, {"prompt": ""}, {"id": 1, "prompt": "duplicate"}]
    rows[8] |= {"n": 2, "top_logprobs": 2, "prompt_logprobs": True, "presence_penalty": 1, "label": "x"}
    rows[9] |= {"choices": ["yes", "no"]}
    out = tmp_path / "out.jsonl"
    flags = [
        "--input",
        write_rows(tmp_path / "in.jsonl", rows),
        "--temperature",
        "1",
        "--max-new-tokens",
        "12",
    ]
    flags += ["--exact", "--device", "cpu", "--system", "s", "--keep", "label"]
    expected = generate(*flags, "--batch-size", 32).records

    flags += [
        "--target",
        target,
        "--draft",
        draft,
        "--batch-size",
        "1",
        "--output",
        out,
        "--ray",
        "--workers",
        "2",
    ]
    log = tmp_path / "log"
    with log.open("w") as stderr, psutil.Popen([*COMMAND, "generate", *flags], stderr=stderr) as job:
        try:
            deadline = time.monotonic() + 300
            while not (out.exists() and out.stat().st_size):
                assert job.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.02)
            titles, sockets = {}, []
            for process in [job, *job.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    titles[process] = " ".join(process.cmdline())
                    sockets += process.net_connections()
            workers = [process for process, title in titles.items() if title.startswith("ray::MapWorker")]
            assert len(workers) == 2
            # Ray puts the running method in a busy worker's title.
            next(worker for worker in cycle(workers) if ".submit" in worker.cmdline()[0]).kill()
            assert out.read_text().count("\n") < len(rows)
            status = job.wait(300)
        finally:
            if job.poll() is None:
                job.kill()
    assert status == 1 and "2 of 160 rows failed" in log.read_text(), log.read_text()
    assert read(out) == expected
    assert sockets and all(
        is_loopback(end) for socket in sockets for end in (socket.laddr, socket.raddr) if end
    )
    assert not any("dashboard.py" in title for title in titles.values())


def test_an_existing_cluster_is_used_and_a_workers_error_is_short(target, monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    with local_cluster():
        flags = ["--target", target, "--prompt", "a", "--top-p", "7", "--quiet"]
        flags += ["--ray", ray.get_runtime_context().gcs_address]
        # The command inherits the variables that keep Ray on loopback.
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        run = subprocess.run([*COMMAND, "generate", *flags], capture_output=True, text=True, timeout=300)
    assert run.returncode == 2 and "Traceback" not in run.stderr
    assert "top_p" in run.stderr.splitlines()[-1]


def test_no_local_cluster_starts_if_ray_was_imported_to_listen_everywhere(monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("it started"))
    with pytest.raises(JobError, match="RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0"), local_cluster():
        pass


def test_workers_get_a_gpu_each_or_share_the_cores():
    def nodes(*resources):
        return [{"Alive": True, "Resources": r} for r in resources] + [
            {"Alive": False, "Resources": {"GPU": 9}}
        ]

    gpus = nodes({"CPU": 8, "GPU": 2}, {"CPU": 4, "GPU": 1}, {})
    assert _plan_workers(gpus, None, None) == (3, {"num_gpus": 1})
    assert _plan_workers(gpus, None, "cpu") == (2, {"num_cpus": 4})
    assert _plan_workers(nodes({"CPU": 8}), 3, None) == (3, {"num_cpus": 2})
    for cluster, workers, device in [(gpus, 4, None), (gpus, 13, "cpu"), (nodes({"CPU": 8}), None, "cuda")]:
        with pytest.raises(JobError, match="each worker needs one"):
            _plan_workers(cluster, workers, device)


def test_the_callable_answers_as_the_command_does(generate, target, tmp_path):
    messages = [{"role": "user", "content": "hi"}]
    rows = [
        {"id": 1, "turns": ["a", "b"]},
        {"id": 2, "messages": messages, "max_new_tokens": 2},
        {"id": 3, "turns": []},
    ]
    expected = generate("--input", write_rows(tmp_path / "in.jsonl", rows), "--temperature", 1).records
    # As Ray gives it: lists are arrays, and an integer column with gaps is floating.
    batch = {
        "id": np.arange(1, 4),
        "turns": np.array([np.array(["a", "b"], object), None, np.array([], object)], object),
        "messages": np.array([None, np.array(messages, object), None], object),
        "max_new_tokens": np.array([np.nan, 2, np.nan]),
    }
    stage = Generate(target, "ngram", temperature=1, max_new_tokens=6, batch_size=2, device="cpu")
    out = stage(batch)
    assert out["id"] is batch["id"]
    assert out["text"] == [expected[0]["text"], expected[1]["text"], ""]
    assert out["answers"][0] == expected[0]["answers"]
    assert out["error"] == ["", "", "the prompt is empty"]
    forward, backward = (stage({"prompt": np.array(list(prompts))})["text"] for prompts in ("ab", "ba"))
    assert forward == backward[::-1]


def test_the_callable_takes_the_commands_template_and_settings(generate, target, tmp_path):
    rows = [{"id": 1, "word": "a", "n": 2}, {"id": 2, "word": "b"}]
    flags = ("--template", "Say {word}", "--system", "s", "--top-logprobs", 2, "--prompt-logprobs", "--exact")
    expected = generate("--input", write_rows(tmp_path / "in.jsonl", rows), *flags).records
    options = {"template": "Say {word}", "system": "s", "top_logprobs": 2, "prompt_logprobs": True}
    stage = Generate(target, max_tokens=6, exact=True, device="cpu", **options)
    out = stage({"id": np.array([1, 2]), "word": np.array(["a", "b"]), "n": np.array([2, np.nan])})
    for name in ("text", "samples", "tokens", "logprobs", "top_logprobs", "prompt_logprobs"):
        assert expected[0][name] and list(out[name]) == [record.get(name, []) for record in expected]


def test_the_callable_reads_ids_and_column_names_as_the_command_does(generate, target, tmp_path):
    stage = Generate(target, temperature=1, max_new_tokens=6, device="cpu")
    (expected,) = generate(
        "--input", write_rows(tmp_path / "in.jsonl", [{"ID": 0, "prompt": "a"}]), "--temperature", 1
    ).records
    assert stage({"ID": [0], "prompt": ["a"]})["text"] == [expected["text"]]
    assert stage({"id": [""], "prompt": ["a"]})["text"] == stage({"prompt": ["a"]})["text"]
    assert "answers" in stage({"Turns": [["a"]]})

import contextlib
import ipaddress
import os
import subprocess
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest

from batchspec.jobs.cluster import Cluster, _plan_workers
from batchspec.jobs.errors import JobError
from batchspec.jobs.local_ray import local_cluster
from batchspec.jobs.records import InputRow
from batchspec.ray import Generate
from batchspec.requests.image_files import ImageFile
from tests.jobs import stand_in
from tests.jobs.conftest import COMMAND, MANUAL, environment, parse, read, write_rows
from tests.requests import thinker


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


class TestOnACluster:
    """These share one cluster, which is the kind that `--ray` starts."""

    @pytest.fixture(scope="class")
    @staticmethod
    def earlier_sockets():
        """Those that other tests left open in this process."""
        return {socket.laddr for socket in psutil.Process().net_connections()}

    @pytest.fixture(scope="class")
    @staticmethod
    def address(earlier_sockets):
        ray = pytest.importorskip("ray")
        with mock.patch.dict(os.environ, environment()), local_cluster(2):
            yield ray.get_runtime_context().gcs_address

    def test_a_killed_worker_loses_and_repeats_no_row(self, address, earlier_sockets, tmp_path):
        records, titles, sockets = [], [], []

        def emit(record):
            if not records:
                for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        titles.append(" ".join(process.cmdline()))
                        sockets.extend(process.net_connections())
                (tmp_path / "written").touch()
            records.append(record)

        cluster = Cluster(partial(stand_in.Answerer, tmp_path, 80), {"batch_size": 1, "device": "cpu"}, 2)
        with pytest.warns(UserWarning, match="every row says this"):
            cluster.answer(map(InputRow, range(1, 81)), emit, 80)
        assert (tmp_path / "killed").exists() and len({record["worker"] for record in records}) > 1
        assert sorted(record["row"] for record in records) == list(range(1, 81))
        assert cluster.stats.num_generated_tokens == 80
        sockets = [socket for socket in sockets if socket.laddr not in earlier_sockets]
        ends = [end for socket in sockets for end in (socket.laddr, socket.raddr) if end]
        assert ends and all(map(is_loopback, ends))
        assert not any("dashboard.py" in title for title in titles)

    def test_a_workers_error_is_the_jobs(self, address, generate, monkeypatch):
        monkeypatch.setattr("batchspec.jobs.cluster.local_cluster", contextlib.nullcontext)
        monkeypatch.setattr("batchspec.jobs.job.Job.remote_loader", lambda _: stand_in.refuse)
        run = generate("--prompt", "a", "--ray", "--quiet")
        assert run.status == 2 and run.err.endswith("batchspec: the decoder cannot be loaded\n")
        assert "Traceback" not in run.err

    def test_a_job_that_joins_it_gives_the_same_records(self, address, generate, target, draft, tmp_path):
        rows = [{"prompt": f"question {i}"} for i in range(20)]
        rows[5:8] = [{"turns": ["a", "b"]}, {"prompt": ""}, {"id": 1, "prompt": "duplicate"}]
        rows[8] |= {"n": 2, "top_logprobs": 2, "prompt_logprobs": True, "presence_penalty": 1, "label": "x"}
        rows[9] |= {"choices": ["yes", "no"]}
        rows[10] |= {"labels": ["yes", "no"], "response_template": thinker.RESPONSE_TEMPLATE}
        flags = ["--input", write_rows(tmp_path / "in.jsonl", rows), "--temperature", "1", "--exact"]
        flags += ["--max-new-tokens", "4", "--device", "cpu", "--system", "s", "--keep", "label"]
        expected = generate(*flags).records
        flags += ["--target", target, "--draft", draft, "--batch-size", "1", "--ray", address]
        # The command inherits the variables that keep Ray on loopback.
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        run = subprocess.run([*COMMAND, "generate", *flags], capture_output=True, text=True, timeout=600)
        assert run.returncode == 1 and "2 of 20 rows failed" in run.stderr, run.stderr
        assert parse(run.stdout) == expected and "rows were cut off" in run.stderr

    def test_workers_get_images_without_seeing_their_files(self, address, tmp_path):
        (tmp_path / "page.png").write_bytes(b"pixels")
        files = [ImageFile.of(tmp_path / name, 1) for name in ("page.png", "none.png")]
        records, cluster = [], Cluster(stand_in.Echo, {"device": "cpu"}, 1)
        cluster.answer(iter([InputRow(1, images=files)]), records.append, 1)
        assert records == [{"images": [ImageFile(b"pixels", files[0].name), files[1]]}]

    def test_the_manuals_examples(self, address, run_examples, monkeypatch):
        monkeypatch.setattr("batchspec.jobs.cluster.local_cluster", contextlib.nullcontext)
        write_rows("prompts.jsonl", [{"id": "only", "prompt": "a"}])
        run_examples(MANUAL.partition("\n## Ray\n")[2])
        assert [record["id"] for record in read("on-ray.jsonl")] == ["only"]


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
    text = stage({"prompt": ["café"]})["text"]
    assert stage({"prompt": ["café".encode()], "at": np.array([1], "datetime64[ns]")})["text"] == text
    assert "answers" in stage({"Turns": [["a"]]})

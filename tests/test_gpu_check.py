import json
import sys

import psutil

from bench.gpu_check import PARTS, STAGES, Stage, kernel_names, plan_stages, run_stages


def script(code, seconds=60, results=None):
    return Stage([sys.executable, "-c", code], seconds, results=results)


def report_of(stages, directory, seconds=120):
    passed = run_stages(stages, directory / "out/report.json", seconds, rehearse=True)
    report = json.loads((directory / "out/report.json").read_text())
    assert report["passed"] == passed
    return passed, report["stages"]


def test_stages_go_on_after_each_kind_of_failure(tmp_path):
    figures = tmp_path / "figures.json"
    stages = {
        "build": script("raise SystemExit('no compiler')"),
        "tests": script("import time; time.sleep(60)", seconds=0.2),
        "memcheck": Stage([str(tmp_path / "absent")], 60),
        "kernels": script("pass", results=tmp_path / "unwritten.json"),
        "profile": script(f"open({str(figures)!r}, 'w').write('[1]')", results=figures),
    }
    passed, records = report_of(stages, tmp_path)
    assert not passed
    statuses = [record["status"] for record in records.values()]
    assert statuses == ["failed", "timed out", "failed", "failed", "passed"]
    assert "no compiler" in records["build"]["output"]
    assert records["profile"]["results"] == [1]
    assert report_of({"profile": stages["profile"]}, tmp_path)[0]


def test_the_total_limit_ends_a_stage_and_its_children(tmp_path):
    child = "import subprocess; p = subprocess.Popen(['sleep', '60']); print(p.pid); p.wait()"
    passed, records = report_of({"build": script(child), "kernels": script("pass")}, tmp_path, seconds=2)
    assert (passed, records["build"]["status"]) == (False, "timed out")
    assert records["kernels"]["output"] == "no time was left"
    pid = int(records["build"]["output"].split()[0])
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_pytest_outcomes_are_reported_by_name(tmp_path):
    (tmp_path / "test_x.py").write_text(
        "import pytest\ndef test_a(): pass\ndef test_b(): assert 1 == 2\ndef test_c(): pytest.skip('why')\n"
    )
    junit = tmp_path / "junit.xml"
    command = [sys.executable, "-m", "pytest", f"--rootdir={tmp_path}", f"--junitxml={junit}", str(tmp_path)]
    stage = Stage(command, 60, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, junit)
    passed, records = report_of({"tests": stage}, tmp_path)
    results = records["tests"]["results"]
    assert (passed, results["passed"], results["skipped"]) == (False, 1, {"test_x::test_c": "why"})
    assert "1 == 2" in results["failed"]["test_x::test_b"]


def test_workers_take_tests_from_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.gpu_check.device_architectures", lambda: "9.0")
    assert "--dist worksteal" in " ".join(plan_stages(tmp_path, rehearse=False, quick=False)["tests"].command)


def test_every_stage_is_planned_and_every_kernel_is_watched(tmp_path):
    assert list(plan_stages(tmp_path, rehearse=True, quick=False)) == STAGES
    assert {"build", "environment"}.union(*PARTS.values()) == set(STAGES)
    realign = "specdec", "plan_slots", "move_slots", "move_rows", "accept"
    for kernel in (*realign, "attention", "linear", "norm", "rotary", "qkv"):
        assert any(kernel in name for name in kernel_names()), kernel

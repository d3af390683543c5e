"""Every check that needs a GPU, with no network: `python -m bench.gpu_check --output report.json`.

It has parts, which each end within ten minutes: `--part` chooses one, and the default is the tests.
Each stage is a process of its own with a time limit, and the report is rewritten after each, so that a crash
or a hang costs only its own results.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 560
# The stages of a group run side by side. Those that take timings have the machine to themselves.
GROUPS = (
    ("build",),
    ("environment", "tests", "memcheck", "racecheck"),
    ("kernels",),
    ("compute",),
    ("host_work",),
    ("heads",),
    ("profile",),
    ("baselines",),
)
STAGES = [name for group in GROUPS for name in group]
PARTS = {
    "tests": ("tests", "memcheck", "racecheck"),
    "targets": ("profile",),
    "baselines": ("baselines",),
    "kernels": ("kernels", "compute", "host_work", "heads"),
}


@dataclass
class Stage:
    command: list[str]
    seconds: float
    environment: dict[str, str] = field(default_factory=dict)
    results: Path | None = None  # JSON, or JUnit XML


def plan_stages(directory: Path, rehearse: bool, quick: bool) -> dict[str, Stage]:
    python = [sys.executable, "-m"]

    def benchmark(module: str, seconds: float, *arguments: str) -> Stage:
        results = directory / f"{module}{''.join(arguments)}.json"
        small = ["--shape", "tiny"] if module == "heads" else ["--quick"]
        command = [*python, f"bench.{module}", "--output", str(results), *small * (quick or rehearse)]
        return Stage([*command, *arguments], seconds, results=results)

    def sanitize(tool: str) -> Stage:
        workload = [*python, "tests.kernels.sanitizer_workload"]
        if rehearse:
            return Stage([*workload, "--device", "cpu"], 150, {"TRITON_INTERPRET": "1"})
        command = [
            find_tool("compute-sanitizer"),
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            "--print-limit",
            "20",
        ]
        command += ["--report-api-errors", "no"]  # torch probes with calls that it expects to fail
        for name in kernel_names():
            command += ["--kernel-name", f"kns={name}"]
        # Inside the blocks of torch's caching allocator, an access past a tensor's end would go unseen.
        return Stage([*command, *workload], 150, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    junit, machine = directory / "tests.xml", directory / "environment.json"
    tests = [*python, "pytest", "-q", "-m", "gpu", "--tb=short", "--durations=10", f"--junitxml={junit}"]
    if importlib.util.find_spec("xdist") and not rehearse:
        # A worker that has run out takes tests from the others, as some take a hundred times the rest.
        tests += ["-n", str(max(1, min(14, (os.cpu_count() or 1) - 2))), "--dist", "worksteal"]
    build = {} if rehearse else {"BATCHSPEC_CUDA": "1", "TORCH_CUDA_ARCH_LIST": device_architectures()}
    describe = "import sys, bench.report; bench.report.write(sys.argv[1], {})"
    return {
        "build": Stage([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], 150, build),
        "environment": Stage([sys.executable, "-c", describe, str(machine)], 60, results=machine),
        "tests": Stage(tests, 480, {"OMP_NUM_THREADS": "1"}, junit),
        "memcheck": sanitize("memcheck"),
        "racecheck": sanitize("racecheck"),
        "kernels": benchmark("kernels", 100),
        "compute": benchmark("compute", 100),
        "host_work": Stage([*python, "bench.host_work"], 120),
        "heads": benchmark("heads", 200),
        "profile": benchmark("gpu_profile", 500),
        "baselines": benchmark("gpu_profile", 500, "--plan", "baselines"),
    }


def find_tool(name: str) -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which(name) or shutil.which(name, path=toolkit) or name


def device_architectures() -> str:
    """As TORCH_CUDA_ARCH_LIST spells them. Importing torch to ask would take seconds."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        return " ".join(sorted(set(subprocess.check_output(query, text=True, timeout=30).split())))
    except (OSError, subprocess.SubprocessError) as error:
        raise SystemExit(f"no NVIDIA GPU answers ({error}); --rehearse runs without one") from error


def kernel_names() -> list[str]:
    """Parts of the names of our kernels: the C++ namespace, and each Triton function."""
    sources = "".join(path.read_text() for path in (ROOT / "specdec_kernels/triton").glob("*.py"))
    return ["specdec", *sorted(set(re.findall(r"@triton\.jit.*?\bdef (\w+)", sources, re.DOTALL)))]


def run_stage(stage: Stage, seconds: float) -> dict[str, Any]:
    record: dict[str, Any] = {"command": stage.command}
    if seconds <= 0:
        return {"status": "failed", "seconds": 0, "output": "no time was left", **record}
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "python"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    begin = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                stage.command,
                cwd=ROOT,
                env=environment | stage.environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            return {"status": "failed", "seconds": 0, "output": str(error), **record}
        try:
            status = "passed" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timed out"
            stop(process)
        log.seek(0)
        record["output"] = log.read()[-20_000:]
    if stage.results:
        try:
            record["results"] = read_results(stage.results)
        except (OSError, ValueError, ElementTree.ParseError) as error:
            record["output"] += f"\nno results: {error}"
            status = "failed" if status == "passed" else status
    return {"status": status, "seconds": round(time.monotonic() - begin, 1), **record}


def stop(process: subprocess.Popen[bytes]) -> None:
    """End a stage and its children. The interrupt lets pytest report on the tests that it has run."""
    for ending in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, ending)
            process.wait(4)


def read_results(path: Path) -> Any:
    if path.suffix == ".json":
        return json.loads(path.read_text())
    results: dict[str, Any] = {"passed": 0, "failed": {}, "skipped": {}}
    for case in ElementTree.parse(path).iter("testcase"):
        name = f"{case.get('classname')}::{case.get('name')}"
        if problems := [*case.iter("failure"), *case.iter("error")]:
            results["failed"][name] = (problems[0].text or "")[-3000:]
        elif (skipped := case.find("skipped")) is not None:
            results["skipped"][name] = skipped.get("message")
        else:
            results["passed"] += 1
    return results


def run_stages(stages: dict[str, Stage], output: Path, seconds: float, rehearse: bool) -> bool:
    """Run the stages by group within `seconds` in all, and say whether all passed."""
    begin = time.monotonic()
    records: dict[str, dict[str, Any]] = {name: {"status": "not run"} for name in stages}

    def save() -> bool:
        passed = all(record["status"] == "passed" for record in records.values())
        summary = {"passed": passed, "rehearsal": rehearse, "seconds": round(time.monotonic() - begin, 1)}
        output.write_text(json.dumps({**summary, "stages": records}, indent=1) + "\n")
        return passed

    output.parent.mkdir(parents=True, exist_ok=True)
    save()
    for group in GROUPS:
        left = seconds - (time.monotonic() - begin)
        with ThreadPoolExecutor(len(group)) as pool:
            running = {
                pool.submit(run_stage, stages[name], min(stages[name].seconds, left)): name
                for name in group
                if name in stages
            }
            for future in as_completed(running):
                record = records[running[future]] = future.result()
                if record["status"] != "passed":
                    print(record["output"][-1500:])
                print(f"{running[future]}: {record['status']} after {record['seconds']} s", flush=True)
                save()
    return save()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="where to write the JSON report")
    parser.add_argument("--part", choices=PARTS, default="tests")
    parser.add_argument(
        "--only", nargs="+", choices=STAGES, metavar="STAGE", help=f"instead, any of {STAGES}"
    )
    parser.add_argument("--quick", action="store_true", help="run the benchmarks on few and small cases")
    parser.add_argument("--rehearse", action="store_true", help="run what can run on a CPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        stages = plan_stages(Path(directory), options.rehearse, options.quick)
        wanted = options.only or ("build", "environment", *PARTS[options.part])
        chosen = {name: stage for name, stage in stages.items() if name in wanted}
        sys.exit(0 if run_stages(chosen, options.output, TOTAL_SECONDS, options.rehearse) else 1)


if __name__ == "__main__":
    main()

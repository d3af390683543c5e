"""The shipped kernels and launch code pass under each sanitizer, and copies with a fault do not."""

import functools
import json
import platform
import shutil
import subprocess
import sys

import pytest

from tests.kernels import realign_suite
from tests.kernels.cuda_host import launches
from tests.kernels.cuda_host.build import (
    ROOT,
    SANITIZERS,
    Fault,
    build_modules,
    compile_support,
    preloads,
    run,
)

CHECKS = {
    # ThreadSanitizer is the slower by far. It gets the checks that vary which threads share an address.
    "thread": [
        *("check_layouts", "check_head_sizes", "check_long_rows", "check_decoding_rounds", "check_random"),
        *("check_rebuild", "check_gather_rows", "check_accept_layouts", "check_vocabularies_of_many_parts"),
        *("check_stripes_narrow_on_an_idle_device", "check_overfull_rows_keep_their_last_slots"),
    ],
    "address": [check.__name__ for check in (*realign_suite.CHECKS, *launches.CHECKS)],
}
RACE, OVERFLOW, WRONG = "ThreadSanitizer: data race", "AddressSanitizer: heap-buffer-overflow", "bytes differ"
# Each fault, the check that meets it, and what that must report.
FAULTS = {
    "thread": {
        "no_barrier_in_a_move": (
            Fault("move_slots.cu", "__syncthreads();  // the tile is read", ""),
            "check_long_rows",
            RACE,
        ),
        "no_barrier_in_a_scan": (
            Fault("scan.cuh", "__syncthreads();  // the groups are scanned", "", "plan_slots.cu"),
            "check_rebuild",
            RACE,
        ),
        "wrong_direction_of_a_right_move": (
            Fault(
                "move_slots.cu",
                "-1>(lane, bounds + 2, plan.start, right_end - 1,",
                "+1>(lane, bounds + 2, plan.start, 0,",
            ),
            "check_long_rows",
            RACE,
        ),
        "blocks_that_overlap": (
            Fault("move_slots.cu", "job += gridDim.x", "job += 1"),
            "check_decoding_rounds",
            RACE,
        ),
    },
    "address": {
        "walk_out_of_the_tensor": (
            Fault("move_slots.cu", "walk<Unit, -1>", "walk<Unit, +1>"),
            "check_long_rows",
            OVERFLOW,
        ),
        "store_past_the_end": (
            Fault("plan_slots.cu", "w < a.width; w += kThreads", "w <= a.width; w += kThreads"),
            "check_rebuild",
            OVERFLOW,
        ),
        "store_between_slots": (
            Fault("move_slots.cu", " && column < g.columns", ""),
            "check_head_sizes",
            WRONG,
        ),
        "misaligned_load": (
            Fault("accept.cu", "(logits + head)", "(logits)"),
            "check_accept",
            "misaligned address",
        ),
    },
}


def without_address_randomization():
    """Older sanitizers cannot place their shadow memory under the wide randomization of newer kernels."""
    prefix = ["setarch", platform.machine(), "-R"]
    works = shutil.which("setarch") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if works else []


@pytest.fixture(scope="module")
def support(tmp_path_factory):
    return compile_support(tmp_path_factory.mktemp("support"))


def run_all(sanitizer, support, directory):
    """The exit code and the log of the shipped source, under None, and of each fault, under its name."""
    settings = [
        f"LD_PRELOAD={' '.join(preloads(sanitizer))}",
        "ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0",
        "TSAN_OPTIONS=halt_on_error=1:atexit_sleep_ms=0:history_size=0",
        *("CUDA_VISIBLE_DEVICES=", "OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1"),
    ]
    faults = FAULTS[sanitizer]
    modules = build_modules(sanitizer, support, {name: faults[name][0] for name in faults}, directory)
    checks = {None: CHECKS[sanitizer], **{name: [check] for name, (_, check, _) in faults.items()}}
    # Races show on whole grids. Grids cut short, as the largest inputs' are, get their turn in the other run.
    most_blocks = 2**31 if sanitizer == "thread" else 3
    logs = {name: directory / f"{name}.log" for name in modules}
    jobs = [
        {"module": module, "checks": checks[name], "log": str(logs[name]), "most_blocks": most_blocks}
        for name, module in modules.items()
    ]
    runner = [sys.executable, "-m", "tests.kernels.cuda_host.runner", json.dumps(jobs)]
    codes = run(*without_address_randomization(), "env", *settings, *runner, cwd=ROOT, timeout=900)
    return {name: (code, logs[name].read_text()) for name, code in zip(logs, json.loads(codes), strict=True)}


@pytest.fixture(scope="module")
def outcomes(support, tmp_path_factory):
    return functools.cache(lambda sanitizer: run_all(sanitizer, support, tmp_path_factory.mktemp(sanitizer)))


@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_shipped_source(outcomes, sanitizer):
    code, log = outcomes(sanitizer)[None]
    assert code == 0 and CHECKS[sanitizer][-1] in log, log


@pytest.mark.parametrize(("sanitizer", "fault"), [(name, fault) for name in FAULTS for fault in FAULTS[name]])
def test_a_fault_is_caught(outcomes, sanitizer, fault):
    code, log = outcomes(sanitizer)[fault]
    assert code != 0 and FAULTS[sanitizer][fault][2] in log, log

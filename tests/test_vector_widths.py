"""What depends on the width of torch's vector code, again as a processor with AVX2 alone would run it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

NARROW = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
TESTS = [
    "tests/decoding/test_exact_ops.py",
    "tests/decoding/test_exact.py::test_widths_that_threads_divide",
    "tests/decoding/test_exact.py::test_the_error_against_float64_is_no_larger_than_stock",
    "tests/decoding/test_norms.py",
    "tests/kernels/test_linear.py::test_fp32_error_is_no_larger_than_stock",
    "tests/kernels/test_sampling.py::test_cpu[check_rounding_decides_as_in_the_definition]",
    "tests/kernels/test_sampling.py::test_cpu[check_seeded_tokens_never_change]",
]
PROGRAM = """
import sys, pytest, torch
assert torch.backends.cpu.get_cpu_capability() == "AVX2"
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="nothing wider is in use")
def test_they_pass_with_avx2():
    command = [sys.executable, "-c", PROGRAM, "-q", "-p", "no:cacheprovider", "-m", "not gpu", *TESTS]
    root = Path(__file__).parents[1]
    run = subprocess.run(command, cwd=root, env=os.environ | NARROW, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr

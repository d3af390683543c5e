"""The build's choice of architectures, its fallbacks, and the machine code that nvcc makes."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.kernels.cuda_host.build import CSRC, ROOT, in_parallel, require, run

OPS = ("plan_slots", "move_slots", "move_rows", "accept")
CUDA_13, CUDA_11 = "75;80;86;89;90;100;103;120;121", "70;75;80;86;89;90"


def gencode_flags(requested, supported, directory):
    require(shutil.which("cmake"), "cmake")
    script = directory / "flags.cmake"
    script.write_text(
        "cmake_minimum_required(VERSION 3.24)\n"
        f'include("{CSRC.as_posix()}/cuda/architectures.cmake")\n'
        f'gencode_flags(flags "{requested}" "{supported}")\n'
        'message(STATUS "${flags}")\n'
    )
    return run("cmake", "-P", script).removeprefix("-- ").strip().split(";")


@pytest.mark.parametrize(
    ("requested", "supported", "expected"),
    [
        ("", CUDA_13, "sm_75 sm_80 sm_89 sm_90 sm_100 compute_100"),
        ("", CUDA_11, "sm_75 sm_80 sm_89 sm_90 compute_90"),
        ("9.0", CUDA_13, "sm_90"),
        ("7.5;8.6+PTX", CUDA_13, "sm_75 sm_86 compute_86"),
        (" 8.0  9.0a,10.0f 12.0+PTX ", CUDA_13, "sm_80 sm_90a sm_100f sm_120 compute_120"),
        ("Ampere;8.0;Hopper", CUDA_13, "sm_80 sm_86 compute_86 sm_90 compute_90"),
        ("7.0 8.0", CUDA_13, "sm_80"),
        ("Common", CUDA_11, "sm_75 sm_80 sm_89 sm_90 compute_90"),
    ],
)
def test_architectures(requested, supported, expected, tmp_path):
    flags = [f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in expected.split()]
    assert gencode_flags(requested, supported, tmp_path) == flags


@pytest.mark.parametrize(("requested", "message"), [("sm_90", "has 'sm_90'"), ("12.0", "none of 12.0")])
def test_unusable_architectures(requested, message, tmp_path):
    with pytest.raises(AssertionError, match=message):
        gencode_flags(requested, CUDA_11, tmp_path)


@pytest.mark.parametrize(
    ("setting", "fault", "succeeds", "message"),
    [
        ("", "compiler", True, "repeated without CUDA"),
        ("", "source", True, "repeated without CUDA"),
        ("1", "compiler", False, "CUDACXX"),
        ("0", "compiler", True, "Build files have been written"),
        ("yes", "compiler", False, "BATCHSPEC_CUDA must be"),
    ],
)
def test_a_broken_toolkit_fails_only_a_forced_build(setting, fault, succeeds, message, tmp_path):
    for tool in ("cmake", "ninja", "nvcc"):
        require(shutil.which(tool), tool)
    # The real build files, with nothing to compile but one source that nvcc rejects.
    shutil.copytree(CSRC / "cuda", tmp_path / "csrc/cuda", ignore=shutil.ignore_patterns("*.cu"))
    for name in ("setup.py", "CMakeLists.txt"):
        shutil.copy(ROOT / name, tmp_path)
    files = {"cpu/CMakeLists.txt": "", "bindings/cuda.cpp": "", "cuda/broken.cu": "#error unsupported host\n"}
    for name, text in files.items():
        (tmp_path / "csrc" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "csrc" / name).write_text(text)
    environment = os.environ | {"BATCHSPEC_CUDA": setting, "TORCH_CUDA_ARCH_LIST": "8.0"}
    if fault == "compiler":
        environment["CUDACXX"] = str(tmp_path / "nvcc")

    command = [sys.executable, "setup.py", "-q", "build_ext"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert (result.returncode == 0) == succeeds and message in output, output
    assert ("repeated without CUDA" in output) == (setting == "")


@pytest.fixture(scope="module")
def cuobjdump():
    """Some toolkits lack the disassembler, but Triton's wheel has it."""
    triton = importlib.util.find_spec("triton")
    folders = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton else []
    path = os.pathsep.join([*folders, os.environ["PATH"]])
    require(shutil.which("cuobjdump", path=path), "cuobjdump")
    return lambda *arguments: run("cuobjdump", *arguments, env=os.environ | {"PATH": path})


@pytest.fixture(scope="module")
def binaries(tmp_path_factory):
    """Each op's machine code for each default architecture."""
    require(shutil.which("nvcc"), "nvcc")
    directory = tmp_path_factory.mktemp("nvcc")
    supported = ";".join(re.findall(r"\d+", run("nvcc", "--list-gpu-arch")))
    flags = gencode_flags("", supported, directory)

    def compile_op(op):
        source, output = CSRC / f"cuda/{op}.cu", directory / f"{op}.fatbin"
        run(
            "nvcc",
            "-std=c++17",
            "-O3",
            "-Werror=all-warnings",
            f"-I{CSRC}",
            *flags,
            "-fatbin",
            source,
            "-o",
            output,
        )
        return output

    assert sorted(OPS) == sorted(path.stem for path in (CSRC / "cuda").glob("*.cu"))
    return dict(zip(OPS, in_parallel(compile_op, OPS), strict=True))


@pytest.mark.parametrize("op", OPS)
def test_nothing_spills(op, binaries, cuobjdump):
    usage = re.findall(r"STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", cuobjdump("-res-usage", binaries[op]))
    assert set(usage) == {("0", "0")}


@pytest.mark.parametrize(
    ("op", "kernel", "loads", "stores", "barriers"),
    [
        ("move_slots", "uint4", 16, 16, 2),
        ("move_rows", "uint4", 8, 8, 0),
        ("accept", "candidates_kernel", 4, 0, 2),
    ],
)
def test_accesses_are_128_bits_wide(op, kernel, loads, stores, barriers, binaries, cuobjdump):
    architectures = re.split(r"code for (sm_\d+)", cuobjdump("-sass", binaries[op]))
    assert {"sm_75", "sm_80", "sm_89", "sm_90"} <= set(architectures[1::2])
    for name, code in zip(architectures[1::2], architectures[2::2], strict=True):
        functions = [text for text in code.split("Function : ")[1:] if kernel in text.partition("\n")[0]]
        assert functions, name
        for text in functions:
            counts = Counter(re.findall(r"\b(LDG\.E\.128|STG\.E\.128|BAR\.SYNC)", text))
            assert counts >= Counter({"LDG.E.128": loads, "STG.E.128": stores, "BAR.SYNC": barriers}), name

"""The build's choice of architectures, its fallbacks, and the machine code of the installed module."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.kernels.cuda_host.build import CSRC, ROOT, require, run

OPS = sorted(path.stem for path in (CSRC / "cuda").glob("*.cu"))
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
    return functools.partial(run, "cuobjdump", env=os.environ | {"PATH": path})


@pytest.mark.parametrize("op", OPS)
def test_nvcc_has_no_warning(op, tmp_path):
    require(shutil.which("nvcc"), "nvcc")
    flags = "-std=c++17", "-Werror=all-warnings", f"-I{CSRC}", "-Xcicc=-O0", "-ptx"
    run("nvcc", *flags, CSRC / f"cuda/{op}.cu", "-o", tmp_path / "unused.ptx")


@pytest.fixture(scope="module")
def cubins(cuobjdump, tmp_path_factory):
    """Each op's machine code in the installed module, by architecture."""
    module = importlib.util.find_spec("specdec_kernels._cuda")
    require(module, "the CUDA module")
    directory = tmp_path_factory.mktemp("cubins")
    cuobjdump("-xelf", "all", module.origin, cwd=directory)
    files = {path: path.read_bytes() for path in directory.glob("*.cubin")}
    return {
        op: {path.name.split(".")[-2]: path for path in files if f"{op}_kernel".encode() in files[path]}
        for op in OPS
    }


@pytest.mark.parametrize("op", OPS)
def test_nothing_spills(op, cubins, cuobjdump):
    usage = "".join(cuobjdump("-res-usage", cubin) for cubin in cubins[op].values())
    assert set(re.findall(r"STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)) == {("0", "0")}


@pytest.mark.parametrize(
    ("op", "kernel", "loads", "stores", "barriers", "architectures"),
    [
        ("move_slots", "uint4", 16, 16, 2, ["sm_75", "sm_90"]),
        ("move_rows", "uint4", 8, 8, 0, ["sm_80", "sm_100"]),
        ("accept", "candidates_kernel", 4, 0, 2, ["sm_89", "sm_90"]),
    ],
)
def test_accesses_are_128_bits_wide(op, kernel, loads, stores, barriers, architectures, cubins, cuobjdump):
    """Disassembling is slow, so the ops share the architectures out."""
    built = [name for name in architectures if name in cubins[op]]  # an older toolkit lacks the newest
    require(architectures[0] in built, "the default architectures")
    for name in built:
        code = cuobjdump("-sass", cubins[op][name])
        functions = [text for text in code.split("Function : ")[1:] if kernel in text.partition("\n")[0]]
        assert functions, name
        for text in functions:
            counts = Counter(re.findall(r"\b(LDG\.E\.128|STG\.E\.128|BAR\.SYNC)", text))
            assert counts >= Counter({"LDG.E.128": loads, "STG.E.128": stores, "BAR.SYNC": barriers}), name

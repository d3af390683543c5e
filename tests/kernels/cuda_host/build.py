"""Builds `_cuda` for the host, from the shipped sources or from a copy with one fault put in."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CSRC = ROOT / "csrc"
SANITIZERS = {
    "thread": ("libtsan.so", ["-fsanitize=thread"]),
    # A misaligned access, which x86 forgives, is fatal on a GPU.
    "address": ("libasan.so", ["-fsanitize=address,alignment,bounds,signed-integer-overflow"]),
}


class Fault(NamedTuple):
    file: str
    old: str
    new: str
    source: str = ""  # the file to compile, where `file` is a header


def require(present, what):
    """Skip without a tool, but never in CI, where a skip would go unseen."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def in_parallel(function, items):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


def preloads(sanitizer):
    """A sanitizer must be loaded before all else, and it intercepts exceptions only if libstdc++ is too."""
    names = (SANITIZERS[sanitizer][0], "libstdc++.so")
    paths = [run("g++", f"-print-file-name={name}").strip() for name in names]
    require(all(map(os.path.isabs, paths)), names[0])
    return paths


def compile_object(source, directory, *flags):
    """Compiles a source, or precompiles a header."""
    is_header = source.suffix == ".h"
    language = "c++-header" if is_header else "c++"
    output = directory / (f"{source.name}.gch" if is_header else f"{source.stem}.o")
    common = ["-std=c++17", "-fPIC", "-Wall", "-Wextra", "-Wno-unknown-pragmas", "-fno-sanitize-recover=all"]
    run("g++", *common, *flags, f"-I{HERE}", f"-I{CSRC}", "-x", language, "-c", source, "-o", output)
    return output


def compile_support(directory):
    """The bindings and the device, which are the same under every sanitizer."""
    require(platform.system() == "Linux" and shutil.which("g++"), "g++ on Linux")
    require(importlib.util.find_spec("pybind11"), "pybind11")
    import pybind11

    headers = [f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
    jobs = [(CSRC / "bindings/cuda.cpp", "-fvisibility=hidden", *headers), (HERE / "device.cpp", "-O1")]
    return in_parallel(lambda job: compile_object(job[0], directory, *job[1:]), jobs)


def build_modules(sanitizer, support, faults, directory):
    """The path of the shipped module under None, and of each fault's under its name."""
    flags = ["-O0", *SANITIZERS[sanitizer][1]]  # optimising would take longer than it saves
    # The standard headers are half of each compilation.
    headers = "algorithm", "array", "functional", "stdexcept", "string", "vector"
    (standard := directory / "standard.h").write_text("".join(f"#include <{name}>\n" for name in headers))
    compile_object(standard, directory, *flags)
    flags += ["-include", standard]
    sources = sorted((CSRC / "cuda").glob("*.cu"))
    shipped = in_parallel(lambda source: compile_object(source, directory, *flags), sources)

    def link(name):
        objects, folder = {path.stem: path for path in shipped}, directory
        if name is not None:
            fault, folder = faults[name], directory / name
            copy = shutil.copytree(CSRC / "cuda", folder / "cuda")
            text = (copy / fault.file).read_text()
            assert text.count(fault.old) == 1, f"{name} no longer matches {fault.file}"
            (copy / fault.file).write_text(text.replace(fault.old, fault.new))
            source = copy / (fault.source or fault.file)
            objects[source.stem] = compile_object(source, folder, *flags, f"-I{folder}")
        run("g++", "-shared", "-pthread", *flags, *objects.values(), *support, "-o", folder / "_cuda.so")
        return name, str(folder / "_cuda.so")

    return dict(in_parallel(link, [None, *faults]))

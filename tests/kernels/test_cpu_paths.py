"""Vector instructions stay inside their own paths, so that a wheel runs on a processor without them."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from specdec_kernels.cpu import quantized
from specdec_kernels.cpu.paths import BEST_PATH, PATHS

SOURCES = Path(__file__).parents[2] / "csrc"
AVX512 = ["avx512f", "avx512dq", "avx512bw", "avx512vl"]

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"),
    reason="needs g++ on x86-64 Linux",
)


@pytest.mark.parametrize(
    "source", sorted(SOURCES.glob("cpu/*/path_avx*.cpp")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_path_exports_only_its_table(source, tmp_path):
    """The linker could hand any other symbol to portable code. Without inlining, all of them show."""
    flags = [f"-m{feature}" for feature in ("avx2", "fma", "f16c", *AVX512, "avx512bf16", "avx512vnni")]
    name, target = f"{source.parent.name}::{source.stem.removeprefix('path_')}", tmp_path / "path.o"
    subprocess.run(
        ["g++", "-std=c++17", "-O0", *flags, "-I", SOURCES, "-c", source, "-o", target], check=True
    )
    symbols = subprocess.check_output(["nm", "--demangle", "--defined-only", target], text=True).splitlines()
    assert not [symbol for symbol in symbols if "_GLOBAL__sub_I" in symbol], "it would run code at import"
    shared = [symbol.split()[2] for symbol in symbols if symbol.split()[1] in "TW"]
    assert [symbol.partition("(")[0] for symbol in shared] == [f"specdec::{name}_kernels"]


def test_the_best_path_is_the_one_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    expected = 0
    for needs in (["avx2", "fma", "f16c"], AVX512, ["avx512_bf16"]):
        if not flags.issuperset(needs):
            break
        expected += 1
    assert PATHS[BEST_PATH] == PATHS[expected]
    vnni = expected >= 2 and "avx512_vnni" in flags
    assert quantized.PATHS[quantized.path] == ("avx512_vnni" if vnni else PATHS[min(expected, 2)])

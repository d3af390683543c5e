"""Builds the native modules with CMake and ninja. Without a compiler, the package installs without them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def run(self) -> None:
        cuda = {"": "AUTO", "0": "OFF", "1": "ON"}.get(os.environ.get("BATCHSPEC_CUDA", ""))
        if cuda is None:
            raise SystemExit("BATCHSPEC_CUDA must be 0, 1 or unset")
        try:
            modules = self.compile(cuda)
        except subprocess.CalledProcessError:
            if cuda != "AUTO":
                raise
            # A toolkit can pass CMake's probe and still reject the host's compiler or headers.
            self.warn(
                "the build failed, so it is repeated without CUDA; BATCHSPEC_CUDA=1 makes this an error"
            )
            modules = self.compile("OFF")

        built = []
        for extension in self.extensions:
            destination = Path(self.get_ext_fullpath(extension.name))
            destination.unlink(missing_ok=True)
            if (modules / destination.name).exists():
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(modules / destination.name, destination)
                built.append(extension)
        self.extensions = built

    def compile(self, cuda: str) -> Path:
        """The directory of the modules that were built."""
        build = Path(self.build_temp).resolve()
        modules = build / "modules"
        shutil.rmtree(modules, ignore_errors=True)  # a module of an earlier configuration must not ship
        configure = [
            *("cmake", "--fresh", "-S", str(ROOT), "-B", str(build), "-G", "Ninja"),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={modules}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DBATCHSPEC_CUDA={cuda}",
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", str(build)], check=True)
        return modules


setup(
    packages=find_packages("python") + find_packages(include=["specdec_kernels*"]),
    package_dir={"batchspec": "python/batchspec", "specdec_kernels": "specdec_kernels"},
    package_data={"": ["py.typed"]},
    ext_modules=[Extension(f"specdec_kernels.{name}", sources=[]) for name in ("_cpu", "_cuda")],
    cmdclass={"build_ext": CMakeBuild},
)

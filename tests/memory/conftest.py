"""A driver on the host, with as much of `torch.cuda` as leads to it."""

import ctypes
import gc
import importlib.util
import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from batchspec.cache import addresses, memory
from batchspec.engine.loop import Loop
from tests.kernels.cuda_host.build import require, run


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    folders = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")]
    if triton := importlib.util.find_spec("triton"):
        folders.append(Path(triton.origin).parent / "backends/nvidia/include")
    folders = [folder for folder in folders if (folder / "cuda.h").exists()]
    require(folders and shutil.which("cc"), "cuda.h and a C compiler")
    built = tmp_path_factory.mktemp("driver") / "driver.so"
    run("cc", "-shared", "-fPIC", "-I", folders[0], Path(__file__).with_name("driver.c"), "-o", built)
    return built


class Stream:
    def __init__(self, driver):
        self.cuda_stream, self._driver, self._before = id(self), driver, {self}

    def wait_stream(self, other):
        self._before |= other._before

    def synchronize(self):
        self._driver.library.set_context(self._driver.local.guards > 0)
        self._driver.mark(self._driver.busy - self._before)


class Driver:
    """Its items are the variables of driver.c."""

    def __init__(self, path, patch):
        self.library, self.busy, self.emptied = ctypes.CDLL(path), set(), 0
        self.local, self.stream = threading.local(), Stream(self)
        libraries = {"libcuda.so.1": self.library}
        patch(addresses, "ctypes", SimpleNamespace(CDLL=libraries.__getitem__))
        patch(addresses, "_is_gpu", lambda device: True)
        patch(torch.cuda, "device", self._guard)
        patch(torch.cuda, "current_stream", lambda device: self.stream)
        patch(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
        patch(torch.cuda, "empty_cache", self._empty_cache)
        as_tensor, round = torch.as_tensor, Loop.round

        def from_interface(data, *args, **kwargs):
            """Like torch, numpy keeps the object alive."""
            if interface := getattr(data, "__cuda_array_interface__", None):
                data = np.asarray(SimpleNamespace(__array_interface__=interface, owner=data))
            return as_tensor(data, *args, **kwargs)

        patch(torch, "as_tensor", from_interface)
        patch(Loop, "round", lambda *args: (round(*args), self.queue_work())[0])

    def __getitem__(self, name):
        return ctypes.c_long.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        ctypes.c_long.in_dll(self.library, name).value = value

    def refuse(self, call, code):
        (ctypes.c_char * 64).in_dll(self.library, "refused").value, self["refusal"] = call.encode(), code

    def switch_stream(self):
        self.stream = Stream(self)

    def queue_work(self):
        self.mark(self.busy | {self.stream})

    def mark(self, busy):
        self.busy, self["busy_streams"] = busy, len(busy)

    def _empty_cache(self):
        self.emptied += 1
        self["capacity"] *= 2

    @contextmanager
    def _guard(self, device):
        self.local.guards = getattr(self.local, "guards", 0) + 1
        try:
            yield
        finally:
            self.local.guards -= 1
            if not self.local.guards:
                self.library.set_context(False)


@pytest.fixture
def driver(library, tmp_path, monkeypatch):
    """Every cache counts as large. The garbage collector is off, since memory must not wait for it."""
    made = Driver(shutil.copy(library, tmp_path), monkeypatch.setattr)
    monkeypatch.setattr(memory, "IDLE_BYTES", 0)
    gc.disable()
    gc.freeze()  # the stand-in for graphs searches all other objects for the tensor at an address
    yield made
    gc.unfreeze()
    gc.enable()
    assert not made["misuses"]

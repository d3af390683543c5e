"""`python -m tests.kernels.cuda_host.runner JOBS` runs checks on host builds of `_cuda`.

Importing torch under a sanitizer is slow, so it happens once, and each job is a fork that a report may kill.
"""

import contextlib
import ctypes
import importlib.util
import json
import multiprocessing
import os
import sys

import torch

import specdec_kernels
from specdec_kernels import backends
from tests.kernels import realign_suite
from tests.kernels.cuda_host import launches


class DeviceState(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("multiprocessors", "most_blocks", "failing_call", "launches", "blocks", "stream")
    )


def install(path):
    """Make "cuda" a backend for CPU tensors. Only torch's device guard and its stream are replaced."""
    spec = importlib.util.spec_from_file_location("specdec_kernels._cuda", path)
    sys.modules[spec.name] = specdec_kernels._cuda = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    device_type = backends.device_type
    backends.device_type = lambda name: "cpu" if name == "cuda" else device_type(name)
    backends.why_unusable.cache_clear()
    torch.cuda.device = contextlib.nullcontext
    torch._C._cuda_getCurrentRawStream = lambda device: launches.STREAM
    return DeviceState.in_dll(ctypes.CDLL(path), "device_state")


def run_job(module, checks, log, most_blocks):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT, 0o644), sys.stderr.fileno())
    state = install(module)
    for check in checks:
        print(check, file=sys.stderr, flush=True)
        state.__init__(multiprocessors=4, most_blocks=most_blocks, failing_call=-1, launches=0, blocks=0)
        if hasattr(launches, check):
            getattr(launches, check)(state)
        else:
            getattr(realign_suite, check)("cuda", "cpu")
            assert state.launches > 0


def main():
    torch.set_num_threads(1)
    codes = []
    for job in json.loads(sys.argv[1]):
        process = multiprocessing.get_context("fork").Process(target=run_job, kwargs=job)
        process.start()
        process.join()
        codes.append(process.exitcode)
    print(json.dumps(codes))


if __name__ == "__main__":
    main()

"""Ways to run the C++ linear op and attention on a chosen instruction set and number of threads."""

import contextlib
import functools

import pytest
import torch

from specdec_kernels.cpu import attention, linear
from specdec_kernels.cpu.paths import BEST_PATH, PATHS


@pytest.fixture(params=range(len(PATHS)), ids=PATHS)
def path(request, monkeypatch):
    """Makes the "cpu" backend take each path that the processor has."""
    if request.param > BEST_PATH:
        pytest.skip("the processor lacks these instructions")
    monkeypatch.setattr(linear, "linear", functools.partial(linear.linear, path=request.param))
    monkeypatch.setattr(attention, "attend", functools.partial(attention.attend, path=request.param))


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)

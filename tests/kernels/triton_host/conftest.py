import functools

import pytest

from tests.kernels.triton_host import compiler, tracker
from tests.kernels.triton_host.worker import Worker


@pytest.fixture(scope="session")
def interpreter():
    """`interpreter(function, *args)` calls it in a process where the Triton backend takes CPU tensors."""
    worker = Worker(interpret=True)
    yield worker
    worker.close()


@pytest.fixture(scope="session")
def tracked(interpreter):
    """As `interpreter`, and fails on a race or a stray access."""
    return functools.partial(interpreter, tracker.call)


@pytest.fixture(scope="session")
def compiled():
    """`compiled(target, function, *args)` lists the kernels that the function launches, built for a GPU."""
    worker = Worker(interpret=False)
    yield functools.partial(worker, compiler.launches)
    worker.close()

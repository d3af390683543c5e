"""Child processes for Triton, which chooses between its interpreter and its compiler once, at import."""

import importlib.util
import multiprocessing
import os
import pickle
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import pytest


class Worker:
    """`worker(function, *args)` calls a module-level function in a child process, and returns its result.

    Whatever the function raises comes back as an AssertionError with the traceback. The child starts at the
    first call and serves the later ones; a crash fails only the call that caused it.
    """

    def __init__(self, interpret):
        self._environment = {"TRITON_INTERPRET": str(int(interpret)), "OMP_NUM_THREADS": "1"}
        self._pool = None

    def __call__(self, function, *args, **kwargs):
        if importlib.util.find_spec("triton") is None:
            pytest.skip("needs Triton")
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        # Plain pickles copy tensors, where multiprocessing's own would move them to shared memory.
        with mock.patch.dict(os.environ, self._environment):  # the first submission starts the child
            future = self._pool.submit(_call, pickle.dumps((function, args, kwargs)))
        try:
            failure, result = future.result()
        except BrokenProcessPool:
            self.close()
            raise
        if failure:
            raise AssertionError(failure)
        return pickle.loads(result)

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None


def _call(payload):
    try:
        function, args, kwargs = pickle.loads(payload)
        return None, pickle.dumps(function(*args, **kwargs))
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc(), None

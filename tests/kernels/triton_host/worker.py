"""Child processes for Triton, which chooses between its interpreter and its compiler once, at import."""

import dataclasses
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
        self._prepare = _hasten_interpreter if interpret else None
        self._pool = None

    def __call__(self, function, *args, **kwargs):
        if importlib.util.find_spec("triton") is None:
            pytest.skip("needs Triton")
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), self._prepare)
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


def _hasten_interpreter():
    """Spares it two things that take half of its time and change no result."""
    from triton.runtime import interpreter

    # It works out whether each integer op overflows, and then drops the answer unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the whole language again at each call of a device function. Once a launch and module will do.
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _call(payload):
    try:
        function, args, kwargs = pickle.loads(payload)
        return None, pickle.dumps(function(*args, **kwargs))
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc(), None

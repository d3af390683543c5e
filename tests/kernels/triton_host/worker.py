"""Child processes for Triton, which chooses between its interpreter and its compiler once, at import."""

import dataclasses
import gc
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
        self._environment["TRITON_DISABLE_LINE_INFO"] = "1"  # which only slows the compiler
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
    """Spares it things that take most of its time and change no result."""
    import triton.language as tl
    from triton.runtime import interpreter

    gc.freeze()  # or its many small objects make the collector walk all of torch's, again and again

    # It works out whether each integer op overflows, and then drops the answer unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # Each op describes its types afresh, though a type's name says all there is to know.
    block_fields = _remembered(_fields_of(tl.block_type), lambda element, shape: (element.name, *shape))
    tensor_fields = _remembered(_fields_of(tl.tensor), lambda handle, kind: kind.name)
    tl.block_type.__init__ = lambda self, *args: vars(self).update(block_fields(*args))
    tl.tensor.__init__ = lambda self, handle, kind: vars(self).update(
        tensor_fields(None, kind), handle=handle
    )
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda kind: kind.name)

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


def _remembered(function, key):
    results = {}

    def remembered(*args):
        if (name := key(*args)) not in results:
            results[name] = function(*args)
        return results[name]

    return remembered


def _fields_of(kind):
    """A function that gives the attributes of a new instance, through today's constructor."""
    construct = kind.__init__

    def fields(*args):
        construct(instance := object.__new__(kind), *args)
        return vars(instance)

    return fields


def _call(payload):
    try:
        function, args, kwargs = pickle.loads(payload)
        return None, pickle.dumps(function(*args, **kwargs))
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc(), None

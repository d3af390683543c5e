"""An address tracker for Triton's interpreter, which runs one thing at a time and so hides every race.

Within a launch it refuses:
- an access to anything but an element of a tensor that the launch was given;
- two accesses to a byte by one program, one of them a store, with no barrier between them;
- two accesses to a byte by different programs, one of them a store.
"""

import contextlib
from unittest import mock

import numpy as np
import torch

from specdec_kernels import strided


class Violation(AssertionError):
    pass


def call(function, *args, **kwargs):
    with tracking():
        return function(*args, **kwargs)


@contextlib.contextmanager
def tracking():
    """Check every launch inside the block. Yields a list that gains each launch's `Accesses`."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    from specdec_kernels.triton import tables

    launches, by_address = [], []

    def describe(kv):  # the moves hand these tensors to their kernels as plain addresses
        by_address[:] = kv
        return strided.describe(kv)

    def launch(executor, *args, **kwargs):
        tensors = list(_tensors((*args, *kwargs.values())))
        if "addresses" in executor.arg_names:
            tensors += by_address
        launches.append(Accesses(executor.fn.__name__, tensors))
        run(executor, *args, **kwargs)
        launches[-1].finish()

    def before(name, hook):
        original = getattr(InterpreterBuilder, name)

        def method(builder, *args, **kwargs):
            hook(launches[-1], *args)
            return original(builder, *args, **kwargs)

        return mock.patch.object(InterpreterBuilder, name, method)

    run = GridExecutor.__call__
    with (
        mock.patch.object(tables, "describe", describe),
        mock.patch.object(GridExecutor, "__call__", launch),
        before("set_grid_idx", lambda log, *_: log.next_program()),
        before("create_barrier", lambda log, *_: log.barrier()),
        before("create_masked_load", lambda log, pointers, mask, *_: log.add(pointers, mask, False)),
        before("create_masked_store", lambda log, pointers, _, mask, *__: log.add(pointers, mask, True)),
    ):
        yield launches


class Accesses:
    """The loads and stores of one launch. Strays are refused before they happen, and races at the end."""

    def __init__(self, name, tensors):
        self.name = name
        self.bytes_loaded = self.bytes_stored = 0
        self._runs = _runs(tensors)
        self._log = []  # addresses, bytes at each, whether stored, program, interval between barriers
        self.program = self._interval = 0

    def next_program(self):
        self.program += 1
        self.barrier()

    def barrier(self):
        self._interval += 1

    def add(self, pointers, mask, store):
        addresses, active = np.broadcast_arrays(pointers.data, mask.data)
        addresses = addresses[active.astype(bool)].astype(np.int64)
        if not addresses.size:
            return
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        begins, ends = self._runs
        stray = addresses + size > ends[np.searchsorted(begins, addresses, side="right") - 1]
        kind = "store" if store else "load"
        if stray.any():
            raise Violation(f"{self.name}: stray {kind} at {addresses[stray][0]:#x}")
        if (addresses % size).any():
            raise Violation(f"{self.name}: misaligned {kind}")
        self.bytes_stored += store * size * addresses.size
        self.bytes_loaded += (not store) * size * addresses.size
        self._log.append((addresses, size, store, self.program, self._interval))

    def finish(self):
        log, self._log, self._runs = self._log, [], None
        stores = [entry for entry in log if entry[2]]
        if not stores:
            return
        low, high = min(e[0].min() for e in stores), max(e[0].max() + e[1] for e in stores)
        log = [entry for entry in log if entry[0].max() + entry[1] > low and entry[0].min() < high]
        grain = min(entry[1] for entry in log)
        cells = [(addresses[:, None] + np.arange(0, size, grain)).ravel() for addresses, size, *_ in log]
        order = np.argsort(np.concatenate(cells), kind="stable")  # by address, then by time
        cell = np.concatenate(cells)[order]
        details = np.repeat(np.array([entry[2:] for entry in log], np.int32), [len(c) for c in cells], axis=0)
        store, program, interval = details[order].T
        same = cell[1:] == cell[:-1]
        # A store that shares its interval with another access is next to one of them in this order.
        race = same & (interval[1:] == interval[:-1]) & ((store[1:] | store[:-1]) == 1)
        if race.any():
            raise Violation(f"{self.name}: race without a barrier at {cell[1:][race][0]:#x}")
        shared = cell[1:][same & (program[1:] != program[:-1])]
        stored = cell[store == 1]  # in order, so it can be searched
        clash = shared[np.searchsorted(stored, shared, "right") > np.searchsorted(stored, shared)]
        if clash.size:
            raise Violation(f"{self.name}: programs overlap at {clash[0]:#x}")


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from _tensors(value)


def _runs(tensors):
    """Where the stretches of bytes that belong to the tensors begin and end. A view's gaps are left out."""
    begins, ends = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
    for tensor in (tensor for tensor in tensors if tensor.numel()):
        starts, run = np.array([tensor.data_ptr()]), tensor.element_size()
        for stride, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            stride *= tensor.element_size()
            if stride == run:
                run *= count
            elif stride:
                starts = (np.arange(count)[:, None] * stride + starts).ravel()
        begins.append(starts)
        ends.append(starts + run)
    order = np.argsort(np.concatenate(begins))
    return np.concatenate(begins)[order], np.maximum.accumulate(np.concatenate(ends)[order])

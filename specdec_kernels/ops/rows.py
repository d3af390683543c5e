"""Dropping, swapping and repeating rows of a batch, in place."""

import operator
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from specdec_kernels.backends import select
from specdec_kernels.ops.checks import by_device, check_backend, check_cache, check_memory, check_tensor
from specdec_kernels.ops.library import define


def gather_rows(kv: Sequence[Tensor], index: Sequence[int] | Tensor, backend: str = "auto") -> list[Tensor]:
    """`tensor[index]` for each `[B, H, S, D]` tensor, in place: views of the first `len(index)` rows.

    A row with `index[i] == i` is not copied, and rows past `len(index)` are unchanged. `index` is read on the
    host, so give a list or a CPU tensor if nothing may wait for the device.
    """
    check_backend(backend)
    tensors = check_cache(kv)
    if isinstance(index, Tensor):
        check_tensor("index", index, "N")
        if not torch.compiler.is_compiling():
            check_memory("index", index)
    values = index.tolist() if isinstance(index, Tensor) else list(index)
    if any(isinstance(value, bool) for value in values):
        raise TypeError("index must hold row numbers, not a mask")
    rows = [operator.index(value) for value in values]
    _gather_rows_op(tensors, rows, backend)
    return [tensor[: len(rows)] for tensor in tensors]


def _steps(index: list[int]) -> list[tuple[int, int, bool]]:
    """(destination, source, swap) steps that gather in place when run in order."""
    pending = {row: source for row, source in enumerate(index) if row != source}
    readers = Counter(pending.values())
    steps = []
    free = [row for row in pending if not readers[row]]
    while free:  # overwrite the rows that nothing is still to read
        row = free.pop()
        source = pending.pop(row)
        steps.append((row, source, False))
        readers[source] -= 1
        if not readers[source] and source in pending:
            free.append(source)
    while pending:  # what is left are cycles
        row, source = pending.popitem()
        while source in pending:
            steps.append((row, source, True))
            row, source = source, pending.pop(source)
    return steps


def _gather_rows(kv: list[Tensor], index: list[int], backend: str) -> None:
    if not kv:
        return
    rows = kv[0].shape[0]
    if rows > 2**30:  # the Triton kernel packs both rows of a step into one argument
        raise ValueError(f"{rows} rows are too many to gather")
    if len(index) > rows:
        raise ValueError(f"cannot gather {len(index)} rows in place in a batch of {rows}")
    if outside := [row for row in index if not 0 <= row < rows]:
        raise ValueError(f"index {outside[0]} is out of range for a batch of {rows}")
    work = [(select(backend, "realign", device), tensors) for device, tensors in by_device(kv).items()]
    if steps := _steps(index):
        for kernels, tensors in work:
            kernels.move_rows(tensors, steps)
        torch.autograd.graph.increment_version(kv)


_gather_rows_op = define(
    "gather_rows_(Tensor(a!)[] kv, int[] index, str backend) -> ()",
    _gather_rows,
    lambda *_: None,
    bytewise=True,
)

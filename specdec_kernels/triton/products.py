"""What the kernels that multiply matrices share: tile sizes, and steps that the interpreter gets wrong."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Tile(NamedTuple):
    """A program owns `rows` rows of the output, and takes `step` terms of their sums at a time."""

    rows: int
    columns: int
    step: int
    warps: int
    stages: int


@functools.cache
def architecture(device: torch.device) -> str:
    """Such as "cuda:90" or "hip:gfx942"."""
    if _INTERPRETED:
        return "interpreter"
    with torch.cuda.device(-1 if device.index is None else device.index):
        target = triton.runtime.driver.active.get_current_target()
    return f"{target.backend}:{target.arch}"


@functools.cache
def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def aligned(tensor: Tensor, multiple: int = 1) -> Tensor:
    """The tensor, or a copy, on a 16-byte boundary and with outer strides that `multiple` divides.

    Triton compiles another kernel for another alignment, and only one kernel is sure to round one way.
    """
    if tensor.data_ptr() % 16 or any(stride % multiple for stride in tensor.stride()[:-1]):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _count(start: tl.tensor, stop: tl.tensor) -> Iterator[tl.tensor]:
    while start < stop:
        yield start
        start += 1


# Only `for` loops are pipelined, and with numpy 2.4 Triton 3.6 cannot interpret a range of run-time values.
steps = _count if _INTERPRETED else tl.range


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    # The interpreter's own multiplies the bits of bf16 values, in an order that changes from row to row.
    if _INTERPRETED:
        total += tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """On sm_100, Triton 3.6's ptxas fuses `a * b` into the next sum even with fusion off. This it cannot."""
    return tl.fma(a, b, 0.0)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest value of `dtype`."""
    if _INTERPRETED and dtype == tl.bfloat16:  # it would truncate
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result

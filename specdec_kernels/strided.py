"""Cache tensors as the native moves see them: addresses, byte strides, and the widest safe access."""

import functools
import math
from typing import NamedTuple

from torch import Tensor


class Geometry(NamedTuple):
    """A `[B, H, S, D]` tensor whose slots are `columns` accesses each. Strides are in bytes."""

    heads: int
    columns: int
    row_stride: int
    head_stride: int
    slot_stride: int
    column_stride: int


class Launch(NamedTuple):
    """Tensors that one launch moves, `unit` bytes at a time. Ordinary caches need just one, of 16 bytes."""

    unit: int
    addresses: list[int]
    geometries: list[Geometry]


def describe(kv: list[Tensor]) -> list[Launch]:
    """The launches for tensors of one device, none of them empty."""
    launches: dict[int, Launch] = {}
    for tensor in kv:
        address = tensor.data_ptr()
        unit, geometry = _geometry(tensor.shape, tensor.stride(), tensor.element_size(), address % 16)
        if unit not in launches:
            launches[unit] = Launch(unit, [], [])
        launches[unit].addresses.append(address)
        launches[unit].geometries.append(geometry)
    return list(launches.values())


@functools.lru_cache(maxsize=64)
def _geometry(
    shape: tuple[int, ...], strides: tuple[int, ...], size: int, offset: int
) -> tuple[int, Geometry]:
    # The stride of a dimension of length 1 is arbitrary, and must not narrow the access.
    row, head, slot, column = (s * size if n > 1 else 0 for n, s in zip(shape, strides, strict=True))
    if column in (0, size):
        unit = math.gcd(16, offset, row, head, slot, shape[3] * size)
        return unit, Geometry(shape[1], shape[3] * size // unit, row, head, slot, unit)
    return size, Geometry(shape[1], shape[3], row, head, slot, column)

"""Tables that reach a kernel by value: nothing is uploaded, and a captured graph keeps its own copy."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from specdec_kernels.strided import Geometry, describe

_TAG = 1 << 62 | 1
_FIELDS = tl.constexpr(7)  # of a geometry's entry: the first tensor that has it, then a `Geometry`
# Arguments may take 4 KiB, or 512 entries. This is the cache's share: 173 layers with one geometry.
_MAX_ENTRIES = 360


class Tensors(NamedTuple):
    """The cache tensors of one launch, with the largest counts of heads and columns among them."""

    addresses: tuple[int, ...]
    geometries: tuple[int, ...]
    unit: int
    heads: int
    columns: int


def pack(values: Iterable[int]) -> tuple[int, ...]:
    """Values below 2**61 as odd 64-bit integers, so that Triton finds nothing in them to recompile for."""
    return tuple([value << 1 | _TAG for value in values])


def tabulate(kv: list[Tensor]) -> Iterator[Tensors]:
    for launch in describe(kv):
        groups: dict[Geometry, list[int]] = {}
        entries = 0
        for address, geometry in zip(launch.addresses, launch.geometries, strict=True):
            if entries + 1 + _FIELDS.value > _MAX_ENTRIES:
                yield _tensors(groups, launch.unit)
                groups, entries = {}, 0
            entries += 1 if geometry in groups else 1 + _FIELDS.value
            groups.setdefault(geometry, []).append(address)
        yield _tensors(groups, launch.unit)


def _tensors(groups: dict[Geometry, list[int]], unit: int) -> Tensors:
    addresses: list[int] = []
    geometries: list[int] = []
    for (heads, columns, *strides), members in groups.items():
        geometries += len(addresses), heads, columns, *(stride // unit for stride in strides)
        addresses += members
    heads, columns = max(g.heads for g in groups), max(g.columns for g in groups)
    return Tensors(pack(addresses), pack(geometries), unit, heads, columns)


@triton.jit
def _unpack(entry: tl.tensor) -> tl.tensor:
    return (entry >> 1) & 0x1FFFFFFFFFFFFFFF


@triton.jit
def pick(table: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`table[index]`. Arguments have no address to index, so branch to a group of 16 and select in it."""
    entry = table[0]
    for group in tl.static_range(0, len(table), 16):
        if index // 16 == group // 16:
            for i in tl.static_range(group, group + 16):
                if i < len(table):
                    entry = tl.where(index == i, table[i], entry)
    return _unpack(entry)


@triton.jit
def locate(
    addresses: tl.tuple,
    geometries: tl.tuple,
    tensor: tl.tensor,
    head: tl.tensor,
    stripe: tl.tensor,
    UNIT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Pointers `[1, words]` to a stripe of row 0 and slot 0, which of them exist, and the two strides left.

    A word is an integer of the unit's size, or half of a 16-byte unit: the compiler fuses the two accesses.
    """
    heads, columns = geometries[1], geometries[2]
    row_stride, head_stride = geometries[3], geometries[4]
    slot_stride, column_stride = geometries[5], geometries[6]
    for i in tl.static_range(_FIELDS, len(geometries), _FIELDS):
        if tensor >= _unpack(geometries[i]):
            heads, columns = geometries[i + 1], geometries[i + 2]
            row_stride, head_stride = geometries[i + 3], geometries[i + 4]
            slot_stride, column_stride = geometries[i + 5], geometries[i + 6]

    WORDS: tl.constexpr = 2 if UNIT == 16 else 1
    WORD: tl.constexpr = (
        tl.int8 if UNIT == 1 else tl.int16 if UNIT == 2 else tl.int32 if UNIT == 4 else tl.int64
    )
    base = tl.multiple_of(pick(addresses, tensor).to(tl.pointer_type(WORD)), UNIT)
    word = tl.arange(0, COLUMNS * WORDS)
    column = stripe.to(tl.int64) * COLUMNS + word // WORDS
    offsets = (head * _unpack(head_stride) + column * _unpack(column_stride)) * WORDS + word % WORDS
    exists = column < tl.where(head < _unpack(heads), _unpack(columns), 0)
    return base + offsets[None, :], exists[None, :], _unpack(row_stride) * WORDS, _unpack(slot_stride) * WORDS

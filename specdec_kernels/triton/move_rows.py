"""Copies and swaps of whole rows. A program owns one tile of every row, and runs all the steps on it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec_kernels.triton.tables import locate, pack, pick, tabulate

_TILE = 512  # accesses per row and program
_FEW_STEPS, _MAX_STEPS = 16, 128  # the two lengths of table that are compiled


def move_rows(kv: list[Tensor], steps: list[tuple[int, int, bool]]) -> None:
    if not kv or not steps:
        return
    length = kv[0].shape[2]
    codes = [destination << 31 | source << 1 | swap for destination, source, swap in steps]
    with torch.cuda.device_of(kv[0]):
        for addresses, geometries, unit, heads, columns in tabulate(kv):
            stripe = min(1 << (columns - 1).bit_length(), _TILE)
            slots = _TILE // stripe
            stripes, tiles = -(-columns // stripe), -(-length // slots)
            for first in range(0, len(codes), _MAX_STEPS):
                part = codes[first : first + _MAX_STEPS]
                size = _FEW_STEPS if len(part) <= _FEW_STEPS else _MAX_STEPS
                table = pack(part + [0] * (size - len(part)))
                _move_rows[(len(addresses) * heads * tiles * stripes,)](
                    addresses, geometries, table, len(part), length, heads, stripes, unit, stripe, slots
                )


@triton.jit(do_not_specialize=["count", "length", "heads", "stripes"])
def _move_rows(
    addresses: tl.tuple,
    geometries: tl.tuple,
    steps: tl.tuple,
    count: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    stripes: tl.tensor,
    UNIT: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0), (length - 1) // SLOTS + 1
    stripe, tile = program % stripes, program // stripes % tiles
    head, tensor = program // stripes // tiles % heads, program // stripes // tiles // heads
    words, inside, row_stride, slot_stride = locate(
        addresses, geometries, tensor, head, stripe, UNIT, COLUMNS
    )
    slots = (tile.to(tl.int64) * SLOTS + tl.arange(0, SLOTS))[:, None]
    words += slots * slot_stride
    inside &= slots < length
    done = 0
    while done < count:
        step = pick(steps, done)
        destination = words + (step >> 31) * row_stride
        source = words + (step >> 1 & 0x3FFFFFFF) * row_stride
        swapped = inside & (slots < length * (step & 1))
        incoming, outgoing = tl.load(source, inside), tl.load(destination, swapped)
        # Triton does not promise that the same thread handles an element in each access.
        tl.debug_barrier()
        tl.store(destination, incoming, inside)
        tl.store(source, outgoing, swapped)
        tl.debug_barrier()
        done += 1

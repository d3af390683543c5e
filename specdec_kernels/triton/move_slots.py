"""The in-place move along the sequence.

A program owns a stripe of columns of one (tensor, row, head), for the whole sequence: a slot's source may be
any other slot, so the sequence can never be shared between programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec_kernels.triton.tables import locate, tabulate

_TILE = 1024  # accesses in flight per program: 8 for each thread
_BUSY = 512  # programs that fill a large GPU


def move_slots(kv: list[Tensor], plan: Tensor, start: int) -> None:
    rows, width = plan.shape[0], plan.shape[1] - 2
    if not rows or not width:
        return
    with torch.cuda.device_of(plan):
        for addresses, geometries, unit, heads, columns in tabulate(kv):
            sequences = len(addresses) * rows * heads
            stripe = _stripe_columns(columns, unit, sequences)
            stripes = -(-columns // stripe)
            _move_slots[(sequences * stripes,)](
                addresses, geometries, plan, width, start, heads, stripes, unit, stripe, _TILE // stripe
            )


def _stripe_columns(columns: int, unit: int, sequences: int) -> int:
    """Up to 256 bytes. Too few sequences are cut into more stripes, but none under a 64-byte DRAM access."""
    stripe = min(1 << (columns - 1).bit_length(), 256 // unit)
    while stripe * unit > 64 and sequences * -(-columns // stripe) < _BUSY:
        stripe //= 2
    return stripe


@triton.jit
def _slots(steps: tl.tensor, right_end: tl.tensor, left_begin: tl.tensor) -> tl.tensor:
    """Down from `right_end`, then up from `left_begin`, so that a slot is read before it is written."""
    return tl.where(steps < right_end, right_end - 1 - steps, steps - right_end + left_begin)


@triton.jit(do_not_specialize=["plan", "width", "start", "heads", "stripes"])
def _move_slots(
    addresses: tl.tuple,
    geometries: tl.tuple,
    plan: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    heads: tl.tensor,
    stripes: tl.tensor,
    UNIT: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    stripe, head = program % stripes, program // stripes % heads
    tensor = program // stripes // heads % len(addresses)
    row = (program // stripes // heads // len(addresses)).to(tl.int64)
    plan += row * (width + 2)
    right_end, left_begin = tl.load(plan), tl.load(plan + 1)
    total = right_end + (width - left_begin)
    if total > 0:
        words, inside, row_stride, slot_stride = locate(
            addresses, geometries, tensor, head, stripe, UNIT, COLUMNS
        )
        words += row * row_stride
        done, lanes = 0, tl.arange(0, SLOTS)
        upcoming = tl.load(plan + 2 + _slots(lanes, right_end, left_begin), lanes < total, other=-1)
        while done < total:
            sources, steps, ahead = upcoming[:, None], (done + lanes)[:, None], done + SLOTS + lanes
            tile = tl.load(words + sources * slot_stride, inside & (sources >= 0), other=0)
            # Fetched a tile early, so that the wait for the plan overlaps the wait for the data.
            upcoming = tl.load(plan + 2 + _slots(ahead, right_end, left_begin), ahead < total, other=-1)
            tl.debug_barrier()  # one warp's targets are another's sources
            targets = start + _slots(steps, right_end, left_begin)
            tl.store(words + targets * slot_stride, tile, inside & (steps < total))
            done += SLOTS

"""Shares attention's programs and scratch out among the rows, on the device, by their real lengths.

A row's leading splits are merged as they are summed, by one program, into the slot of scratch that each token
has. Every later split is kept apart in spare slots, so any program can sum it. All rows lead with the same
number of splits: the least power of two for which the spare slots suffice.
"""

import triton
import triton.language as tl

from specdec_kernels.triton.merge import SCAN

_EVERY_SPLIT = tl.constexpr(1 << 24)


@triton.jit
def _scan(
    batch: tl.tuple,
    start: tl.tensor,
    leading: tl.tensor,
    GROUP: tl.constexpr,
    PAIRS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For the rows from `start` on: their new tokens, their blocks, and their splits that are kept apart."""
    table, rows, width, window = batch
    each = start + tl.arange(0, SCAN)
    entry, exists = table + each.to(tl.int64) * width, each < rows
    new, cached = tl.load(entry + 1, exists, 0), tl.load(entry + 2, exists, 0)
    splits = tl.cdiv(cached + new, SPLIT) - tl.maximum(cached - window + 1, 0) // SPLIT
    return new, tl.cdiv(new * GROUP, PAIRS), tl.maximum(splits - leading, 0)


@triton.jit
def measure(
    batch: tl.tuple, spare: tl.tensor, GROUP: tl.constexpr, PAIRS: tl.constexpr, SPLIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number of leading splits, the blocks of all rows, and the splits that those blocks keep apart."""
    leading = tl.where(spare > 0, 1, _EVERY_SPLIT)
    blocks, apart, fits = 0, 0, False
    while not fits:
        all_blocks, all_apart = tl.zeros((SCAN,), tl.int32), tl.zeros((SCAN,), tl.int32)
        slots, start = tl.zeros((SCAN,), tl.int64), 0
        while start < batch[1]:
            new, own_blocks, own_apart = _scan(batch, start, leading, GROUP, PAIRS, SPLIT)
            all_blocks += own_blocks
            all_apart += own_blocks * own_apart
            slots += new.to(tl.int64) * own_apart
            start += SCAN
        blocks, apart = tl.sum(all_blocks), tl.sum(all_apart)
        # After a sum of 64 bits the assembler cannot tell that all threads agree, and attention would spill.
        fits = tl.sum(tl.minimum(slots, spare + 1).to(tl.int32)) <= spare
        leading = tl.where(fits, leading, 2 * leading)
    return leading, blocks, apart


@triton.jit
def locate(
    batch: tl.tuple,
    index: tl.tensor,
    leading: tl.tensor,
    load: tl.tensor,
    GROUP: tl.constexpr,
    PAIRS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row of program `index`, its place among that row's programs, and the row's first spare slot.

    A block has one program, and one more for every `load` splits that it keeps apart. A program that no row
    needs gets a row past the table's end.
    """
    row, before, slot, programs, start = 0, 0, 0, 0, 0
    while (programs <= index) & (start < batch[1]):
        new, blocks, apart = _scan(batch, start, leading, GROUP, PAIRS, SPLIT)
        own = blocks * (1 + apart // load)
        passed = programs + tl.cumsum(own, 0) <= index
        row += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, own, 0))
        slot += tl.sum(tl.where(passed, new * apart, 0))
        programs += tl.sum(own)
        start += SCAN
    return row, index - before, slot

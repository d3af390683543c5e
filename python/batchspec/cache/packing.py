"""A packed forward as one int64 plan, and as the inputs that the device makes of it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from batchspec.cache.batch import MAX_DECODE_TOKENS, Inputs, Packed, resolve
from batchspec.cache.buckets import bucket, power_of_two
from batchspec.cache.pages import SIZE
from specdec_kernels import RaggedBatch

_NARROWEST = 64  # pages of a row in a padded table


class Shape(NamedTuple):
    """Upper bounds on a forward. Those of equal shape differ only in their plans."""

    tokens: int
    logits: int
    rows: int
    pages: int  # of a row
    longest: int  # a row's new tokens

    def for_decode(self, bucket: Callable[[int], int]) -> "Shape":
        """Pads tokens, logits and rows to one size, so that a compiler needs only one symbol."""
        size = bucket(max(self.tokens, self.logits))
        return Shape(size, size, size, max(_NARROWEST, power_of_two(self.pages)), MAX_DECODE_TOKENS)

    def for_prefill(self) -> "Shape":
        """Pads to finer buckets, since here padding costs arithmetic."""
        size = bucket(-(-self.tokens // SIZE), per_doubling=4) * SIZE
        rows = max(8, power_of_two(self.rows))
        return Shape(size, self.logits, rows, max(_NARROWEST, power_of_two(self.pages)), size)

    def pack(
        self,
        ids: np.ndarray,
        logits_indices: np.ndarray,
        extents: np.ndarray,
        pages: np.ndarray,
        shifts: list[int],
    ) -> np.ndarray:
        """The plan, from a batch's `extents` and its rows' pages and shifts of position."""
        (positions, lengths, offsets), count, first = extents, len(ids), 2 * self.tokens + self.logits
        positions = positions + shifts if any(shifts) else positions
        plan = np.zeros(first + self.rows * (3 + self.pages), dtype=np.int64)
        table = plan[first:].reshape(self.rows, -1)
        table[len(pages) :, 0] = count
        table[: len(pages), :3] = extents[::-1].T
        table[: len(pages), 3 : 3 + pages.shape[1]] = pages
        plan[:count] = ids
        plan[self.tokens : self.tokens + count] = np.arange(count) + (positions - offsets).repeat(lengths)
        plan[2 * self.tokens : 2 * self.tokens + len(logits_indices)] = logits_indices
        return plan

    def unpack(
        self,
        vocab_size: int,
        pages: list[Tensor],
        used: tuple[int, int],
        is_decode: bool,
        plan: Tensor,
        draft: Tensor,
    ) -> Inputs:
        """The inputs that a plan stands for. Attention checks its tensors for `used` tokens and pages."""
        sizes = [self.tokens, self.tokens, self.logits, self.rows * (3 + self.pages)]
        ids, positions, logits_indices, table = plan.split(sizes)
        batch = RaggedBatch(table.view(self.rows, -1).int(), used[0], self.longest, used[1])
        layout = Packed(pages, batch, logits_indices)
        return Inputs(resolve(ids, draft, vocab_size)[None], positions[None], layout, is_decode)

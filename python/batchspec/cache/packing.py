"""A packed forward as one int64 plan, and as the inputs that the device makes of it."""

from collections.abc import Callable
from itertools import chain
from operator import sub
from typing import NamedTuple

import numpy as np
from torch import Tensor

from batchspec.cache.base import STEADY, padded_size, power_of_two, resolve
from batchspec.cache.pages import SIZE, Page
from specdec_kernels import RaggedBatch

_NARROWEST = 64  # pages of a row in a padded table


class Packed(NamedTuple):
    """The inputs of a packed forward. Padding belongs to no row."""

    ids: Tensor  # [T]
    positions: Tensor  # [T]
    picks: Tensor  # the tokens whose logits are wanted
    batch: RaggedBatch
    pages: list[Tensor]  # each attention's keys, then its values


class Shape(NamedTuple):
    """Upper bounds on a forward. Those of equal shape differ only in their plans."""

    tokens: int
    picks: int
    rows: int
    pages: int  # of a row
    longest: int  # a row's new tokens

    def steady(self, pad: Callable[[int], int]) -> "Shape":
        """One size serves all, so that a compiler needs only one symbol."""
        size = pad(max(self.tokens, self.picks))
        return Shape(size, size, size, max(_NARROWEST, power_of_two(self.pages)), STEADY)

    def prompt(self) -> "Shape":
        """Here padding costs arithmetic, so there are more sizes."""
        size = padded_size(-(-self.tokens // SIZE), per_octave=4) * SIZE
        rows = max(8, power_of_two(self.rows))
        return Shape(size, self.picks, rows, max(_NARROWEST, power_of_two(self.pages)), size)

    def pack(
        self, ids: list[int], picks: list[int], offsets: list[int], starts: list[int], pages: list[list[Page]]
    ) -> np.ndarray:
        """Row r has `ids[offsets[r] : offsets[r + 1]]`. The device waits, so rows get no loop."""
        first = 2 * self.tokens + self.picks
        plan = np.zeros(first + self.rows * (3 + self.pages), dtype=np.int64)
        table = plan[first:].reshape(self.rows, -1)
        table[:, 0] = len(ids)
        own = table[: len(pages)]
        own.T[:3] = offsets[:-1], [*map(sub, offsets[1:], offsets)], starts
        held = np.arange(self.pages) < np.array([*map(len, pages)])[:, None]
        own[:, 3:][held] = [page.number for page in chain(*pages)]
        plan[: len(ids)] = ids
        plan[self.tokens :][: len(ids)] = np.arange(len(ids)) + (own[:, 2] - own[:, 0]).repeat(own[:, 1])
        plan[2 * self.tokens :][: len(picks)] = picks
        return plan

    def unpack(
        self, vocab_size: int, pages: list[Tensor], used: tuple[int, int], plan: Tensor, draft: Tensor
    ) -> Packed:
        """`used` is the tokens and pages that attention checks its tensors for."""
        sizes = [self.tokens, self.tokens, self.picks, self.rows * (3 + self.pages)]
        ids, positions, picks, table = plan.split(sizes)
        batch = RaggedBatch(table.view(self.rows, -1).int(), used[0], self.longest, used[1])
        return Packed(resolve(ids, draft, vocab_size), positions, picks, batch, pages)

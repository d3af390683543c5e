"""Spends a round's tokens where they pay: from each token's chance to a count for each row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchspec.engine.cost_curve import Array

Counts = NDArray[np.intp]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Prices:
    """The seconds of a round's parts."""

    forward: Callable[[ArrayLike], Array]  # the target's, by its tokens
    padding: float  # the share of that forward in which all rows are as long as the longest
    step: float = 0.0  # a forward of the draft for one row
    member: float = 0.0  # what each further row adds to that
    per_token: bool = True  # each token of a row takes a step; otherwise one step gives them all
    filled: float = 1.0  # the share of the tokens asked for that the draft gives

    def verify(self, size: int, drafted: ArrayLike, width: ArrayLike) -> Array:
        """For `size` rows with so many draft tokens in all, and `width` in the longest."""
        packed = self.forward(np.add(size, drafted))
        return packed + self.padding * (self.forward(size * np.add(1, width)) - packed)


class Allocation(NamedTuple):
    seconds: float  # for a token
    counts: Counts
    looked_up: Flags  # whether a row's tokens are those of its offer


def allocate(offered: Array, drafted: Array, prices: Prices) -> Allocation:
    """The counts with the least expected time for a token.

    Args:
        offered: `[rows, k]`: what each token at hand is expected to gain, or 0 where there is none.
        drafted: likewise for the tokens that take steps of the draft.
    """
    if prices.padding == 1:
        return _best_rectangle(offered, drafted, prices)
    size = len(offered)
    best = _best_tokens(offered, np.ones(size, dtype=bool), prices)
    if not drafted.any():
        return best
    # Each row takes the source whose tokens gain the most over their price, which is counted in tokens.
    verify = float(prices.verify(size, 2 * size, 2) - prices.forward(size)) / (2 * size * best.seconds)
    step = (prices.member + (prices.step - prices.member) / drafted[:, 0].astype(bool).sum()) / best.seconds
    surplus = (drafted - verify - step * prices.per_token).clip(0).sum(1) - step * (not prices.per_token)
    looked_up = (drafted[:, 0] == 0) | ((offered - verify).clip(0).sum(1) > surplus.clip(0))
    mixed = _best_tokens(np.where(looked_up[:, None], offered, drafted), looked_up, prices)
    return mixed if mixed.seconds < best.seconds else best


def _best_rectangle(offered: Array, drafted: Array, prices: Prices) -> Allocation:
    """Tries each width with each number of the draft's tokens, where a short row costs as much as a long."""
    size, members = len(offered), np.count_nonzero(drafted[:, 0])
    offers, drafts = np.zeros((2, size, 1 + offered.shape[1]))  # what a row's first 0, 1, ... tokens gain
    offered.cumsum(1, out=offers[:, 1:])
    (drafted * prices.filled).cumsum(1, out=drafts[:, 1:])
    widths = np.arange(offers.shape[1])
    lengths = widths[: None if members else 1, None]
    gained = size + np.maximum(offers[:, None], drafts[:, : len(lengths), None]).sum(0)  # [lengths, widths]
    step = prices.step + prices.member * (members - 1)
    seconds = prices.forward(size * (1 + widths)) + step * (lengths if prices.per_token else lengths > 0)
    seconds = np.where(lengths <= widths, seconds / gained, np.inf)
    length, width = divmod(int(seconds.argmin()), len(widths))
    looked_up = offers[:, width] >= drafts[:, length]
    taken = np.where(looked_up[:, None], offered * (widths[:-1] < width), drafted * (widths[:-1] < length))
    return Allocation(seconds[length, width], (taken > 0).sum(1), looked_up)


def _best_tokens(gains: Array, looked_up: Flags, prices: Prices) -> Allocation:
    """Tries the n tokens that gain the most, for each n and each limit on a row's length.

    So it finds the edge of a kernel's tile, and the width past which padding or steps cost too much.
    """
    size = len(gains)
    plain = Allocation(float(prices.forward(size)) / size, np.zeros(size, dtype=np.intp), looked_up)
    rows, places = np.nonzero(gains > 0.01)
    if not len(rows):
        return plain
    order = np.argsort(-gains[rows, places], kind="stable")  # which keeps a row's tokens in their order
    rows, places = rows[order], places[order]
    stepped = ~looked_up[rows]
    taken = places <= np.arange(places.max() + 1)[:, None]  # [limits, tokens]
    share = taken * np.where(stepped, prices.filled, 1)
    seconds = prices.verify(size, share.cumsum(1), np.maximum.accumulate(share * (places + 1), 1))
    if stepped.any():
        stepped = taken & (stepped if prices.per_token else stepped & (places == 0))
        steps = np.maximum.accumulate(stepped * (places + 1), 1)
        seconds += steps * (prices.step - prices.member) + stepped.cumsum(1) * prices.member
    seconds /= size + (share * gains[rows, places]).cumsum(1)
    limit, last = divmod(int(seconds.argmin()), len(rows))
    if seconds[limit, last] >= plain.seconds:
        return plain
    chosen = rows[: last + 1][taken[limit, : last + 1]]
    return Allocation(seconds[limit, last], np.bincount(chosen, minlength=size), looked_up)

"""What all caches share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from batchspec.cache.memory import Memory
from batchspec.cache.meter import Meter

STEADY = 16  # the most new tokens of a row in a forward that is padded for replay


class Row(Protocol):
    """What the layers below the engine may know of a request. It is hashable."""

    index: int
    tokens: list[int]
    num_prompt_tokens: int
    max_length: int

    @property
    def shares_prefix(self) -> bool:
        """Whether its prompt may be taken from other rows, and so not be fed."""


class Limits(Protocol):
    """What a cache must know of its model."""

    @property
    def device(self) -> torch.device: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def max_length(self) -> int: ...


class Span(NamedTuple):
    """The tokens that one row brings to a forward, drafts included."""

    row: Row
    position: int  # of the first, in the row
    length: int
    offset: int  # of the first, among all the tokens of the forward


@dataclass(frozen=True)
class Batch:
    """One forward, planned on the host."""

    spans: list[Span]
    plan: np.ndarray  # int64: all that the device must be told
    unpack: Callable[[Tensor, Tensor], Any]  # from the plan on the device and the flat draft to model inputs
    scored: tuple[int, int]  # the rows, and the positions of each, whose logits are wanted
    num_logits: int  # those and their padding
    shape: Hashable = None  # equal for padded batches that differ only in `plan`; None for the others
    addresses: object = None  # the `Memory.version` that `unpack` points into
    steady: bool = False  # it is padded, and no row brings more than `STEADY` tokens


@dataclass(eq=False)
class KVCache(ABC):
    """Between rounds a row's cache trails its tokens by at least one, whose logits the next round needs."""

    model: Limits
    memory: Memory
    meter: Meter
    sharing: bool = False
    pad: Callable[[int], int] | None = None  # rounds sizes up, so that steady forwards have few shapes

    def __post_init__(self) -> None:
        self.num_shared_tokens = 0  # that were taken from other rows
        self.shareable: Callable[[Row], int] = lambda row: row.max_length  # a proposer may lower this
        self._queue = self.meter.queue  # forwards that read the memory may still wait in it
        self._cached: dict[Row, int] = {}
        self._live: Sequence[Row] = []
        self._spare_tokens = 0
        # The tokens of one forward: enough to reach the arithmetic limit, few enough to bound activations.
        self._chunk = 512 if self.model.device.type == "cpu" else 2048

    @abstractmethod
    def plan(self, rows: Sequence[Row], drafts: list[range], every_position: bool = True) -> Iterator[Batch]:
        """The forwards that feed each row its uncached tokens, and then those places of the flat draft.

        Queue each before asking for the next. Only the last is scored: after a row's last token, or with
        `every_position` from its last own token on. Logits past a row's draft are arbitrary.
        """

    @property
    @abstractmethod
    def token_bytes(self) -> int:
        """The memory that one more token takes."""

    @abstractmethod
    def bytes_needed(self, rows: Sequence[Row]) -> int:
        """The memory that these rows take together at their full length."""

    @property
    def packs_tightly(self) -> bool:
        """Whether forwards have no padding. Then the end of a prefill shares the scored forward."""
        return False

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes

    def bytes_taken(self, rows: Sequence[Row]) -> int:
        """As `bytes_needed`, but with what it already holds and will not give back."""
        return max(self.bytes_needed(rows), self.nbytes)

    def num_cached(self, row: Row) -> int:
        return self._cached.get(row, 0)

    def limit(self, rows: Sequence[Row], counts: list[int]) -> list[int]:
        """The counts of draft tokens, cut to what one forward of these rows can take."""
        room = (self.model.max_length - 1 - len(row.tokens) for row in rows)
        return [max(0, min(pair)) for pair in zip(counts, room, strict=True)]

    def roll_back(self, rows: Sequence[Row]) -> None:
        """Forget the rejected drafts. What is left equals a row's tokens, since the accepted drafts do."""
        for row in rows:
            if row in self._cached:
                self._cached[row] = min(self._cached[row], len(row.tokens) - 1)

    def reserve(self, rows: Sequence[Row], spare_tokens: int = 0) -> None:
        """Learn which rows are live, and how far the cache may grow beyond their needs, counted from zero."""
        self._live, self._spare_tokens = rows, spare_tokens
        self.memory.follow_stream()

    def release(self, row: Row) -> None:
        self._cached.pop(row, None)

    def close(self) -> None:
        self.memory.close()

    def _may_reuse(self, last: int, needed: int) -> bool:
        """Whether to make room for the tokens that the graphs know, now that the live rows need these.

        The spare tokens are half of the room. Other calls keep a quarter, unless these rows need it.
        """
        spare = self._spare_tokens
        return needed <= last <= min(2 * spare, max(1.5 * spare, 2 * needed))

    def _backlog(self, row: Row) -> int:
        """The tokens before the row's last that are still to be fed."""
        return max(0, len(row.tokens) - 1 - self._cached.get(row, 0))

    def _feed(self, row: Row, draft: range) -> list[int]:
        """Draft tokens may be on the device, so the host names them by their place: see `resolve`."""
        if (fed := self._cached.get(row, 0) - len(row.tokens)) >= 0:
            return [*range(~(draft.start + fed), ~draft.stop, -1)]
        return [*self._next_tokens(row, -fed), *range(~draft.start, ~draft.stop, -1)]

    def _next_tokens(self, row: Row, count: int) -> list[int]:
        """Only a draft model can meet a token that it does not know, and any stand-in will do for it."""
        first, size = self.num_cached(row), self.model.vocab_size
        return [token if token < size else 0 for token in row.tokens[first : first + count]]

    def _full_length(self, row: Row) -> int:
        return min(row.max_length, self.model.max_length) - 1


def resolve(ids: Tensor, draft: Tensor, vocab_size: int) -> Tensor:
    """Replace each negative id `~i` by the draft's i-th token, clamped to the vocabulary."""
    if not len(draft):
        return ids
    return torch.where(ids < 0, draft.take((~ids).clamp_(min=0)), ids).clamp_(0, vocab_size - 1)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def padded_size(size: int, per_octave: int = 2) -> int:
    step = max(1, power_of_two(size) // (2 * per_octave))
    return -(-size // step) * step


def few_sizes(tokens: int) -> int:
    """For packed forwards under graphs. Padding is nearly free on a GPU."""
    return max(8, padded_size(tokens))

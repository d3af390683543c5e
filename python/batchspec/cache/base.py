"""What all caches share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Protocol

import numpy as np
import torch

from batchspec.cache.batch import Batch
from batchspec.cache.memory import Memory
from batchspec.cache.meter import Meter
from batchspec.cache.row import Row, next_block


class Limits(Protocol):
    """What a cache must know of its model."""

    @property
    def device(self) -> torch.device: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_length(self) -> int: ...


@dataclass(eq=False)
class KVCache(ABC):
    """Plans the forwards that feed rows their uncached tokens. Run each batch before asking for the next.

    Between rounds a row's cache trails its tokens by at least one, whose logits the next round needs.
    """

    model: Limits
    memory: Memory
    meter: Meter
    sharing: bool = False
    bucket: Callable[[int], int] | None = None  # pads decode batches to a few shapes

    # Whether attention keeps a draft's NaN from the tokens before it. If not, the cache holds zeros for it.
    isolates_drafts = True

    def __post_init__(self) -> None:
        self.num_shared_tokens = 0  # that were taken from other rows
        self._cached: dict[Row, int] = {}
        self._live: Sequence[Row] = []
        self._spare_tokens = 0
        # The tokens of one forward: enough to reach the arithmetic limit, few enough to bound activations.
        self._chunk = 512 if self.model.device.type == "cpu" else 2048

    @abstractmethod
    def prefill(self, rows: Sequence[Row], shareable: Mapping[Row, int]) -> Batch | None:
        """The next chunk for rows that are behind, or None once `decode` can take what is left.

        `shareable` limits how many of a row's first tokens may be taken from other rows.
        """

    @abstractmethod
    def decode(self, rows: Sequence[Row], drafts: list[range], every_position: bool = True) -> Batch:
        """Feeds each row its uncached tokens, and then those places of the flat draft.

        It scores the last of them, or with `every_position` all from the row's own last token on. Logits
        past a row's draft are arbitrary.
        """

    def advance(self, rows: Sequence[Row], drafts: np.ndarray) -> Batch:
        """`decode` for the last position, where each row lacks only the last token of its draft.

        `drafts` is `[2, rows]`: where each begins and ends.
        """
        return self.decode(rows, list(map(range, *drafts.tolist())), every_position=False)

    @abstractmethod
    def extend(self, counts: Mapping[Row, int]) -> Batch:
        """Feeds each row up to so many tokens of its backlog, and scores them all: see `logits_offsets`."""

    @abstractmethod
    def fork(self, source: Row, row: Row) -> None:
        """Starts a new row with all that is cached of another, whose tokens it begins with."""

    @property
    @abstractmethod
    def token_bytes(self) -> int:
        """The memory that one more token takes."""

    @abstractmethod
    def bytes_needed(self, rows: Sequence[Row]) -> int:
        """The memory that these rows take together at their full length."""

    @abstractmethod
    def is_behind(self, rows: Sequence[Row]) -> bool:
        """Whether the rows lack more tokens than a decode batch is meant for."""

    @property
    def packs_tightly(self) -> bool:
        """Whether forwards have no padding. Then the end of a prefill shares the forward of `decode`."""
        return False

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes

    def bytes_taken(self, rows: Sequence[Row]) -> int:
        """As `bytes_needed`, but with what it already holds and will not give back."""
        return max(self.bytes_needed(rows), self.nbytes)

    def num_cached(self, row: Row) -> int:
        return self._cached.get(row, 0)

    def lengths(self, rows: Iterable[Row]) -> list[int]:
        """`num_cached` of each row."""
        return list(map(self._cached.get, rows, repeat(0)))

    def limit(self, rows: Sequence[Row], counts: list[int]) -> list[int]:
        """The counts of draft tokens, cut to what one forward of these rows can take."""
        end = self.model.max_length - 1
        return [
            count if count <= (room := end - len(row.tokens)) else max(0, room)
            for row, count in zip(rows, counts, strict=True)
        ]

    def roll_back(self, rows: Sequence[Row]) -> None:
        """Forgets the rejected drafts. What is left equals a row's tokens, since the accepted drafts do."""
        for row, cached in zip(rows, self.lengths(rows), strict=True):
            if cached >= (length := len(row.tokens)):
                self._cached[row] = length - 1

    def reserve(self, rows: Sequence[Row], spare_tokens: int = 0) -> None:
        """Learns which rows are live, and to how many tokens the cache may grow beyond their needs."""
        self._live, self._spare_tokens = rows, spare_tokens

    def release(self, row: Row) -> None:
        self._cached.pop(row, None)

    def _may_reuse(self, last: int, needed: int) -> bool:
        """Whether to allocate the `last` call's tokens again, which its graphs know, for `needed` tokens.

        The spare tokens are half of the room. Other calls keep a quarter, unless these rows need it.
        """
        spare = self._spare_tokens
        return needed <= last <= min(2 * spare, max(1.5 * spare, 2 * needed))

    def _backlog(self, row: Row) -> int:
        """The tokens before the row's last that are still to be fed."""
        return max(0, len(row.tokens) - 1 - self._cached.get(row, 0))

    def _block(self, row: Row) -> int:
        """How many tokens the row must be fed next and alone, if its backlog has a bidirectional run."""
        return min(next_block(row, self.num_cached(row), self._chunk), self._backlog(row)) if row.media else 0

    def _shifts(self, rows: Sequence[Row]) -> list[int]:
        """By how much the positions of the rows' new tokens differ from their places."""
        return [row.media.shift if row.media else 0 for row in rows]

    def _feeds(self, rows: Sequence[Row], drafts: list[range]) -> list[list[int]]:
        """Each row's uncached tokens and then its draft's, which are named by their place: see `resolve`."""
        return [
            [*range(~(draft.start + fed), ~draft.stop, -1)]
            if (fed := cached - len(row.tokens)) >= 0
            else [*row.tokens[cached:], *range(~draft.start, ~draft.stop, -1)]
            for row, cached, draft in zip(rows, self.lengths(rows), drafts, strict=True)
        ]

    def _next_tokens(self, row: Row, count: int) -> list[int]:
        first = self.num_cached(row)
        return row.tokens[first : first + count]

    def _full_length(self, row: Row) -> int:
        return min(row.max_length, self.model.max_length) - 1

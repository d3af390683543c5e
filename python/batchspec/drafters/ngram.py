"""Prompt lookup: a row's own text predicts how it goes on."""

from batchspec.cache.row import Row
from batchspec.drafters.protocol import Drafter

_SIZES = (3, 2, 1)


class NgramDrafter(Drafter):
    """Proposes what last followed the longest known suffix of a row."""

    def __init__(self) -> None:
        self._followers: dict[Row, dict[tuple[int, ...], int]] = {}  # n-gram -> the position after it
        self._indexed: dict[Row, int] = {}

    def propose(self, rows: list[Row], counts: list[int]) -> list[list[int]]:
        return [self._continue(row, count) if count else [] for row, count in zip(rows, counts, strict=True)]

    def release(self, row: Row) -> None:
        self._followers.pop(row, None)
        self._indexed.pop(row, None)

    def _continue(self, row: Row, count: int) -> list[int]:
        tokens, followers = row.tokens, self._followers.setdefault(row, {})
        for end in range(self._indexed.get(row, 1), len(tokens)):
            for size in _SIZES:
                followers[tuple(tokens[max(end - size, 0) : end])] = end
        self._indexed[row] = len(tokens)
        for size in _SIZES:
            if start := followers.get(tuple(tokens[-size:])):
                # A shorter match is weaker evidence. One that runs into the row's end repeats its period.
                length = count if size == _SIZES[0] else min(count, size)
                return [tokens[start + i % (len(tokens) - start)] for i in range(length)]
        return []

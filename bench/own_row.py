"""The baseline for lookups: the "ngram" of release 7460226, which reads one row and keeps no odds."""

from batchspec import Drafter
from batchspec.cache.row import Row

SIZES = (3, 2, 1)


class OwnRow(Drafter):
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
            for size in SIZES:
                followers[tuple(tokens[max(end - size, 0) : end])] = end
        self._indexed[row] = len(tokens)
        for size in SIZES:
            if start := followers.get(tuple(tokens[-size:])):
                # A shorter match is weaker evidence. One that runs into the row's end repeats its period.
                length = count if size == SIZES[0] else min(count, size)
                return [tokens[start + i % (len(tokens) - start)] for i in range(length)]
        return []

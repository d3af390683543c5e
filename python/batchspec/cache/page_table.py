"""Each row's pages, as a list and in the table of numbers that attention reads."""

from collections.abc import Iterable
from itertools import repeat

import numpy as np

from batchspec.cache.buckets import power_of_two
from batchspec.cache.pages import Page
from batchspec.cache.row import Row


class PageTable:
    """Changes a number only where a page changes, so that planning does not grow with a row's length."""

    def __init__(self) -> None:
        self.pages: dict[Row, list[Page]] = {}
        self._slots: dict[Row, int] = {}
        self._free: list[int] = []
        self._numbers = np.zeros((8, 8), dtype=np.int64)  # [slots, pages], with 0 past a row's last

    def of(self, row: Row) -> list[Page]:
        """The row's pages, to be changed only through this table."""
        if row not in self.pages:
            self._slots[row] = self._free.pop() if self._free else len(self._slots)
            self.pages[row] = []
        return self.pages[row]

    def put(self, row: Row, index: int, page: Page) -> None:
        """Replaces one of the row's pages, or adds one after the last."""
        self.of(row)[index : index + 1] = [page]
        place, held = (self._slots[row], index), self._numbers.shape
        if place[0] >= held[0] or place[1] >= held[1]:
            more = [(0, max(0, power_of_two(at + 1) - size)) for at, size in zip(place, held, strict=True)]
            self._numbers = np.pad(self._numbers, more)
        self._numbers[place] = page.number

    def remove(self, row: Row) -> list[Page]:
        if row not in self.pages:
            return []
        self._free.append(slot := self._slots.pop(row))
        self._numbers[slot : slot + 1] = 0
        return self.pages.pop(row)

    def counts(self, rows: Iterable[Row]) -> list[int]:
        """How many pages each row has."""
        return list(map(len, map(self.pages.get, rows, repeat(()))))

    def numbers(self, rows: Iterable[Row], width: int) -> np.ndarray:
        """`[rows, width]`, for rows that have a page."""
        return self._numbers[:, :width].take(list(map(self._slots.__getitem__, rows)), axis=0)

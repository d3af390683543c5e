"""How many pages rows need at their full length, where the whole pages of a common prompt count once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from batchspec.cache.pages import SIZE, pages_for
from batchspec.cache.row import Row, prefix_keys

Describe = Callable[[Row], tuple[int, bool]]  # a row's full length, and whether it shares its prompt


class _Need(NamedTuple):
    own: int  # pages
    prefixes: list[int]  # a hash for each of the others. A hash will do, since it picks no content.


class Demand:
    """Counts those pages. It remembers its last answers, since each round asks about the same rows."""

    def __init__(self) -> None:
        self._needs: WeakKeyDictionary[Row, _Need] = WeakKeyDictionary()
        self._answers: list[tuple[list[Row], int]] = []  # for the live rows, and for them with the next

    def pages(self, rows: Sequence[Row], describe: Describe) -> int:
        rows = list(rows)
        for asked, pages in self._answers:
            if asked == rows:
                return pages
        for row in rows:
            if row not in self._needs:
                self._needs[row] = _need(row, *describe(row))
        needs = [self._needs[row] for row in rows]
        pages = sum(need.own for need in needs) + len(set().union(*(need.prefixes for need in needs)))
        self._answers = [(rows, pages), *self._answers[:1]]
        return pages

    def forget(self, row: Row) -> None:
        self._answers = [answer for answer in self._answers if row not in answer[0]]


def _need(row: Row, length: int, shares: bool) -> _Need:
    prefixes = [0]
    for end in range(SIZE, min(row.num_prompt_tokens, length), SIZE) if shares else ():
        prefixes.append(hash((prefixes[-1], prefix_keys(row, end - SIZE, end))))
    return _Need(pages_for(length) - len(prefixes) + 1, prefixes[1:])

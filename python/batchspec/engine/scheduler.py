"""Which rows are live, and which of them the next round takes. No tensor is touched here."""

from collections import defaultdict, deque
from collections.abc import Callable

from batchspec.sampling.sequence import Sequence

Fits = Callable[[list[Sequence]], bool]
_SORTED_BATCHES = 32  # how far ahead a lazy source is read in order to sort it


class Scheduler:
    """Keeps up to `window` rows live, in their order of arrival and as far as memory allows."""

    def __init__(self, batch_size: int, window: int, longest_first: bool = False) -> None:
        self.live: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._batch_size, self._window, self._longest_first = batch_size, window, longest_first

    def queue(self, rows: list[Sequence]) -> None:
        """Adds waiting rows. Only those that arrive together are sorted, or a short one could starve."""
        self.waiting += sorted(rows, key=lambda row: -len(row.tokens)) if self._longest_first else rows

    def wants(self, arriving: int) -> bool:
        """Whether one more row could be put to use, beside those that are about to be queued."""
        if len(self.waiting) >= (places := self._places()):
            return False
        ahead = _SORTED_BATCHES * self._batch_size if self._longest_first else places - len(self.waiting)
        return arriving < ahead

    def admit(self, fits: Fits) -> None:
        for _ in range(min(self._places(), len(self.waiting))):
            if self.live and not fits([*self.live, self.waiting[0]]):
                return
            self.live.append(self.waiting.popleft())

    def pick(self) -> list[Sequence]:
        return list(self.live)

    def retire(self, row: Sequence) -> None:
        self.live.remove(row)

    def drop_finished(self) -> list[Sequence]:
        """The rows that ended while they waited."""
        dropped = [row for row in self.waiting if row.finish_reason]
        self.waiting = deque(row for row in self.waiting if not row.finish_reason)
        return dropped

    def _places(self) -> int:
        return self._window - len(self.live)


class AllAtOnce(Scheduler):
    """All rows run as one batch, for callbacks that expect the whole of it."""

    def __init__(self) -> None:
        super().__init__(0, 0)

    def admit(self, fits: Fits) -> None:
        if len(self.waiting) > 1 and not fits(list(self.waiting)):
            raise ValueError("with callbacks a batch runs as one, and this one does not fit in kv_budget")
        self.live += self.waiting
        self.waiting.clear()


class EqSpec(Scheduler):
    """A fixed batch runs to its end before the next begins."""

    def _places(self) -> int:
        return 0 if self.live else self._window


class ExSpec(Scheduler):
    """A sliding window that refills at once, and from which a batch of one length is preferred.

    No live row sits out more than `PATIENCE + window / batch_size` rounds in a row.
    """

    PATIENCE = 16

    def __init__(self, batch_size: int, window: int, longest_first: bool = False) -> None:
        super().__init__(batch_size, window, longest_first)
        self._waited: dict[Sequence, int] = {}

    def pick(self) -> list[Sequence]:
        if len(self.live) <= self._batch_size:
            self._waited = dict.fromkeys(self.live, 0)
            return list(self.live)
        waited = {row: self._waited.get(row, 1) for row in self.live}
        overdue = sorted((row for row in waited if waited[row] > self.PATIENCE), key=lambda row: -waited[row])
        # After the overdue come the rows of the last round, which are already side by side in the cache.
        order = overdue + sorted(
            (row for row in waited if waited[row] <= self.PATIENCE),
            key=lambda row: (waited[row] > 0, -waited[row]),
        )
        by_length: dict[int, list[Sequence]] = defaultdict(list)
        for row in order:
            by_length[len(row.tokens)].append(row)
        urgent = set(overdue[: self._batch_size])
        # A smaller group would save one realignment at the price of a part-empty forward, which costs more.
        groups = (
            rows for rows in by_length.values() if len(rows) >= self._batch_size and urgent <= set(rows)
        )
        picked = set(next(groups, order)[: self._batch_size])
        self._waited = {row: 0 if row in picked else waited[row] + 1 for row in waited}
        return [row for row in self.live if row in picked]

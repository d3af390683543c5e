"""Which rows are live, and which of them the next round takes. No tensor is touched here."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from batchspec.engine.sequence import Sequence


class Scheduler:
    """Keeps up to `window` rows live, as far as `fits` allows. A `None` from the source means "not yet"."""

    def __init__(
        self,
        source: Iterator[Sequence | None],
        batch_size: int,
        window: int,
        fits: Callable[[list[Sequence]], bool],
    ) -> None:
        self.live: list[Sequence] = []
        self.exhausted = False
        self._source = source
        self._batch_size = batch_size
        self._window = window
        self._fits = fits
        self._queued: Sequence | None = None

    def admit(self) -> None:
        while len(self.live) < self._window and not self.exhausted:
            try:
                self._queued = self._queued or next(self._source)
            except StopIteration:
                self.exhausted = True
            if self._queued is None or (self.live and not self._fits([*self.live, self._queued])):
                return
            self.live.append(self._queued)
            self._queued = None

    def pick(self) -> list[Sequence]:
        return list(self.live)

    def retire(self, row: Sequence) -> None:
        self.live.remove(row)


class EqSpec(Scheduler):
    """A fixed batch runs to its end before the next begins."""

    def admit(self) -> None:
        if not self.live:
            super().admit()


class ExSpec(Scheduler):
    """A sliding window that refills at once, and from which a batch of one length is preferred.

    No live row sits out more than `PATIENCE + window / batch_size` rounds in a row.
    """

    PATIENCE = 16

    def __init__(
        self,
        source: Iterator[Sequence | None],
        batch_size: int,
        window: int,
        fits: Callable[[list[Sequence]], bool],
    ) -> None:
        super().__init__(source, batch_size, window, fits)
        self._waited: dict[Sequence, int] = {}

    def pick(self) -> list[Sequence]:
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

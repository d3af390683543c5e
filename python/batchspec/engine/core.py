"""The engine as the rest of the package drives it: rows come and go at any time, and each step is a round."""

import threading
import time
from collections import deque
from collections.abc import Callable

from batchspec import signals
from batchspec.cache.row import UnreadableMedia
from batchspec.engine.branching import score_continuations, with_forks
from batchspec.engine.budget import Claim
from batchspec.engine.loop import Loop, release_media
from batchspec.engine.scheduler import Scheduler
from batchspec.engine.tally import Tally
from batchspec.messages import Request, number_of
from batchspec.sampling.sequence import Sequence


class EngineCore:
    """The rows are its only lasting state. If a round raises, the next starts from them with new caches.

    `add` and `abort` may be called from any thread. Call `step` with signals held, and neither it nor
    `close` from two threads at once.

    Args:
        reopen: makes a loop on the models as they are then.
        put_back: takes a loop whose graphs and memory can serve another engine.
        read: makes a request's rows, given its index.
    """

    def __init__(
        self,
        loop: Loop,
        reopen: Callable[[], Loop],
        put_back: Callable[[Loop], None],
        scheduler: Scheduler,
        tally: Tally,
        claim: Claim,
        read: Callable[[int, Request], list[Sequence]],
    ) -> None:
        self.stats = loop.meter.stats
        self.unfinished: dict[int, list[Sequence]] = {}  # by request: the rows whose end has not been taken
        self.num_added = 0
        self._loop: Loop | None = loop
        self._reopen, self._put_back, self._read = reopen, put_back, read
        self._scheduler, self._tally, self._claim = scheduler, tally, claim
        self._stale = self._broken = False
        self._added: deque[Sequence] = deque()  # by any thread, for the next round
        self._aborted: deque[int] = deque()
        self._changed: dict[Sequence, None] = {}  # and not yet taken, in order
        self._adding = threading.Lock()

    @property
    def has_room(self) -> bool:
        """Whether a lazy source should be read further before the next step."""
        return self._scheduler.wants(len(self._added))

    def add(self, request: Request) -> list[Sequence]:
        """Checks a request and queues its rows, one for each sample."""
        with self._adding:
            loop, index = self._open_loop(), self.num_added
            try:
                rows = self._read(index, request)
                self._claim.check(loop, with_forks(rows[:1]))
            except (ValueError, TypeError) as error:
                kind = ValueError if isinstance(error, UnicodeError) else type(error)
                raise kind(f"prompt {number_of(request, index)}: {error}") from error
            with signals.Held():
                self.unfinished[index] = list(rows)
                self._added.extend(rows)
                self.num_added += 1
        return rows

    def abort(self, index: int) -> None:
        if index in self.unfinished and index < self.num_added:
            self._aborted.append(index)

    def reset(self) -> None:
        """Makes the next step start from the rows, on the models as they are then."""
        self._stale = True

    def step(self) -> list[Sequence]:
        """Runs one round, and returns the rows that have changed. Each stays among them until it is taken."""
        began, scheduler = time.perf_counter(), self._scheduler
        loop = self._open_loop()
        if self._stale or loop.workspace.is_outdated():
            loop = self._fresh_loop()
        self._apply_adds_and_aborts()
        try:
            for row in scheduler.live:
                row.settle()
            self._retire(loop)
            scheduler.admit(lambda rows: self._claim.fits(loop, with_forks(rows)))
            self._claim.reserve(loop, with_forks(scheduler.live))
            self._changed |= dict.fromkeys(picked := scheduler.pick())
            if rows := [row for row in picked if row.scoring]:
                score_continuations(loop, rows, lambda forks: self._make_room(loop, forks))
                self._retire(loop)
                self._claim.reserve(loop, with_forks(scheduler.live))
            if rows := [row for row in picked if not row.scoring]:
                self._tally.run(loop, rows)
            self._retire(loop)
        except BaseException as error:  # the caches may list tokens that were never computed
            self._stale = self._broken = True
            if not isinstance(error, UnreadableMedia):
                raise
            for row in scheduler.live:
                if row.media is error.media:
                    row.fail(str(error))
            return self.step()
        self.stats.seconds += time.perf_counter() - began
        return list(self._changed)

    def take(self, row: Sequence) -> None:
        """Notes that the caller has what is new in a row."""
        del self._changed[row]
        if row.finish_reason:
            release_media([row])
            self.unfinished[row.index].remove(row)
            if not self.unfinished[row.index]:
                del self.unfinished[row.index]

    def close(self) -> None:
        with self._adding:
            loop, self._loop = self._loop, None
            self.unfinished.clear()
        if loop:
            self._claim.close()
            if not self._broken:
                self._put_back(loop)
            for row in self._scheduler.live:
                loop.proposer.release(row)

    def _apply_adds_and_aborts(self) -> None:
        aborted = [self._aborted.popleft() for _ in range(len(self._aborted))]
        self._scheduler.queue([self._added.popleft() for _ in range(len(self._added))])
        for index in aborted:
            for row in self.unfinished.get(index, ()):
                row.finish_reason = row.finish_reason or "abort"
        if aborted:
            self._changed |= dict.fromkeys(self._scheduler.drop_finished())

    def _make_room(self, loop: Loop, forks: list[Sequence]) -> bool:
        """Reserves memory for a second copy of each of these rows, if there is enough. One always fits."""
        rows = [*self._scheduler.live, *forks]
        if fits := len(forks) <= 1 or self._claim.fits(loop, rows):
            self._claim.reserve(loop, rows)
        return fits

    def _retire(self, loop: Loop) -> None:
        for row in [row for row in self._scheduler.live if row.finish_reason]:
            self._changed[row] = None
            self._scheduler.retire(row)
            loop.release(row)

    def _open_loop(self) -> Loop:
        if self._loop is None:
            raise RuntimeError("the engine is closed")
        return self._loop

    def _fresh_loop(self) -> Loop:
        broken, self._stale, self._broken = self._broken, True, True  # until the new one has opened
        if not broken:
            self._put_back(self._open_loop())
        self._loop = self._reopen()
        self._stale = self._broken = False
        return self._loop

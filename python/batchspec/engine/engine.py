"""The public engine: requests come and go at any time, and each step is one round."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from batchspec.engine.budget import Claim
from batchspec.engine.loop import Loop
from batchspec.engine.scheduler import Scheduler
from batchspec.engine.tally import LengthPolicy, Tally
from batchspec.messages import Request, Update
from batchspec.sampling.sequence import Sequence
from batchspec.stats import Stats


class Loops(Protocol):
    """Opens the models as they are now, and takes back what can serve another engine."""

    def open(self, stats: Stats) -> Loop: ...
    def put_back(self, loop: Loop) -> None: ...


class Engine:
    """Decodes requests that are added at any time. Get one from `Decoder.engine`, and close it after use.

    Every method may be called from any thread. `add` and `abort` never wait for a round.
    """

    def __init__(
        self,
        loops: Loops,
        scheduler: Scheduler,
        policy: LengthPolicy,
        claim: Claim,
        read: Callable[[int, Request], list[Sequence]],
        describe: Callable[[Sequence], Update],
    ) -> None:
        self.stats = Stats()
        self._loops, self._scheduler, self._tally, self._claim = loops, scheduler, Tally(policy), claim
        self._read, self._describe = read, describe
        self._loop: Loop | None = loops.open(self.stats)
        self._stale = self._broken = False
        self._next_index = 0
        self._unfinished: dict[int, list[Sequence]] = {}
        self._added: deque[Sequence] = deque()  # the mail of other threads to the next round
        self._aborted: deque[int] = deque()
        self._ended: list[Sequence] = []  # and not yet reported
        self._adding, self._stepping = threading.Lock(), threading.RLock()

    def add(self, prompt: Any, **settings: Any) -> int:
        """Check a prompt or `Request` and queue it. Indices count from 0, and a refusal uses none up."""
        return self._add(prompt, settings)[0].index

    def step(self) -> list[Update]:
        """Run one round, and return what it added to each sequence. Empty when nothing is unfinished."""
        with self._stepping:
            return list(map(self._describe, self._advance()))

    def abort(self, index: int) -> None:
        """End a request in the next step, with the tokens so far. One that is not running is ignored."""
        if index in self._unfinished and index < self._next_index:
            self._aborted.append(index)

    @property
    def num_unfinished(self) -> int:
        """The requests whose last update `step` has yet to return."""
        return len(self._unfinished)

    def reset_prefix_cache(self) -> None:
        """Call it after changing weights or adapters. Unfinished requests then read their text again."""
        self._stale = True

    def close(self) -> None:
        """Drop the unfinished requests and free the memory."""
        with self._stepping, self._adding:
            loop, self._loop = self._loop, None
            if loop:
                self._unfinished.clear()
                self._claim.close()
                for row in self._scheduler.live:
                    loop.proposer.release(row)
                self._put_back(loop)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _add(self, prompt: Any, settings: dict[str, Any]) -> list[Sequence]:
        request = prompt if isinstance(prompt, Request) else Request(prompt)
        with self._adding:
            loop, index = self._open_loop(), self._next_index
            try:
                rows = self._read(index, Request(request.prompt, **settings | request.settings))
                self._claim.check(loop, rows[0])
            except (ValueError, TypeError) as error:
                kind = ValueError if isinstance(error, UnicodeError) else type(error)
                raise kind(f"prompt {index}: {error}") from error
            self._unfinished[index] = list(rows)
            self._added.extend(rows)
            self._next_index += 1
        return rows

    @property
    def _num_finished(self) -> int:
        return max(0, self._next_index - len(self._unfinished))

    @property
    def _has_room(self) -> bool:
        """Whether a lazy source should be read further before the next step."""
        return self._scheduler.wants(len(self._added))

    def _run(self, prompts: Iterable[Any]) -> Iterator[Sequence]:
        """Add the prompts as places free up, and yield each row that a round advanced, until all are done."""
        for prompt in prompts:
            self.add(prompt)
            while not self._has_room:
                yield from self._advance()
        while self._unfinished:
            yield from self._advance()

    def _advance(self) -> list[Sequence]:
        with self._stepping:
            began, scheduler = time.perf_counter(), self._scheduler
            loop = self._open_loop()
            if self._stale or any(watch.changed() for watch in loop.workspace.watched):
                loop = self._fresh_loop()
            self._read_mail()
            try:
                self._retire(loop)
                scheduler.admit(lambda rows: self._claim.fits(loop, rows))
                self._claim.reserve(loop, scheduler.live)
                if rows := scheduler.pick():
                    self._tally.run(loop, rows)
                self._retire(loop)
            except BaseException:  # the caches may list tokens that were never computed
                self._stale = self._broken = True
                loop.workspace.queue.drop()
                raise
            ended, self._ended = self._ended, []
            for row in ended:
                self._unfinished[row.index].remove(row)
                if not self._unfinished[row.index]:
                    del self._unfinished[row.index]
            self.stats.seconds += time.perf_counter() - began
            return [row for row in ended if row not in rows] + rows

    def _read_mail(self) -> None:
        aborted = [self._aborted.popleft() for _ in range(len(self._aborted))]
        self._scheduler.queue([self._added.popleft() for _ in range(len(self._added))])
        for index in aborted:
            for row in self._unfinished.get(index, ()):
                row.finish_reason = row.finish_reason or "abort"
        if aborted:
            self._ended += self._scheduler.drop_finished()

    def _retire(self, loop: Loop) -> None:
        for row in [row for row in self._scheduler.live if row.finish_reason]:
            self._scheduler.retire(row)
            self._ended.append(row)
            loop.release(row)

    def _open_loop(self) -> Loop:
        if self._loop is None:
            raise RuntimeError("the engine is closed")
        return self._loop

    def _fresh_loop(self) -> Loop:
        self._put_back(self._open_loop())
        self._broken = True  # should opening fail, the old loop must not be handed back twice
        self._loop = self._loops.open(self.stats)
        self._stale = self._broken = False
        return self._loop

    def _put_back(self, loop: Loop) -> None:
        if not self._broken:
            for cache in loop.caches:
                cache.close()
            self._loops.put_back(loop)

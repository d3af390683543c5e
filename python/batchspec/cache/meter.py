"""The clock behind a call's times."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch

from batchspec.cache.queue import Queue
from batchspec.stats import Stats


class Meter:
    """Times nested stages of a queue's work. On a GPU it records events, so that it never waits mid-round."""

    def __init__(self, device: torch.device, queue: Queue, stats: Stats) -> None:
        self.queue, self.stats = queue, stats
        self._gpu = device if device.type == "cuda" else None
        self._open: tuple[str, ...] = ()
        self._marks: list[tuple[tuple[str, ...], Any]] = []

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._open += (name,)
        self.queue.put(self._mark, self._open)
        yield
        self._open = self._open[:-1]
        self.queue.put(self._mark, self._open)

    def end_round(self) -> dict[tuple[str, ...], float]:
        """Credit each interval to its innermost stage, and return the round's seconds by nested stage."""
        if self._gpu:
            self._marks[-1][1].synchronize()
        totals: dict[tuple[str, ...], float] = defaultdict(float)
        for (stages, begin), (_, end) in pairwise(self._marks):
            if stages:
                seconds = begin.elapsed_time(end) / 1000 if self._gpu else end - begin
                self.stats.stage_seconds[stages[-1]] += seconds
                for depth in range(len(stages)):
                    totals[stages[: depth + 1]] += seconds
        self._marks.clear()
        return totals

    def _mark(self, stages: tuple[str, ...]) -> None:
        if self._gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._gpu))
            self._marks.append((stages, event))
        else:
            self._marks.append((stages, time.perf_counter()))

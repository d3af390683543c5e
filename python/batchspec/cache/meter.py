"""The clock behind a call's times."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise

import torch

from batchspec.stats import Stats

Stages = tuple[str, ...]  # the outermost first


class Meter:
    """Times nested stages of a round. On a GPU it records events, so that it never waits mid-round."""

    def __init__(self, device: torch.device, stats: Stats) -> None:
        self.stats = stats
        self._gpu = device if device.type == "cuda" else None
        self._open: Stages = ()
        self._marks: list[Stages] = []  # what was open from each moment on
        self._times: list[float] = []
        self._events: list[torch.cuda.Event] = []  # which serve every round

    @contextmanager
    def stage(self, name: str, apart: bool = False) -> Iterator[None]:
        """Times the work inside. With `apart`, that does not count for the stages around it."""
        around = self._open
        self._mark((name,) if apart else (*around, name))
        yield
        self._mark(around)

    def prefill(self, counts: bool) -> AbstractContextManager[None]:
        """The stage of prefill, if the work inside counts as that."""
        return self.stage("prefill") if counts else nullcontext()

    def end_round(self) -> dict[Stages, float]:
        """Credits each interval to its innermost stage, and returns the round's seconds by nested stage."""
        if self._gpu:
            (events := self._events[: len(self._marks)])[-1].synchronize()
            intervals = [begin.elapsed_time(end) / 1000 for begin, end in pairwise(events)]
        else:
            intervals = [end - begin for begin, end in pairwise(self._times)]
        totals: dict[Stages, float] = defaultdict(float)
        spent = self.stats.stage_seconds  # which gains "encode" with the first image
        for stages, seconds in zip(self._marks, intervals, strict=False):
            if stages:
                spent[stages[-1]] = spent.get(stages[-1], 0.0) + seconds
                for depth in range(len(stages)):
                    totals[stages[: depth + 1]] += seconds
        self._marks, self._times = [], []
        return totals

    def _mark(self, stages: Stages) -> None:
        if self._gpu:
            if len(self._events) == len(self._marks):
                self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[len(self._marks)].record(torch.cuda.current_stream(self._gpu))
        else:
            self._times.append(time.perf_counter())
        self._open = stages
        self._marks.append(stages)

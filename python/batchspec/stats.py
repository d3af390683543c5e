"""Counters of one call, and the clock behind its times."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

import torch


@dataclass
class Stats:
    rounds: int = 0
    num_grouped_rounds: int = 0
    num_generated_tokens: int = 0
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0
    kv_bytes_moved: int = 0
    peak_kv_bytes: int = 0
    seconds: float = 0.0
    stage_seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("prefill", "draft", "verify", "realign"), 0.0)
    )
    num_prompt_tokens: int = 0
    num_cached_prompt_tokens: int = 0  # of those, taken from other rows and not fed to the target

    @property
    def draft_acceptance_rate(self) -> float:
        return self.num_accepted_draft_tokens / max(self.num_draft_tokens, 1)

    @property
    def mean_acceptance_length(self) -> float:
        """Tokens gained per draft, the target's own included."""
        return 1 + self.num_accepted_draft_tokens / max(self.num_drafts, 1)

    @property
    def grouping_rate(self) -> float:
        """The share of rounds whose rows all had one length."""
        return self.num_grouped_rounds / max(self.rounds, 1)

    def to_dict(self) -> dict[str, Any]:
        rates = ("draft_acceptance_rate", "mean_acceptance_length", "grouping_rate")
        return asdict(self) | {name: getattr(self, name) for name in rates}


class Meter:
    """Times nested stages into `stats`. On a GPU it records events, so that timing never waits mid-round."""

    def __init__(self, device: torch.device, stats: Stats | None = None) -> None:
        self.stats = stats or Stats()
        self._gpu = device if device.type == "cuda" else None
        self._open: tuple[str, ...] = ()
        self._marks: list[tuple[tuple[str, ...], Any]] = []

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        outer = self._open
        self._mark((*outer, name))
        yield
        self._mark(outer)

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
        self._open = stages
        if self._gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._gpu))
            self._marks.append((stages, event))
        else:
            self._marks.append((stages, time.perf_counter()))

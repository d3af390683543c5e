"""The memory that a decoder's engines share for their caches."""

import threading
from pathlib import Path
from weakref import WeakSet

import psutil
import torch

from batchspec.engine.loop import Loop
from batchspec.sampling.sequence import Sequence

# Under half, because a buffer that grows is held twice for a moment, and activations need room too.
_SHARE = 0.45
_CGROUP = Path("/sys/fs/cgroup")


class Budget:
    def __init__(self, given: int | None) -> None:
        self.total = given or 0
        self.claims: WeakSet[Claim] = WeakSet()
        self.lock = threading.Lock()
        self._given = given

    def claim(self, device: torch.device) -> "Claim":
        """A new engine's part. The default total is measured whenever no engine is open."""
        with self.lock:
            if not self._given and not self.claims:
                self.total = default_budget(device)
            self.claims.add(claim := Claim(self))
        return claim


class Claim:
    """One engine's share of a budget. It can always run one row, or streams that alternate would deadlock."""

    def __init__(self, budget: Budget) -> None:
        self.nbytes = 0
        self._budget = budget

    def check(self, loop: Loop, rows: list[Sequence]) -> None:
        if (needed := sum(cache.bytes_needed(rows) for cache in loop.caches)) > self._budget.total:
            raise ValueError(
                f"its {rows[0].max_length} tokens need {needed:,} bytes of KV cache, "
                f"but kv_budget is {self._budget.total:,}"
            )

    def fits(self, loop: Loop, rows: list[Sequence]) -> bool:
        """Whether the rows fit. If they do, the memory is theirs."""
        needed = _bytes(loop, rows)
        with self._budget.lock:
            if fits := needed <= max(self._available(), self.nbytes):
                self.nbytes = needed
        return fits

    def reserve(self, loop: Loop, rows: list[Sequence]) -> None:
        """Takes the rows' memory. Finished rows' pages get half of the rest, so other calls find room."""
        needed = _bytes(loop, rows)
        with self._budget.lock:
            self.nbytes, room = needed, self._available() - loop.workspace.graph_bytes
        spare = room // (2 * sum(cache.token_bytes for cache in loop.caches) or 1)
        for cache in loop.caches:
            cache.reserve(rows, spare)

    def close(self) -> None:
        with self._budget.lock:
            self._budget.claims.discard(self)

    def _available(self) -> int:
        return self._budget.total - sum(claim.nbytes for claim in self._budget.claims if claim is not self)


def _bytes(loop: Loop, rows: list[Sequence]) -> int:
    return loop.workspace.graph_bytes + sum(cache.bytes_taken(rows) for cache in loop.caches)


def default_budget(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(_SHARE * (torch.cuda.mem_get_info(device)[0] + idle))
    return int(_SHARE * min(psutil.virtual_memory().available, _container_room()))


def _container_room() -> float:
    """The memory that the container has left. psutil reports the host's, which may be far more."""
    try:
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return int((_CGROUP / "memory.max").read_text()) - int(usage["anon"])
    except (OSError, ValueError, KeyError):  # no cgroup, or no limit
        return float("inf")

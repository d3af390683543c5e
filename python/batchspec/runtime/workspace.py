"""What one call leaves to the next."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from batchspec.cache.memory import Memory
from batchspec.model.changes import Derived, Snapshot
from batchspec.runtime.graphs import Graphs

_T = TypeVar("_T")


class Workspace:
    """Holds graphs, and the module copies and memory that they point into. One engine uses it at a time."""

    def __init__(self, failures: dict[str, str], required: bool) -> None:
        self.failures = failures  # of captures, by any of the decoder's workspaces
        self._required = required
        self._graphs: dict[torch.device, Graphs] = {}
        self._copies: dict[str, Derived[Any]] = defaultdict(Derived)
        self._memory: dict[str, Memory] = {}
        self._snapshots: list[Snapshot] = []  # of the models whose copies the engine is using
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    @property
    def graph_bytes(self) -> int:
        return sum(graphs.nbytes for graphs in self._graphs.values())

    @property
    def num_captures(self) -> int:
        return sum(graphs.num_captures for graphs in self._graphs.values())

    def graphs(self, device: torch.device) -> Graphs:
        if device not in self._graphs:
            self._graphs[device] = Graphs(device, self.failures, self._required)
        return self._graphs[device]

    def keep(self, name: str, snapshot: Snapshot, basis: object, make: Callable[[], _T]) -> tuple[_T, Memory]:
        """A model's copy and its cache's memory: the last call's, if they rest on the same basis."""

        def anew() -> _T:
            self._memory[name] = Memory()
            for graphs in self._graphs.values():
                graphs.groups.clear()
            return make()

        self._snapshots.append(snapshot)
        return self._copies[name].get((snapshot.kind, snapshot.wiring, basis), anew), self._memory[name]

    def is_outdated(self) -> bool:
        """Whether graphs or compiled code would now read freed weights, or skip a hook."""
        return any(snapshot.is_outdated() for snapshot in self._snapshots)

    def follow_stream(self, device: torch.device) -> None:
        """Orders a round after the last, which may have come from a thread with another stream."""
        if device.type == "cuda":
            stream = torch.cuda.current_stream(device)
            if (last := self._streams.setdefault(device, stream)) != stream:
                stream.wait_stream(last)
                self._streams[device] = stream

    def trim(self) -> None:
        """Ends an engine's use of it, and frees what is too large to keep."""
        self._snapshots.clear()
        for memory in self._memory.values():
            memory.trim()

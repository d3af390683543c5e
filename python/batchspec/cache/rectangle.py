"""The memory of the aligned layout, and the moves that turn some of its rows into a left-padded rectangle."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchspec.cache.memory import Heads, Memory
from batchspec.cache.row import Row
from batchspec.stats import Stats
from specdec_kernels import gather_rows, realign
from specdec_kernels.transfer import upload


@dataclass
class _Place:
    slot: int
    start: int = 0  # the column of the row's first token


class Window(NamedTuple):
    """The part of the buffers that a forward sees."""

    slots: range
    columns: range
    end: int  # the column of the first new token
    rows: list[Row | None]  # by slot


class Rectangle:
    """`[slots, H, columns, D]` buffers. All layers of one D, dtype and device lie side by side along H."""

    def __init__(
        self, heads: Sequence[Heads], memory: Memory, cached: dict[Row, int], backend: str, stats: Stats
    ) -> None:
        self.places: dict[Row, _Place] = {}
        self.token_bytes = sum(part.token_bytes for part in heads)
        self._memory, self._cached, self._backend = memory, cached, backend
        self._stats = stats
        counts: dict[Heads, int] = defaultdict(int)
        self._shares: list[tuple[int, slice]] = []  # each layer's buffer and heads
        for part in heads:
            kind = part._replace(number=0)
            counts[kind] += part.number
            self._shares.append((list(counts).index(kind), slice(counts[kind] - part.number, counts[kind])))
        self._kinds = [kind._replace(number=count) for kind, count in counts.items()]
        # Even a masked NaN would spoil a row, so padding is zeroed. This is where it still is.
        self._padded: set[Row] = set()
        self._clean: tuple[range, range, int] | None = None  # a fixed window, and where its zeros begin

    def resize(self, slots: int, columns: int) -> None:
        old = self._memory.tensors
        self._memory.allocate(self._kinds, slots, columns)
        for slot, (row, place) in enumerate(self.places.items()):
            self.places[row] = _Place(slot)
            self._copy(old, place, self.places[row], self._cached.get(row, 0))
        self._padded, self._clean = set(), None

    def duplicate(self, source: Row, row: Row, length: int) -> None:
        """Starts a new row with the first tokens of another."""
        self._place([row])
        self.places[row].start = self.places[source].start
        self._copy(self._memory.tensors, self.places[source], self.places[row], length)
        self._cached[row], self._clean = length, None

    def arrange(self, rows: list[Row], room: int) -> Window:
        """Puts the rows side by side, with their ends in one column and `room` free columns after it."""
        self._place(rows)
        chosen, count = {self.places[row].slot for row in rows}, self._memory.size[0]
        blocks = (range(first, first + len(rows)) for first in range(count - len(rows) + 1))
        slots = max(blocks, key=lambda block: len(chosen.intersection(block)))
        self._gather(chosen, slots)
        self._padded = self._padded if self._clean is None else set()
        self._clean = None
        return self._align(slots, room, self._memory.size[1], from_edge=False)

    def arrange_fixed(self, rows: list[Row], room: int, slots: int, columns: int) -> Window:
        """Like `arrange`, inside the top left corner of that size. Other rows in it are aligned too."""
        self._place(rows)
        self._gather({self.places[row].slot for row in rows}, range(slots))
        longest = max(self._cached.get(row, 0) for row, at in self.places.items() if at.slot < slots)
        if longest + room > columns:  # a bystander is too long for the corner
            return self.arrange(rows, room)
        corner, reach = (range(slots), range(columns)), columns
        if self._clean and self._clean[:2] == corner and self._padded.issuperset(rows):
            reach = self._clean[2]
        else:
            self._padded = set()
        window = self._align(corner[0], room, columns, from_edge=True)
        for buffer in self._memory.tensors if window.end + room < reach else ():
            buffer[:slots, :, window.end + room : reach].zero_()
        self._clean = (*corner, window.end + room)
        return window._replace(columns=corner[1])

    def views(self, window: Window) -> list[Tensor]:
        """Each layer's keys, then its values."""
        slots, columns = (slice(part.start, part.stop) for part in (window.slots, window.columns))
        seen = [buffer[slots, :, columns] for buffer in self._memory.tensors]
        return [seen[buffer][:, heads] for buffer, heads in self._shares]

    def _align(self, slots: range, room: int, limit: int, from_edge: bool) -> Window:
        by_slot = {place.slot: row for row, place in self.places.items()}
        rows = [by_slot.get(slot) for slot in slots]
        lengths = np.array([self._cached.get(row, 0) if row else 0 for row in rows])
        ends = np.array([self.places[row].start if row else 0 for row in rows]) + lengths
        width = int(lengths.max())
        # Stay where the most tokens already are. If no such place has room, go back to the left edge.
        votes: Counter[int] = Counter({width: 0})
        for end, length in zip(ends.tolist(), lengths.tolist(), strict=True):
            if width <= end <= limit - room:
                votes[end] += length
        end, staying = votes.most_common(1)[0]

        present, width = set(filter(None, rows)), end if from_edge else width
        moving = int(lengths.sum()) - staying
        if self._kinds and (moving or (lengths.min() < width and not self._padded >= present)):
            kv = [buffer[slots.start : slots.stop, :, : max(end, *ends)] for buffer in self._memory.tensors]
            edges = upload(torch.from_numpy(np.stack([ends - lengths, ends])[..., None]), kv[0].device)
            begun, ended = torch.arange(kv[0].shape[2], device=edges.device) >= edges
            realign(kv, begun ^ ended, self._backend, width=width, start=end - width)
            self._stats.kv_bytes_moved += moving * self.token_bytes
        self._padded = present
        for row in present:
            self.places[row].start = end - self._cached.get(row, 0)
        return Window(slots, range(end - width, end + room), end, rows)

    def _place(self, rows: list[Row]) -> None:
        taken = {place.slot for place in self.places.values()}
        free = (slot for slot in range(self._memory.size[0]) if slot not in taken)
        self.places |= {row: _Place(next(free)) for row in rows if row not in self.places}

    def _gather(self, chosen: set[int], block: range) -> None:
        """Brings the chosen slots into the block, with the fewest swaps."""
        by_slot = {place.slot: row for row, place in self.places.items()}
        index, spans = list(range(self._memory.size[0])), []
        for pair in zip(sorted(chosen - set(block)), sorted(set(block) - chosen), strict=False):
            for source, destination in (pair, pair[::-1]):
                if row := by_slot.get(source):
                    place, length = self.places[row], self._cached.get(row, 0)
                    place.slot = destination
                    self._padded.discard(row)
                    if length:
                        index[destination] = source
                        spans += [place.start, place.start + length]
        if spans:
            columns = slice(min(spans), max(spans))
            kv = [buffer[:, :, columns] for buffer in self._memory.tensors]
            gather_rows(kv, index, self._backend)
            self._stats.kv_bytes_moved += len(spans) // 2 * (max(spans) - min(spans)) * self.token_bytes

    def _copy(self, buffers: list[Tensor], source: _Place, place: _Place, length: int) -> None:
        for old, new in zip(buffers, self._memory.tensors, strict=False):
            tokens = old[source.slot, :, source.start : source.start + length]
            new[place.slot, :, place.start : place.start + length] = tokens
        self._stats.kv_bytes_moved += length * self.token_bytes

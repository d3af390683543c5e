"""The memory of the aligned layout, and the moves that turn some of its rows into a left-padded rectangle."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.engine.sequence import Sequence
from batchspec.model.facts import Heads, ModelFacts
from batchspec.stats import Stats
from specdec_kernels import gather_rows, realign


@dataclass
class _Place:
    slot: int
    start: int = 0  # the column of the row's first token


class Rectangle:
    """`[slots, H, columns, D]` buffers. All layers of one D, dtype and device lie side by side along H."""

    def __init__(self, model: ModelFacts, cached: dict[Sequence, int], backend: str, stats: Stats) -> None:
        self.slots = self.columns = 0
        self.buffers: dict[Heads, Tensor] = {}
        self.places: dict[Sequence, _Place] = {}
        self._cached, self._backend, self._stats = cached, backend, stats
        self._heads: dict[Heads, int] = defaultdict(int)
        self._shares: list[tuple[Heads, slice]] = []
        for heads in model.aligned_heads:
            kind = heads._replace(number=0)
            self._shares.append((kind, slice(self._heads[kind], self._heads[kind] + heads.number)))
            self._heads[kind] += heads.number
        self.token_bytes = sum(heads.token_bytes for heads in model.aligned_heads)
        self._padded: set[Sequence] = set()  # the rows of the last rectangle, whose padding is still zero

    def resize(self, slots: int, columns: int) -> None:
        old, self.slots, self.columns = self.buffers, slots, columns
        self.buffers = {
            kind: torch.empty((slots, count, columns, kind.dim), dtype=kind.dtype, device=kind.device)
            for kind, count in self._heads.items()
        }
        for slot, (row, place) in enumerate(self.places.items()):
            length = self._cached.get(row, 0)
            for kind, buffer in old.items():
                self.buffers[kind][slot, :, :length] = buffer[
                    place.slot, :, place.start : place.start + length
                ]
            self.places[row] = _Place(slot)
            self._stats.kv_bytes_moved += length * self.token_bytes
        self._padded = set()

    def arrange(self, rows: list[Sequence], room: int) -> tuple[list[Sequence], list[Tensor], Tensor]:
        """Put the rows side by side with their ends in one column and `room` free columns after it.

        Returns the rows in slot order, the `[B, H, W + room, D]` keys and values, and a `[B, W]` mask.
        """
        first = self._gather(rows)
        rows = sorted(rows, key=lambda row: self.places[row].slot)
        slots = slice(first, first + len(rows))
        lengths = [self._cached.get(row, 0) for row in rows]
        ends = [self.places[row].start + length for row, length in zip(rows, lengths, strict=True)]
        width = max(lengths)
        # Stay where the most tokens already are. If no such place has room, go back to the left edge.
        votes: Counter[int] = Counter({width: 0})
        for end, length in zip(ends, lengths, strict=True):
            if width <= end <= self.columns - room:
                votes[end] += length
        end, staying = votes.most_common(1)[0]

        mask = torch.arange(width) >= width - torch.tensor(lengths)[:, None]
        if staying < sum(lengths) or (min(lengths) < width and not self._padded.issuperset(rows)):
            columns, stops = torch.arange(max(end, *ends)), torch.tensor(ends)[:, None]
            keep = (columns < stops) & (columns >= stops - torch.tensor(lengths)[:, None])
            kv = [buffer[slots, :, : len(columns)] for buffer in self.buffers.values()]
            mask = realign(kv, keep, self._backend, width=width, start=end - width).attention_mask
            self._stats.kv_bytes_moved += (sum(lengths) - staying) * self.token_bytes
        self._padded = set(rows)
        for row, length in zip(rows, lengths, strict=True):
            self.places[row].start = end - length
        windows = {kind: buffer[slots, :, end - width : end + room] for kind, buffer in self.buffers.items()}
        return rows, [windows[kind][:, heads] for kind, heads in self._shares], mask.long()

    def _gather(self, rows: list[Sequence]) -> int:
        """Bring the rows into adjacent slots with the fewest swaps, and return the first of those."""
        free = iter(sorted(set(range(self.slots)) - {place.slot for place in self.places.values()}))
        for row in rows:
            if row not in self.places:
                self.places[row] = _Place(next(free))
        chosen = {self.places[row].slot for row in rows}
        blocks = (set(range(first, first + len(rows))) for first in range(self.slots - len(rows) + 1))
        block = max(blocks, key=lambda block: len(block & chosen))

        owners = {place.slot: row for row, place in self.places.items()}
        index, spans = list(range(self.slots)), []
        for pair in zip(sorted(chosen - block), sorted(block - chosen), strict=True):
            for source, destination in (pair, pair[::-1]):
                if row_there := owners.get(source):
                    place, length = self.places[row_there], self._cached.get(row_there, 0)
                    place.slot = destination
                    self._padded.discard(row_there)
                    if length:
                        index[destination] = source
                        spans += [place.start, place.start + length]
        if spans:
            columns = slice(min(spans), max(spans))
            gather_rows([buffer[:, :, columns] for buffer in self.buffers.values()], index, self._backend)
            self._stats.kv_bytes_moved += len(spans) // 2 * (max(spans) - min(spans)) * self.token_bytes
        return min(block)

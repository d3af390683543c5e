"""The ragged layout: each row has pages and a length, forwards are packed, and rollback moves nothing."""

import heapq
import weakref
from contextlib import nullcontext

import torch
from torch import Tensor

from batchspec.cache.base import KVCache
from batchspec.engine.sequence import Sequence
from batchspec.model.packed import PackedModel
from batchspec.stats import Meter
from specdec_kernels import RaggedBatch
from specdec_kernels.transfer import upload


def _pages_for(tokens: int) -> int:
    return -(-tokens // RaggedBatch.PAGE_SIZE)


class RaggedCache(KVCache):
    def __init__(self, packed: PackedModel, meter: Meter) -> None:
        super().__init__(packed.model, meter)
        self._packed = packed
        self._close = weakref.finalize(self, packed.close)  # a call may be refused before it ever runs
        self._pages: dict[Sequence, list[int]] = {}
        self._free = list(range(packed.num_pages))  # a heap: reusing low pages leaves the rest untouched

    def release(self, row: Sequence) -> None:
        super().release(row)
        for page in self._pages.pop(row, ()):
            heapq.heappush(self._free, page)

    def close(self) -> None:
        self._close()

    @property
    def nbytes(self) -> int:
        return self._packed.num_pages * self._packed.page_bytes

    def bytes_needed(self, rows: list[Sequence]) -> int:
        return self._pages_needed(rows) * self._packed.page_bytes

    def _pages_needed(self, rows: list[Sequence]) -> int:
        return sum(_pages_for(self._full_length(row)) for row in rows)

    def _forward(self, feeds: dict[Sequence, list[int]], wanted: list[int], draft: Tensor | None) -> Tensor:
        self._allocate(feeds)
        spare = {row: len(feed) - count for (row, feed), count in zip(feeds.items(), wanted, strict=True)}
        with self._meter.stage("prefill") if sum(spare.values()) > len(feeds) else nullcontext():
            # Feed whole chunks until the rest can share a forward with the wanted tokens.
            while sum(spare.values()) > self._chunk:
                chunk, room = {}, self._chunk
                for row in feeds:
                    if count := min(spare[row], room):
                        chunk[row], feeds[row] = feeds[row][:count], feeds[row][count:]
                        spare[row] -= count
                        room -= count
                self._run(chunk, [0], None)

            picks, end = [], 0
            for feed, count in zip(feeds.values(), wanted, strict=True):
                end += len(feed)
                picks += [end - max(count - j, 1) for j in range(max(wanted))]
            return self._run(feeds, picks, draft).unflatten(0, (len(feeds), -1))

    def _allocate(self, feeds: dict[Sequence, list[int]]) -> None:
        lacking = {
            row: max(0, _pages_for(self.num_cached(row) + len(feed)) - len(self._pages.setdefault(row, [])))
            for row, feed in feeds.items()
        }
        if (short := sum(lacking.values()) - len(self._free)) > 0:
            held = self._packed.num_pages
            self._packed.grow(min(2 * (held + short), self._pages_needed(self._live)))
            self._free += range(held, self._packed.num_pages)
        for row, count in lacking.items():
            self._pages[row] += [heapq.heappop(self._free) for _ in range(count)]

    def _run(self, feeds: dict[Sequence, list[int]], picks: list[int], draft: Tensor | None) -> Tensor:
        """One forward, and the `[len(picks), V]` logits at those packed positions."""
        cached = list(map(self.num_cached, feeds))
        ids: list[int] = []
        positions: list[int] = []
        for first, (row, feed) in zip(cached, feeds.items(), strict=True):
            ids += feed
            positions += range(first, first + len(feed))
            self._cached[row] = first + len(feed)
        batch = RaggedBatch.plan(cached, list(map(len, feeds.values())), [self._pages[row] for row in feeds])
        inputs = upload(torch.tensor(ids + positions + picks), self.model.device)
        tokens, places, kept = inputs.split([len(ids), len(ids), len(picks)])
        return self._packed.forward(self._resolve(tokens, draft), places, kept, batch)

"""The aligned layout: a left-padded rectangle under the model's own attention, realigned in place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchspec.cache.base import STEADY, Batch, KVCache, Row, Span, power_of_two, resolve
from batchspec.cache.memory import Heads
from batchspec.cache.rectangle import Rectangle, Window

_SLACK = 64  # spare columns, which let the rectangle drift right for a while before it must move back
_WASTE = 0.125  # the share of a prefill forward that may be filler
_NARROWEST = 256  # columns of a padded forward


class Aligned(NamedTuple):
    """The inputs of a left-padded forward. Shorter feeds end in filler, which causality hides."""

    ids: Tensor  # [B, N]
    positions: Tensor  # [B, N]
    mask: Tensor  # [B, W]
    kv: list[Tensor]  # [B, H, W, D]: each layer's keys, then its values
    cursor: int | Tensor  # the column of the first new token. Unless it is a tensor, it is W - N.
    num_logits: int  # the last positions, whose logits are wanted
    order: Tensor | None  # the rows that they are wanted for, unless that is all in order


@dataclass(eq=False)
class AlignedCache(KVCache):
    heads: Sequence[Heads] = field(kw_only=True)  # each layer's keys, then its values
    backend: str = field(kw_only=True)
    refeeds = True  # whether a cached token may be fed again

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rectangle = Rectangle(self.heads, self.memory, self._cached, self.backend, self.meter)

    @property
    def token_bytes(self) -> int:
        return self._rectangle.token_bytes

    def bytes_needed(self, rows: Sequence[Row]) -> int:
        return len(rows) * self._columns(rows) * self.token_bytes

    def limit(self, rows: Sequence[Row], counts: list[int]) -> list[int]:
        """Filler must not make the rectangle wider than the context, where some models' masks end."""
        room = min(super().limit(rows, [max(counts, default=0)] * len(rows)), default=0)
        return [min(count, room) for count in counts]

    def release(self, row: Row) -> None:
        super().release(row)
        self._rectangle.places.pop(row, None)

    def plan(self, rows: Sequence[Row], drafts: list[range], every_position: bool = True) -> Iterator[Batch]:
        # All rows must begin their wanted tokens in one column. A draft model often lacks one more token in
        # some rows; feeding the others a cached token again spares it a forward.
        lead = int(
            self.refeeds and 1 in map(self._backlog, rows) and all(len(row.tokens) > 1 for row in rows)
        )
        if behind := [row for row in rows if self._backlog(row) > lead]:
            with self.meter.stage("prefill"):
                yield from self._prefill(behind, lead)
        for row in rows if lead else ():
            self._cached[row] = len(row.tokens) - 2
        feeds = {row: self._feed(row, draft) for row, draft in zip(rows, drafts, strict=True)}
        yield self._batch(feeds, max(map(len, drafts)) + 1 if every_position else 1)

    def _prefill(self, rows: list[Row], lead: int) -> Iterator[Batch]:
        """Feed the longest backlog with those others that are nearly as long, a chunk at a time."""
        while rows := [row for row in rows if self._backlog(row) > lead and not self._copy_twin(row, lead)]:
            rows.sort(key=self._backlog, reverse=True)
            longest, real = self._backlog(rows[0]) - lead, 0
            group: list[Row] = []
            for row in rows:
                if self._shares(row) and any(row.tokens == other.tokens for other in group):
                    continue
                real += self._backlog(row) - lead
                if group and real < (1 - _WASTE) * longest * (len(group) + 1):
                    break
                group.append(row)
            step = max(1, self._chunk // len(group))
            while group := [row for row in group if self._backlog(row) > lead]:
                room = min(step, self.model.max_length - 1 - max(map(self.num_cached, group)))
                feeds = {row: self._next_tokens(row, min(room, self._backlog(row) - lead)) for row in group}
                yield self._batch(feeds, 0)

    def _shares(self, row: Row) -> bool:
        return self.sharing and row.shares_prefix and not self.num_cached(row)

    def _copy_twin(self, row: Row, lead: int) -> bool:
        """Copy the backlog from a row that began with the same prompt, as another sample of it does."""
        length = self._backlog(row) - lead
        if self._shares(row) and length <= self.shareable(row):
            for other, cached in self._cached.items():
                if cached >= length and other.tokens[: len(row.tokens)] == row.tokens:
                    self._make_room(length)
                    self._rectangle.duplicate(other, row, length)
                    self.num_shared_tokens += length
                    return True
        return False

    def _batch(self, feeds: dict[Row, list[int]], width: int) -> Batch:
        """One forward that appends the feeds, and scores its last `width` columns."""
        room = max(map(len, feeds.values()))
        with self.meter.stage("realign"):
            window, fixed = self._arrange(list(feeds), room, steady=bool(width) and room <= STEADY)
        size, end = len(window.slots), window.end - window.columns.start
        grid, spans = np.zeros((2, size, room), dtype=np.int64), {}
        starts = [end - (self.num_cached(row) if row else 0) for row in window.rows]
        for slot, row in enumerate(window.rows):
            if row in feeds:
                feed, cached = feeds[row], self.num_cached(row)
                # Filler repeats the last token and position: another token could be NaN, or past the context.
                grid[0, slot] = feed + feed[-1:] * (room - len(feed))
                grid[1, slot] = np.minimum(np.arange(room), len(feed) - 1) + cached
                spans[row] = Span(row, cached, len(feed), slot * room)
                self._cached[row] = cached + len(feed)
        order = [spans[row].offset // room for row in feeds] + [0] * (size - len(feeds))
        plan = np.concatenate([grid.ravel(), starts, order, [end]], dtype=np.int64)

        def unpack(plan: Tensor, draft: Tensor) -> Aligned:
            ids, positions, starts, picked, cursor = plan.split([size * room, size * room, size, size, 1])
            columns = torch.arange(len(window.columns), device=plan.device)
            mask = columns >= starts[:, None]
            return Aligned(
                resolve(ids, draft, self.model.vocab_size).view(size, room),
                positions.view(size, room),
                (mask & (columns < cursor + room) if fixed else mask).long(),
                self._rectangle.views(window),
                cursor[0] if fixed else end,
                max(width, 1),
                picked if fixed or order != sorted(order) else None,
            )

        shape = (size, room, width, len(window.columns)) if fixed else None
        scored = (len(feeds) if width else 0, width)
        ordered = [spans[row] for row in feeds]
        return Batch(ordered, plan, unpack, scored, size * width, shape, self.memory.version, fixed)

    def _arrange(self, rows: list[Row], room: int, steady: bool) -> tuple[Window, bool]:
        """The window, and whether it is one of the few that padded forwards use."""
        width = max(map(self.num_cached, rows)) + room
        self._make_room(width)
        if not (self.pad and steady):
            return self._rectangle.arrange(rows, room), False
        slots, columns = self.memory.size
        slots = min(self.pad(len(rows)), slots)
        columns = min(max(power_of_two(width + STEADY), _NARROWEST), columns, self.model.max_length - 1)
        window = self._rectangle.arrange_fixed(rows, room, slots, columns)
        return window, (window.slots, window.columns) == (range(slots), range(columns))

    def _make_room(self, width: int) -> None:
        size = len(self._live), max(self._columns(self._live), width)
        if size[0] > self.memory.size[0] or size[1] > self.memory.size[1]:
            if self.pad:  # each new size costs the graphs
                slots, columns = self.memory.last_size
                ample = max(self.pad(size[0]), slots), max(power_of_two(size[1]), columns)
                fits = size[0] <= slots and size[1] <= columns
                if fits and self._may_reuse(slots * columns, size[0] * size[1]):
                    size = slots, columns
                elif ample[0] * ample[1] <= self._spare_tokens:
                    size = ample
            self._rectangle.resize(*size)

    def _columns(self, rows: Sequence[Row]) -> int:
        return (max(map(self._full_length, rows), default=0) // _SLACK + 2) * _SLACK

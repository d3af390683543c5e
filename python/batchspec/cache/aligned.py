"""The aligned layout: a left-padded rectangle under the model's own attention, realigned in place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from batchspec.cache.base import KVCache
from batchspec.cache.batch import MAX_DECODE_TOKENS, Batch, Inputs, LeftPadded, resolve
from batchspec.cache.buckets import power_of_two
from batchspec.cache.memory import Heads
from batchspec.cache.rectangle import Rectangle, Window
from batchspec.cache.row import Row, prefix_keys

_SLACK = 64  # spare columns, which let the rectangle drift right for a while before it must move back
_WASTE = 0.125  # the share of a prefill forward that may be filler
_FEW = 8  # tokens of filler, which cost less than another forward
_NARROWEST = 256  # columns of a padded forward


@dataclass(eq=False)
class AlignedCache(KVCache):
    heads: Sequence[Heads] = field(kw_only=True)  # each layer's keys, then its values
    backend: str = field(kw_only=True)
    isolates_drafts = False
    refeeds = True  # whether a cached token may be fed again

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rectangle = Rectangle(self.heads, self.memory, self._cached, self.backend, self.meter.stats)
        self._group: list[Row] = []  # the rows that are being prefilled together
        self._group_chunk = 0  # the tokens of each in one forward
        self._prefilled: dict[Row, int] = {}  # each row's length when it was last prefilled

    @property
    def token_bytes(self) -> int:
        return self._rectangle.token_bytes

    def bytes_needed(self, rows: Sequence[Row]) -> int:
        return len(rows) * self._columns(rows) * self.token_bytes

    def limit(self, rows: Sequence[Row], counts: list[int]) -> list[int]:
        """Also keeps filler within the context, where some models' masks end."""
        room = min(super().limit(rows, [max(counts, default=0)] * len(rows)), default=0)
        return [min(count, room) for count in counts]

    def release(self, row: Row) -> None:
        super().release(row)
        self._rectangle.places.pop(row, None)
        self._prefilled.pop(row, None)

    def prefill(self, rows: Sequence[Row], shareable: Mapping[Row, int]) -> Batch | None:
        refed = self._num_refed(rows)
        for row in filter(self._block, rows):
            if not (self._awaits_twin(row, rows, refed) or self._copy_twin(row, refed, shareable)):
                self._prefilled[row] = len(row.tokens)
                return self._batch({row: self._next_tokens(row, self._block(row))})
        if not self._group:
            behind = [row for row in rows if self._backlog(row) > refed]
            behind = [
                row for row in behind if not (self._block(row) or self._copy_twin(row, refed, shareable))
            ]
            if not behind:
                return None
            self._group = self._longest_alike(behind, refed)
            self._group_chunk = max(1, self._chunk // len(self._group))
            self._prefilled |= {row: len(row.tokens) for row in self._group}
        room = min(self._group_chunk, self.model.max_length - 1 - max(map(self.num_cached, self._group)))
        batch = self._batch(
            {r: self._next_tokens(r, min(room, self._backlog(r) - refed)) for r in self._group}
        )
        self._group = [row for row in self._group if self._backlog(row) > 1]
        return batch

    def decode(self, rows: Sequence[Row], drafts: list[range], every_position: bool = True) -> Batch:
        for row in rows if self._num_refed(rows) else ():
            self._cached[row] = len(row.tokens) - 2
        feeds = dict(zip(rows, self._feeds(rows, drafts), strict=True))
        num_drafts = max(map(len, drafts)) if every_position else 0
        return self._batch(feeds, num_drafts + 1, num_drafts)

    def extend(self, counts: Mapping[Row, int]) -> Batch:
        """Takes as many columns as need little filler, and as keep that within the context."""
        self._prefilled |= {row: len(row.tokens) for row in counts}
        filler = {width: sum(max(width - n, 0) for n in counts.values()) for width in set(counts.values())}
        width = max(n for n in filler if filler[n] <= max(_FEW, _WASTE * n * len(counts)))
        width = min(width, self.model.max_length - 1 - max(map(self.num_cached, counts)))
        return self._batch({row: self._next_tokens(row, min(n, width)) for row, n in counts.items()}, width)

    def fork(self, source: Row, row: Row) -> None:
        self._make_room(self.num_cached(source))
        self._rectangle.duplicate(source, row, self.num_cached(source))

    def _num_refed(self, rows: Sequence[Row]) -> int:
        """How many tokens before its last each row brings to `decode`, where all must begin in one column.

        A draft model often lacks one more token in some rows. Feeding the others a cached token again
        spares it a forward.
        """
        return int(self.refeeds and 1 in map(self._backlog, rows) and all(map(_may_refeed, rows)))

    def is_behind(self, rows: Sequence[Row]) -> bool:
        return max(map(self._backlog, rows)) > self._num_refed(rows)

    def _longest_alike(self, rows: list[Row], refed: int) -> list[Row]:
        """The row with the longest backlog, and those that are nearly as long and are no twins of another."""
        rows = sorted(rows, key=self._backlog, reverse=True)
        longest, real = self._backlog(rows[0]) - refed, 0
        group: list[Row] = []
        for row in rows:
            if self._shares(row) and any(_begins(row, other) and _begins(other, row) for other in group):
                continue
            real += self._backlog(row) - refed
            if group and real < (1 - _WASTE) * longest * (len(group) + 1):
                break
            group.append(row)
        return group

    def _shares(self, row: Row) -> bool:
        return self.sharing and row.shares_prefix and not self.num_cached(row)

    def _awaits_twin(self, row: Row, rows: Sequence[Row], refed: int) -> bool:
        """Whether another of the rows is half-way through the same prompt."""
        under_way = (other for other in rows if self.num_cached(other) and self._backlog(other) > refed)
        return self._shares(row) and any(_begins(row, other) and _begins(other, row) for other in under_way)

    def _copy_twin(self, row: Row, refed: int, shareable: Mapping[Row, int]) -> bool:
        """Copies the backlog from a row that began with the same prompt, as another sample of it does.

        A longer prompt will not do: a mask does not keep the NaN of its later tokens from the earlier ones.
        """
        length = self._backlog(row) - refed
        if self._shares(row) and length <= shareable.get(row, length):
            for other, prefilled in self._prefilled.items():
                if prefilled <= len(row.tokens) and self.num_cached(other) >= length and _begins(row, other):
                    self._make_room(length)
                    self._rectangle.duplicate(other, row, length)
                    self._prefilled[row] = len(row.tokens)
                    self.num_shared_tokens += length
                    return True
        return False

    def _batch(self, feeds: dict[Row, list[int]], width: int = 0, num_drafts: int = 0) -> Batch:
        """One forward that appends the feeds, and scores its last `width` columns."""
        room = max(map(len, feeds.values()))
        with self.meter.stage("realign"):
            window, fixed = self._arrange(list(feeds), room, bool(width) and room <= MAX_DECODE_TOKENS)
        size, end = len(window.slots), window.end - window.columns.start
        grid, spans = np.zeros((2, size, room), dtype=np.int64), {}
        starts = [end - (self.num_cached(row) if row else 0) for row in window.rows]
        for slot, row in enumerate(window.rows):
            if row in feeds:
                feed, cached = feeds[row], self.num_cached(row)
                # Filler repeats the last token and position: another token could be NaN, or past the context.
                grid[0, slot] = feed + feed[-1:] * (room - len(feed))
                grid[1, slot] = np.minimum(np.arange(room), len(feed) - 1) + cached + self._shifts([row])[0]
                spans[row] = cached, len(feed), slot * room
                self._cached[row] = cached + len(feed)
        grid[0][grid[0] >= self.model.vocab_size] = 0  # which only a draft model can meet
        order = [spans[row][2] // room for row in feeds] + [0] * (size - len(feeds))
        plan = np.concatenate([grid.ravel(), starts, order, [end]], dtype=np.int64)

        def unpack(plan: Tensor, draft: Tensor) -> Inputs:
            ids, positions, starts, picked, cursor = plan.split([size * room, size * room, size, size, 1])
            columns = torch.arange(len(window.columns), device=plan.device)
            mask = columns >= starts[:, None]
            layout = LeftPadded(
                self._rectangle.views(window),
                (mask & (columns < cursor + room) if fixed else mask).long(),
                cursor[0] if fixed else end,
                max(width, 1),
                num_drafts,
                picked if fixed or order != sorted(order) else None,
            )
            ids = resolve(ids, draft, self.model.vocab_size)
            return Inputs(ids.view(size, room), positions.view(size, room), layout, fixed)

        shape = (size, room, width, num_drafts, len(window.columns)) if fixed else None
        scored = (len(feeds) if width else 0, width)
        extents = np.array([spans[row] for row in feeds]).T
        return Batch(
            [*feeds], extents, plan, unpack, scored, size * width, shape, self.memory.addresses, fixed
        )

    def _arrange(self, rows: list[Row], room: int, is_decode: bool) -> tuple[Window, bool]:
        """The window, and whether it is one of the few that padded forwards use."""
        width = max(map(self.num_cached, rows)) + room
        self._make_room(width)
        if not (self.bucket and is_decode):
            return self._rectangle.arrange(rows, room), False
        slots, columns = self.memory.size
        slots = min(self.bucket(len(rows)), slots)
        columns = min(
            max(power_of_two(width + MAX_DECODE_TOKENS), _NARROWEST), columns, self.model.max_length - 1
        )
        window = self._rectangle.arrange_fixed(rows, room, slots, columns)
        return window, (window.slots, window.columns) == (range(slots), range(columns))

    def _make_room(self, width: int) -> None:
        size = len(self._live), max(self._columns(self._live), width)
        if size[0] > self.memory.size[0] or size[1] > self.memory.size[1]:
            if self.bucket:  # each new size costs the graphs
                slots, columns = self.memory.last_size
                ample = max(self.bucket(size[0]), slots), max(power_of_two(size[1]), columns)
                fits = size[0] <= slots and size[1] <= columns
                if fits and self._may_reuse(slots * columns, size[0] * size[1]):
                    size = slots, columns
                elif ample[0] * ample[1] <= self._spare_tokens:
                    size = ample
            self._rectangle.resize(*size)

    def _columns(self, rows: Sequence[Row]) -> int:
        return (max(map(self._full_length, rows), default=0) // _SLACK + 2) * _SLACK


def _begins(row: Row, other: Row) -> bool:
    """Whether the other row starts with all of this one."""
    length = len(row.tokens)
    return prefix_keys(other, 0, length) == prefix_keys(row, 0, length)


def _may_refeed(row: Row) -> bool:
    """Whether the token before its last is text, and so can be fed again by itself."""
    return len(row.tokens) - 2 >= (row.media.runs[-1].places.stop if row.media else 0)

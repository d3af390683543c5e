"""The ragged layout: each row has pages and a length, forwards are packed, and rollback moves nothing."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from batchspec.cache.base import KVCache
from batchspec.cache.batch import MAX_DECODE_TOKENS, Batch
from batchspec.cache.buckets import power_of_two
from batchspec.cache.demand import Demand
from batchspec.cache.memory import Heads
from batchspec.cache.packing import Shape
from batchspec.cache.page_table import PageTable
from batchspec.cache.pages import SIZE, Keys, Page, Pages, common_length, pages_for
from batchspec.cache.row import Row, prefix_keys

_WORTH_SHARING = 8  # tokens. Fewer, such as a lone BOS, cost less to feed than to look for or wait for.
_MOST_PADDED = 1024  # tokens of a prefill that is replayed. Each size keeps its activations for good.
_IDLE_PAGES = 16  # that finished rows may always add to the pool, beside as many as the live rows need


@dataclass(eq=False)
class RaggedCache(KVCache):
    heads: list[Heads] = field(kw_only=True)  # each attention's keys, then its values
    pads_prompts: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pads_prompts:
            self._chunk = min(self._chunk, _MOST_PADDED)
        self._pool, self._table = Pages(), PageTable()
        self._pool.extend(self.memory.size[0])
        self._inserted: dict[Row, int] = defaultdict(int)  # the tokens that other rows can find
        self._demand = Demand()
        self._missed = 0  # pages that were fed again because the pool had dropped them

    @functools.cached_property
    def token_bytes(self) -> int:
        return sum(heads.token_bytes for heads in self.heads)

    @property
    def packs_tightly(self) -> bool:
        return not self.bucket

    def bytes_needed(self, rows: Sequence[Row]) -> int:
        return self._pages_needed(rows) * SIZE * self.token_bytes

    def prefill(self, rows: Sequence[Row], shareable: Mapping[Row, int]) -> Batch | None:
        if not (chunk := self._next_block(rows, shareable) or self._next_chunk(rows, shareable)):
            return None
        batch = self.batch({row: self._next_tokens(row, count) for row, count in chunk.items()})
        for row in chunk:  # no row can look for them before this batch has run
            self._insert_prefix(row)
        return batch

    def decode(self, rows: Sequence[Row], drafts: list[range], every_position: bool = True) -> Batch:
        wanted = np.array([*map(len, drafts)]) + 1 if every_position else np.ones(len(rows), dtype=np.int64)
        return self._batch(rows, *_flat(self._feeds(rows, drafts)), wanted)

    def advance(self, rows: Sequence[Row], drafts: np.ndarray) -> Batch:
        ones = np.ones(len(rows), dtype=np.int64)
        return self._batch(rows, -drafts[1], ones, ones)

    def extend(self, counts: Mapping[Row, int]) -> Batch:
        feeds = {row: self._next_tokens(row, n) for row, n in counts.items()}
        return self.batch(feeds, [sum(counts.values())])

    def fork(self, source: Row, row: Row) -> None:
        self._insert_prefix(source)  # which may give up its pages for equal ones
        whole, rest = divmod(cached := self.num_cached(source), SIZE)
        pages = self._table.of(source)
        for index in range(whole):
            self._table.put(row, index, self._pool.use(pages[index]))
        self._allocate([row], [cached])
        for tensor in self.memory.tensors if rest else ():
            tensor[self._table.of(row)[whole].number, :, :rest] = tensor[pages[whole].number, :, :rest]
        self._cached[row], self._inserted[row] = cached, whole * SIZE

    def batch(self, feeds: dict[Row, list[int]], wanted: Sequence[int] = ()) -> Batch:
        """One forward that appends the feeds, and scores the last `wanted[i]` tokens of each, or of all."""
        return self._batch([*feeds], *_flat([*feeds.values()]), np.array(wanted, dtype=np.int64))

    def _batch(self, rows: Sequence[Row], ids: np.ndarray, counts: np.ndarray, wanted: np.ndarray) -> Batch:
        """`batch` of flat feeds. The device may be waiting, so the rows get no loop in Python."""
        starts, ends = np.array(self.lengths(rows)), counts.cumsum()
        lengths = (starts + counts).tolist()
        self._allocate(rows, lengths)
        self._cached.update(zip(rows, lengths, strict=True))
        pages = self._table.numbers(rows, pages_for(max(lengths)))
        ids[ids >= self.model.vocab_size] = 0  # which only a draft model can meet

        width = max(wanted.tolist(), default=0)
        lasts = ends[-(len(wanted) or 1) :]  # without logits, something to check a graph by
        indices = lasts - 1
        if width > 1:
            indices = np.minimum((lasts - wanted)[:, None] + np.arange(width), indices[:, None]).ravel()

        shape = Shape(len(ids), len(indices), len(rows), pages.shape[1], max(counts.tolist()))
        is_decode = bool(self.bucket) and shape.longest <= MAX_DECODE_TOKENS
        padded = is_decode or (self.pads_prompts and not width)
        used = (0, 0) if padded else (shape.tokens, self._pool.total)  # constants stay out of Dynamo's guards
        if self.bucket and padded:
            shape = shape.for_decode(self.bucket) if is_decode else shape.for_prefill()
        return Batch(
            rows,
            extents := np.array([starts, counts, ends - counts]),
            shape.pack(ids, indices, extents, pages, self._shifts(rows)),
            functools.partial(shape.unpack, self.model.vocab_size, self.memory.tensors, used, is_decode),
            (len(wanted), width),
            shape.logits,
            shape if padded else None,
            self.memory.addresses,
            is_decode,
        )

    def roll_back(self, rows: Sequence[Row]) -> None:
        """Also lets other rows find a prompt, and each page of an answer as it fills."""
        super().roll_back(rows)
        for row, cached in zip(rows, self.lengths(rows), strict=True):
            inserted = self._inserted.get(row, 0)
            if inserted // SIZE < cached // SIZE or (
                inserted < row.num_prompt_tokens - 1 and _is_worth_sharing(inserted, cached)
            ):
                self._insert_prefix(row)

    def release(self, row: Row) -> None:
        if self.num_cached(row) >= _WORTH_SHARING:
            self._insert_prefix(row)
        super().release(row)
        self._inserted.pop(row, None)
        self._demand.forget(row)
        for page in reversed(self._table.remove(row)):
            self._pool.release(page)

    def match_prefix(self, row: Row, most: int) -> None:
        """Takes as much of the row's backlog as there is from other rows' pages, up to position `most`."""
        if not self._shares(row):
            return
        pages, most = self._table.of(row), min(len(row.tokens) - 1, most)
        while (cached := self.num_cached(row)) < most:
            self._insert_prefix(row)
            index = cached // SIZE
            parent, keys = self._page_key(row, index, most)
            source, length = self._pool.match(parent, keys)
            if length < SIZE and self._pool.recall(keys):
                self._missed += pages_for(self._full_length(row)) - index
            if index * SIZE + length < max(cached + 1, _WORTH_SHARING):
                return
            if length == SIZE:
                self._pool.use(source)
                for own in pages[index : index + 1]:
                    self._pool.release(own)
                self._table.put(row, index, source)
                self._inserted[row] = (index + 1) * SIZE
            else:  # the row will write to this page. If the source is evicted for it, they are one.
                self._pool.release(self._pool.use(source))  # as recently used
                self._allocate([row], [index * SIZE + length])
                for tensor in self.memory.tensors if pages[index].number != source.number else ():
                    tensor[pages[index].number, :, :length] = tensor[source.number, :, :length]
            self._cached[row] = index * SIZE + length
            self.num_shared_tokens += self._cached[row] - cached

    def is_behind(self, rows: Sequence[Row]) -> bool:
        lacking = (len(row.tokens) - 1 - cached for row, cached in zip(rows, self.lengths(rows), strict=True))
        return sum(lacking) > len(rows) or any(self._block(row) for row in rows if row.media)

    def _next_block(self, rows: Sequence[Row], shareable: Mapping[Row, int]) -> dict[Row, int]:
        for row in filter(self._block, rows):
            self.match_prefix(row, shareable.get(row, row.max_length))
            if count := self._block(row):
                return {row: count}
        return {}

    def _next_chunk(self, rows: Sequence[Row], shareable: Mapping[Row, int]) -> dict[Row, int]:
        """How many tokens each row prefills next. Empty once the rest can join the forward of `decode`."""
        chunk: dict[Row, int] = {}
        leaders: dict[Page, list[Keys]] = defaultdict(list)
        for row in rows:
            if self._backlog(row) > 1 and (room := self._chunk - sum(chunk.values())):
                self.match_prefix(row, shareable.get(row, row.max_length))
                if self._backlog(row) and not self._waits(row, leaders):
                    chunk[row] = min(self._backlog(row), room)
        left = [self._backlog(row) - chunk.get(row, 0) for row in rows]
        # A prompt would push a padded decode batch off its graph.
        needed = max(left) > 1 or (self.bucket and max(chunk.values(), default=0) > 1)
        return chunk if needed else {}

    def _waits(self, row: Row, leaders: dict[Page, list[Keys]]) -> bool:
        """Whether a row that is already in this forward is about to compute what this one needs."""
        if not self._shares(row):
            return False
        index, start = divmod(self.num_cached(row), SIZE)
        parent, keys = self._page_key(row, index, len(row.tokens) - 1)
        if any(_is_worth_sharing(start, common_length(keys, theirs)) for theirs in leaders[parent]):
            return True
        leaders[parent].append(keys)
        return False

    def _shares(self, row: Row) -> bool:
        return self.sharing and row.shares_prefix

    def _insert_prefix(self, row: Row) -> None:
        """Lets other rows find the cached tokens, but for the last: a rejected draft may lie in its place."""
        known = min(self.num_cached(row), len(row.tokens) - 1)
        if self.sharing and known > self._inserted[row]:
            pages = self._table.of(row)
            for index in range(self._inserted[row] // SIZE, pages_for(known)):
                parent, keys = self._page_key(row, index, known)
                if (page := self._pool.insert(parent, pages[index], keys)) is not pages[index]:
                    self._table.put(row, index, page)
            self._inserted[row] = known

    def _page_key(self, row: Row, index: int, end: int) -> tuple[Page, Keys]:
        parent = self._table.of(row)[index - 1] if index else self._pool.root
        return parent, prefix_keys(row, index * SIZE, min((index + 1) * SIZE, end))

    def _allocate(self, rows: Sequence[Row], lengths: list[int]) -> None:
        """Gives the rows the pages that these lengths need."""
        lacking = [
            (row, index)
            for row, length, held in zip(rows, lengths, self._table.counts(rows), strict=True)
            if length > SIZE * held
            for index in range(held, pages_for(length))
        ]
        if (short := len(lacking) - len(self._pool.free)) > 0:
            self._grow(short)
        for row, index in lacking:
            self._table.put(row, index, self._pool.take())

    def _grow(self, short: int) -> None:
        """Makes the pool hold `short` more pages for live rows, by growing it or at the cost of idle pages.

        It grows for idle pages only while there is memory to spare, and as far as rows have missed them.
        """
        held, idle, spare = self._pool.total, len(self._pool.idle), self._spare_tokens // SIZE
        needed, last = self._pages_needed(self._live), self.memory.last_size[0]
        useful = min(spare, 2 * needed + _IDLE_PAGES + self._missed)
        if (
            short <= idle and held * (2 if self.bucket else 1) >= useful
        ):  # a few more are not worth the graphs
            return
        if self.bucket and not held and self._may_reuse(last * SIZE, needed * SIZE):
            total = last
        elif self.bucket:  # each growth costs the graphs, and a compiler treats sizes 0 and 1 apart
            ample = max(power_of_two(2 * needed), 4 * held, last)
            total = max(needed, min(ample, spare), 2)
        else:
            total = min(2 * (held + short), max(needed, min(needed + 2 * idle, useful)))
        if (total := max(total, held + short - idle)) <= held:
            return
        if held:
            self.memory.add_rows(self.heads, total)
        else:
            self.memory.allocate(self.heads, total, SIZE)
        self._pool.extend(total)

    def _pages_needed(self, rows: Sequence[Row]) -> int:
        return self._demand.pages(rows, lambda row: (self._full_length(row), self._shares(row)))


def _flat(feeds: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """All the ids, and how many each feed has."""
    return np.array([*chain(*feeds)], dtype=np.int64), np.array([*map(len, feeds)], dtype=np.int64)


def _is_worth_sharing(length: int, longer: int) -> bool:
    """Whether the tokens between two lengths repay sharing. The budget counts on any that fill a page."""
    return longer - length >= _WORTH_SHARING or longer // SIZE > length // SIZE

"""The ragged layout: each row has pages and a length, forwards are packed, and rollback moves nothing."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import accumulate, chain
from operator import add
from weakref import WeakKeyDictionary

from batchspec.cache.base import STEADY, Batch, KVCache, Row, Span, power_of_two
from batchspec.cache.memory import Heads
from batchspec.cache.packing import Shape
from batchspec.cache.pages import SIZE, Page, Pages, common_length

_WORTH_SHARING = 8  # tokens. Fewer, such as a lone BOS, cost less to feed than to look for or wait for.
_MOST_PADDED = 1024  # tokens of a prefill. Past that, its arithmetic hides the host's work.


@dataclass(eq=False)
class RaggedCache(KVCache):
    heads: list[Heads] = field(kw_only=True)  # each attention's keys, then its values
    pads_prompts: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._pool = Pages()
        self._pool.extend(self.memory.size[0])
        self._pages: dict[Row, list[Page]] = defaultdict(list)
        self._published: dict[Row, int] = defaultdict(int)  # the tokens that other rows can find
        self._prefixes: WeakKeyDictionary[Row, list[int]] = WeakKeyDictionary()

    @functools.cached_property
    def token_bytes(self) -> int:
        return sum(heads.token_bytes for heads in self.heads)

    @property
    def packs_tightly(self) -> bool:
        return not self.pad

    def bytes_needed(self, rows: Sequence[Row]) -> int:
        return self._pages_needed(rows) * SIZE * self.token_bytes

    def plan(self, rows: Sequence[Row], drafts: list[range], every_position: bool = True) -> Iterator[Batch]:
        behind = sum(map(self._backlog, rows)) > len(rows)
        with self.meter.stage("prefill") if behind else nullcontext():
            while behind and (chunk := self._next_chunk(rows)):
                yield self.batch({row: self._next_tokens(row, count) for row, count in chunk.items()})
                for row in chunk:
                    self._publish(row)
            if not self.pad:  # the rest of the prompts shares this forward
                yield self._scored(rows, drafts, every_position)
        if self.pad:
            yield self._scored(rows, drafts, every_position)

    def batch(self, feeds: dict[Row, list[int]], wanted: Sequence[int] = ()) -> Batch:
        """One forward that appends the feeds, and scores the last `wanted[i]` tokens of each."""
        counts, starts = list(map(len, feeds.values())), [self._cached.get(row, 0) for row in feeds]
        lengths, offsets = dict(zip(feeds, map(add, starts, counts), strict=True)), [0, *accumulate(counts)]
        self._allocate(lengths)
        self._cached |= lengths
        pages = [self._pages[row] for row in feeds]
        width, ends = max(wanted, default=0), zip(offsets[1:], wanted, strict=False)
        picks = [end - (n - j if j < n else 1) for end, n in ends for j in range(width)]
        picks = picks or [offsets[-1] - 1]  # something to check a graph by

        shape = Shape(offsets[-1], len(picks), len(feeds), max(map(len, pages)), max(counts))
        steady = bool(self.pad) and shape.longest <= STEADY
        padded = steady or (self.pads_prompts and not wanted and shape.tokens <= _MOST_PADDED)
        # Constant bounds stay out of a compiler's guards.
        used = (0, 0) if padded else (shape.tokens, self._pool.total)
        if padded:
            assert self.pad
            shape = shape.steady(self.pad) if steady else shape.prompt()
        spans, tensors = list(map(Span, feeds, starts, counts, offsets)), self.memory.tensors
        return Batch(
            spans,
            shape.pack([*chain(*feeds.values())], picks, offsets, starts, pages),
            functools.partial(shape.unpack, self.model.vocab_size, tensors, used),
            (len(wanted), width),
            shape.picks,
            shape if padded else None,
            self.memory.version,
            steady,
        )

    def roll_back(self, rows: Sequence[Row]) -> None:
        super().roll_back(rows)
        for row in rows:
            if _gains(self._published.get(row, 0), self.num_cached(row)):
                self._publish(row)

    def release(self, row: Row) -> None:
        if self.num_cached(row) >= _WORTH_SHARING:
            self._publish(row)
        super().release(row)
        self._published.pop(row, None)
        for page in reversed(self._pages.pop(row, ())):
            self._pool.release(page)

    def adopt(self, row: Row) -> None:
        """Take as much of the row's backlog as there is from other rows' pages."""
        if not (self.sharing and row.shares_prefix):
            return
        pages, most = self._pages[row], min(len(row.tokens) - 1, self.shareable(row))
        while (cached := self.num_cached(row)) < most:
            self._publish(row)
            index = cached // SIZE
            source, length = self._pool.match(*self._page_key(row, index, most))
            if index * SIZE + length < max(cached + 1, _WORTH_SHARING):
                return
            if length == SIZE:
                self._pool.use(source)
                while len(pages) > index:
                    self._pool.release(pages.pop())
                pages.append(source)
                self._published[row] = (index + 1) * SIZE
            else:  # the row will write to this page. If the source is evicted for it, they are one.
                self._pool.release(self._pool.use(source))  # as recently used
                self._allocate({row: index * SIZE + length})
                if (number := pages[index].number) != source.number:
                    self._queue.put(self._copy_page, source.number, number, length)
            self._cached[row] = index * SIZE + length
            self.num_shared_tokens += self._cached[row] - cached

    def _copy_page(self, source: int, number: int, length: int) -> None:
        for tensor in self.memory.tensors:
            tensor[number, :, :length] = tensor[source, :, :length]

    def _scored(self, rows: Sequence[Row], drafts: list[range], every_position: bool) -> Batch:
        feeds = {row: self._feed(row, draft) for row, draft in zip(rows, drafts, strict=True)}
        return self.batch(feeds, [len(draft) + 1 if every_position else 1 for draft in drafts])

    def _next_chunk(self, rows: Sequence[Row]) -> dict[Row, int]:
        """How many tokens each row prefills next. Empty once the rest can join the scored forward."""
        chunk: dict[Row, int] = {}
        leaders: dict[Page, list[tuple[int, ...]]] = defaultdict(list)
        for row in rows:
            if self._backlog(row) > 1 and (room := self._chunk - sum(chunk.values())):
                self.adopt(row)
                if self._backlog(row) and not self._waits(row, leaders):
                    chunk[row] = min(self._backlog(row), room)
        left = [self._backlog(row) - chunk.get(row, 0) for row in rows]
        # Padding is for steady forwards, which a prompt would push off their graph.
        needed = max(left) > 1 or (self.pad and max(chunk.values(), default=0) > 1)
        return chunk if needed else {}

    def _waits(self, row: Row, leaders: dict[Page, list[tuple[int, ...]]]) -> bool:
        """Whether a row that is already in this forward is about to compute what this one needs."""
        if not (self.sharing and row.shares_prefix):
            return False
        index, start = divmod(self.num_cached(row), SIZE)
        parent, tokens = self._page_key(row, index, len(row.tokens) - 1)
        if any(_gains(start, common_length(tokens, theirs)) for theirs in leaders[parent]):
            return True
        leaders[parent].append(tokens)
        return False

    def _publish(self, row: Row) -> None:
        """A row's last token is left out, since until a rollback a rejected draft may lie in its place."""
        known = min(self.num_cached(row), len(row.tokens) - 1)
        if self.sharing and known > self._published[row]:
            pages = self._pages[row]
            for index in range(self._published[row] // SIZE, _pages_for(known)):
                parent, tokens = self._page_key(row, index, known)
                pages[index] = self._pool.publish(parent, pages[index], tokens)
            self._published[row] = known

    def _page_key(self, row: Row, index: int, end: int) -> tuple[Page, tuple[int, ...]]:
        parent = self._pages[row][index - 1] if index else self._pool.root
        return parent, tuple(row.tokens[index * SIZE : min((index + 1) * SIZE, end)])

    def _allocate(self, lengths: dict[Row, int]) -> None:
        pages = self._pages
        lacking = {
            row: _pages_for(n) - len(pages[row]) for row, n in lengths.items() if n > SIZE * len(pages[row])
        }
        if (short := sum(lacking.values()) - len(self._pool.free)) > 0:
            self._grow(short)
        for row, count in lacking.items():
            pages[row] += [self._pool.take() for _ in range(count)]

    def _grow(self, short: int) -> None:
        """Live rows get what they need. Idle pages are kept only while there is memory to spare."""
        held, idle, spare = self._pool.total, len(self._pool.idle), self._spare_tokens // SIZE
        if short <= idle and held * (2 if self.pad else 1) >= spare:  # a few more are not worth the graphs
            return
        needed, last = self._pages_needed(self._live), self.memory.last_size[0]
        if self.pad and not held and self._may_reuse(last * SIZE, needed * SIZE):
            total = last
        elif self.pad:  # each growth costs the graphs, and a compiler treats sizes 0 and 1 apart
            ample = max(power_of_two(2 * needed), 4 * held, last)
            total = max(needed, min(ample, spare), 2)
        else:
            total = min(2 * (held + short), max(needed, min(needed + 2 * idle, spare)))
        if (total := max(total, held + short - idle)) <= held:
            return
        self._queue.flush()
        if held:
            self.memory.add_rows(self.heads, total)
        else:
            self.memory.allocate(self.heads, total, SIZE)
        self._pool.extend(total)

    def _pages_needed(self, rows: Sequence[Row]) -> int:
        """Whole pages of a common prompt count once. A hash will do here, since it picks no content."""
        prefixes = []
        for row in rows:
            if self.sharing and row.shares_prefix:
                if row not in self._prefixes:
                    ends = range(SIZE, min(row.num_prompt_tokens, self._full_length(row)), SIZE)
                    parts = (tuple(row.tokens[end - SIZE : end]) for end in ends)
                    self._prefixes[row] = list(accumulate(parts, lambda *pair: hash(pair), initial=0))[1:]
                prefixes += self._prefixes[row]
        return sum(_pages_for(self._full_length(row)) for row in rows) - len(prefixes) + len(set(prefixes))


def _pages_for(tokens: int) -> int:
    return -(-tokens // SIZE)


def _gains(length: int, longer: int) -> bool:
    """Whether the step is worth sharing. One that completes a page always is: the budget counts on it."""
    return longer - length >= _WORTH_SHARING or longer // SIZE > length // SIZE

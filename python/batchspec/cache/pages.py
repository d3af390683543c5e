"""Which pages are in use, and which tokens the others still hold. No tensor is touched here."""

import heapq
from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter

from specdec_kernels import RaggedBatch

SIZE = RaggedBatch.PAGE_SIZE
Keys = tuple[int, ...]  # see `prefix_keys`
_REMEMBERED = 2**14  # evicted pages, by a hash each
_KEYS = attrgetter("keys")


@dataclass(eq=False)
class Page:
    """A node of a tree of prefixes. Whoever uses a page also uses all the pages before it."""

    number: int
    ref_count: int = 1
    keys: Keys = ()  # of the tokens that it is known to hold; the row that writes it may add more
    parent: "Page | None" = None  # None while it cannot be found
    children: list["Page"] = field(default_factory=list)  # sorted by their keys


class Pages:
    def __init__(self) -> None:
        self.root = Page(-1)
        self.total = 0
        self.free: list[int] = []  # a heap: reusing low pages leaves the rest untouched
        # No row uses these. The least recently used is first, and has no children.
        self.idle: OrderedDict[Page, None] = OrderedDict()
        self._evicted: OrderedDict[int, None] = OrderedDict()

    def extend(self, total: int) -> None:
        self.free += range(self.total, total)
        self.total = total

    def take(self) -> Page:
        """A free page, or else the idle one that was used least recently."""
        if self.free:
            return Page(heapq.heappop(self.free))
        page, _ = self.idle.popitem(last=False)
        self._unlist(page)
        if len(page.keys) == SIZE:
            self._evicted[hash(page.keys)] = None
            if len(self._evicted) > _REMEMBERED:
                self._evicted.popitem(last=False)
        return Page(page.number)

    def recall(self, keys: Keys) -> bool:
        """Whether a full page with these keys was evicted lately. It says so once for each eviction."""
        return self._evicted.pop(hash(keys), False) is None

    def use(self, page: Page) -> Page:
        self.idle.pop(page, None)
        page.ref_count += 1
        return page

    def release(self, page: Page) -> None:
        """Gives up one reference. A row's pages must be released from its last to its first."""
        page.ref_count -= 1
        if page.ref_count:
            return
        if parent := page.parent:
            self._unlist(page)
            if self.match(parent, page.keys)[1] < len(page.keys):  # no other page begins with these
                self._list(parent, page)
                self.idle[page] = None
                return
        heapq.heappush(self.free, page.number)

    def match(self, parent: Page, keys: Keys) -> tuple[Page, int]:
        """The page after `parent` that has the longest start in common with the keys, and that length."""
        at = bisect_left(parent.children, keys, key=_KEYS)
        neighbours = parent.children[max(at - 1, 0) : at + 1]
        found = [(page, common_length(page.keys, keys)) for page in neighbours]
        return max(found, key=lambda pair: pair[1], default=(parent, 0))

    def insert(self, parent: Page, page: Page, keys: Keys) -> Page:
        """Lets others find the page. If it is full and an equal one is listed, it is given up for that."""
        self._unlist(page)
        equal, length = self.match(parent, keys) if len(keys) == SIZE else (page, 0)
        if length == SIZE:
            self.release(page)
            return self.use(equal)
        page.keys = keys
        self._list(parent, page)
        return page

    def _list(self, parent: Page, page: Page) -> None:
        page.parent = parent
        insort(parent.children, page, key=_KEYS)

    def _unlist(self, page: Page) -> None:
        if page.parent:
            siblings = page.parent.children
            del siblings[siblings.index(page, bisect_left(siblings, page.keys, key=_KEYS))]
            page.parent = None


def pages_for(tokens: int) -> int:
    return -(-tokens // SIZE)


def common_length(first: Keys, second: Keys) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (ours, theirs) in pairs if ours != theirs), min(len(first), len(second)))

"""Which pages are in use, and which tokens the others still hold. No tensor is touched here."""

import heapq
from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter

from specdec_kernels import RaggedBatch

SIZE = RaggedBatch.PAGE_SIZE
_TOKENS = attrgetter("tokens")


@dataclass(eq=False)
class Page:
    """A node of a tree of prefixes. Whoever uses a page also uses all the pages before it."""

    number: int
    users: int = 1
    tokens: tuple[int, ...] = ()  # whose keys and values it is known to hold; its user may add more
    parent: "Page | None" = None  # None while it cannot be found
    children: list["Page"] = field(default_factory=list)  # sorted by their tokens


class Pages:
    def __init__(self) -> None:
        self.root = Page(-1)
        self.total = 0
        self.free: list[int] = []  # a heap: reusing low pages leaves the rest untouched
        # No row uses these. The least recently used is first, and has no children.
        self.idle: OrderedDict[Page, None] = OrderedDict()

    def extend(self, total: int) -> None:
        self.free += range(self.total, total)
        self.total = total

    def take(self) -> Page:
        if self.free:
            return Page(heapq.heappop(self.free))
        page, _ = self.idle.popitem(last=False)
        self._unlist(page)
        return Page(page.number)

    def use(self, page: Page) -> Page:
        self.idle.pop(page, None)
        page.users += 1
        return page

    def release(self, page: Page) -> None:
        """A row's pages must be released from its last to its first."""
        page.users -= 1
        if page.users:
            return
        if parent := page.parent:
            self._unlist(page)
            if self.match(parent, page.tokens)[1] < len(page.tokens):  # no other page begins with these
                self._list(parent, page)
                self.idle[page] = None
                return
        heapq.heappush(self.free, page.number)

    def match(self, parent: Page, tokens: tuple[int, ...]) -> tuple[Page, int]:
        """The page after `parent` that has the longest start in common with the tokens, and that length."""
        at = bisect_left(parent.children, tokens, key=_TOKENS)
        neighbours = parent.children[max(at - 1, 0) : at + 1]
        found = [(page, common_length(page.tokens, tokens)) for page in neighbours]
        return max(found, key=lambda pair: pair[1], default=(parent, 0))

    def publish(self, parent: Page, page: Page, tokens: tuple[int, ...]) -> Page:
        """Let others find the page. If it is full and has a twin, it is given up for that."""
        self._unlist(page)
        twin, length = self.match(parent, tokens)
        if length == SIZE:
            self.release(page)
            return self.use(twin)
        page.tokens = tokens
        self._list(parent, page)
        return page

    def _list(self, parent: Page, page: Page) -> None:
        page.parent = parent
        insort(parent.children, page, key=_TOKENS)

    def _unlist(self, page: Page) -> None:
        if page.parent:
            siblings = page.parent.children
            del siblings[siblings.index(page, bisect_left(siblings, page.tokens, key=_TOKENS))]
            page.parent = None


def common_length(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (ours, theirs) in pairs if ours != theirs), min(len(first), len(second)))

"""The blocks of one data rank: who holds them, and which still hold a prefix worth finding again."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

Page = tuple[int, ...]
"""A block for each table of the page's group."""


class BlockPool:
    """Hands out blocks 1 to `size`, as pages; block 0 takes the padding's writes.

    A full page may be published under a key that stands for every token up to its end. It can then be shared, and
    outlives its last holder until its blocks are needed for something else, least recently used first.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.available = size  # blocks that nobody holds
        self.drafted: set[Page] = set()  # full pages that a draft model has read too
        self._blank = list(range(size, 0, -1))
        self._idle: OrderedDict[Page, None] = OrderedDict()  # published, with no holder; oldest first
        self._holders: dict[Page, int] = {}
        self._page_of: dict[Hashable, Page] = {}
        self._key_of: dict[Page, Hashable] = {}

    def acquire(self, blocks: int) -> Page:
        """A new page. That many blocks must be available."""
        while len(self._blank) < blocks:
            self._evict()
        page = tuple(self._blank[-blocks:])
        del self._blank[-blocks:]
        self._holders[page] = 1
        self.available -= blocks
        return page

    def is_published(self, key: Hashable) -> bool:
        return key in self._page_of

    def share(self, key: Hashable) -> Page:
        page = self._page_of[key]
        if page in self._idle:
            del self._idle[page]
            self.available -= len(page)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def release(self, pages: Iterable[Page]) -> None:
        """Of these, the first will be evicted first."""
        for page in pages:
            if others := self._holders.pop(page) - 1:
                self._holders[page] = others
                continue
            self.available += len(page)
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._erase(page)

    def publish(self, page: Page, key: Hashable) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def forget(self) -> None:
        """Withdraw every published page."""
        while self._idle:
            self._evict()
        self._page_of.clear()
        self._key_of.clear()

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        self._erase(page)

    def _erase(self, page: Page) -> None:
        self.drafted.discard(page)
        self._blank += page

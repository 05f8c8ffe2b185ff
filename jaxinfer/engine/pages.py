"""The pages of one KV pool: who holds them, and which still hold a prefix worth finding again."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Hands out pages 1 to `size`; page 0 takes the padding's writes.

    A full page may be published under a key that stands for every token up to its end. It can then be shared, and
    outlives its last holder until it is needed for something else, least recently used first.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._blank = list(range(size, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # published, with no holder; oldest first
        self._holders = [0] * (size + 1)
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def acquire(self, count: int, keys: Iterable[bytes] = ()) -> tuple[list[int], int] | None:
        """Take `count` pages, starting with those published under `keys`. Also says how many of those there were."""
        found: list[int] = []
        for key in keys:
            if key not in self._page_of:
                break
            found.append(self._page_of[key])
        if count - len(found) > self.available - sum(page in self._idle for page in found):
            return None
        for page in found:
            self._idle.pop(page, None)
        pages = found + [self._blank.pop() if self._blank else self._evict() for _ in range(count - len(found))]
        for page in pages:
            self._holders[page] += 1
        return pages, len(found)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix's end is of no use without its start, so it is evicted first
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def forget(self) -> None:
        """Withdraw every published page, as when the weights have changed."""
        self._blank += self._idle
        for published in (self._idle, self._page_of, self._key_of):
            published.clear()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page

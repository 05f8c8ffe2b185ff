"""What the server remembers between requests: stored responses and sessions, within one bound."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

MAX_BYTES = 256 * 2**20
ENTRY_BYTES = 512  # counted for each entry, so that empty ones are bounded too


class Memory:
    """A thread-safe map that forgets what was least recently used. Keys are (kind, id), so that kinds cannot clash."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.max_bytes = max_bytes
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        """The value, which counts as used; or None."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        """Add a value of `size` bytes, or state its new size. One larger than the bound is not kept."""
        size += ENTRY_BYTES
        with self._lock:
            self._remove(key)
            if size > self.max_bytes:
                return
            self._entries[key] = value, size
            self._bytes += size
            while self._bytes > self.max_bytes:
                self._remove(next(iter(self._entries)))

    def pop(self, key: Hashable) -> Any:
        """Forget the value, and return it; or None."""
        with self._lock:
            return self._remove(key)

    def _remove(self, key: Hashable) -> Any:
        value, size = self._entries.pop(key, (None, 0))
        self._bytes -= size
        return value

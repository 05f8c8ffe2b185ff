"""Which adapter lies in which slot. It is plain Python, and the schedulers of all data ranks share one."""

from collections import Counter, OrderedDict
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Adapter:
    """On the host, and ready for a slot."""

    digest: bytes  # of its content, so that two names for the same weights share a slot and their cached prefixes
    arrays: tuple[np.ndarray | None, ...]  # as `Runner.load_adapter` takes them


class AdapterSlots:
    """Slots count from 1. An adapter stays in its slot until that is needed, and the longest unused goes first."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # by digest, the most recently used last
        self._users: Counter[bytes] = Counter()
        self._loads: dict[int, Adapter] = {}
        self._claimant: object = None

    def admits(self, adapter: Adapter, asker: object) -> bool:
        """One who is turned away has first claim until `withdraw`, or other ranks could keep every slot for ever."""
        if self._claimant not in (None, asker):
            return False
        if adapter.digest in self._slots or len(self._users) < self._count:
            return True
        self._claimant = asker
        return False

    def withdraw(self, asker: object) -> None:
        if self._claimant is asker:
            self._claimant = None

    def acquire(self, adapter: Adapter) -> int:
        if adapter.digest not in self._slots:
            slot = len(self._slots) + 1
            if slot > self._count:
                slot = self._slots.pop(next(digest for digest in self._slots if digest not in self._users))
            self._slots[adapter.digest], self._loads[slot] = slot, adapter
        self._users[adapter.digest] += 1
        return self._slots[adapter.digest]

    def release(self, adapter: Adapter) -> None:
        self._users -= Counter([adapter.digest])
        self._slots.move_to_end(adapter.digest)

    def take_loads(self) -> dict[int, Adapter]:
        """The slots to fill before the next forward pass."""
        loads, self._loads = self._loads, {}
        return loads

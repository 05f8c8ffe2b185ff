"""Which adapter lies in which slot. It is plain Python, and the schedulers of all data ranks share one."""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False)
class Adapter:
    """On the host, and ready for a slot."""

    digest: bytes  # of its content, so that two names for the same weights share a slot and their cached prefixes
    arrays: tuple[np.ndarray | None, ...]  # as `Runner.load_adapter` takes them


class AdapterUse(NamedTuple):
    """The names that sequences have asked for."""

    slots: int
    running: set[str]
    waiting: set[str]


class AdapterSlots:
    """Slots count from 1. An adapter stays in its slot until that is needed, and the longest unused goes first."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # by digest, the most recently used last
        self._users: Counter[bytes] = Counter()
        self._loads: dict[int, Adapter] = {}
        self._line: dict[object, None] = {}  # the askers who were turned away, the longest waiting first
        self._served = self._turned_away = False  # in the present asker's turn

    def admits(self, adapter: Adapter, asker: object) -> bool:
        """None goes before one who was turned away, or other ranks could keep every slot for ever."""
        is_first = next(iter(self._line), asker) is asker
        admitted = is_first and (adapter.digest in self._slots or len(self._users) < self._count)
        self._turned_away |= not admitted
        return admitted

    def end_turn(self, asker: object) -> None:
        """One who was served, and wants more, goes to the back of the line."""
        if self._served or not self._turned_away:
            self._line.pop(asker, None)
        if self._turned_away:
            self._line.setdefault(asker)
        self._served = self._turned_away = False

    def acquire(self, adapter: Adapter) -> int:
        if adapter.digest not in self._slots:
            slot = len(self._slots) + 1
            if slot > self._count:
                slot = self._slots.pop(next(digest for digest in self._slots if digest not in self._users))
            self._slots[adapter.digest], self._loads[slot] = slot, adapter
        self._users[adapter.digest] += 1
        self._served = True
        return self._slots[adapter.digest]

    def release(self, adapter: Adapter) -> None:
        self._users -= Counter([adapter.digest])
        self._slots.move_to_end(adapter.digest)

    def take_loads(self) -> dict[int, Adapter]:
        """The slots to fill before the next forward pass."""
        loads, self._loads = self._loads, {}
        return loads

"""The prefix cache of recurrent layers: copies of a sequence's state, each taken at the end of a page."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple


class Copy(NamedTuple):
    """From one row of every recurrent layer's state to another."""

    source: int
    target: int


class _Planned(NamedTuple):
    page: int
    copy: Copy


class Snapshots:
    """They have these `rows` of the states, and are found by the key of the page that they end with.

    Nobody holds one, since a hit copies it. One that is planned is taken after the next step, and found from then on.
    """

    def __init__(self, rows: Sequence[int]) -> None:
        self._blank = list(rows)
        self._row_of: OrderedDict[bytes, int] = OrderedDict()  # the first is evicted first
        self._planned: dict[bytes, _Planned] = {}
        self._restores: list[Copy] = []

    def __contains__(self, key: bytes) -> bool:
        return key in self._row_of

    @property
    def planned(self) -> list[tuple[int, bytes]]:
        """Each one's page and key."""
        return [(planned.page, key) for key, planned in self._planned.items()]

    def restore(self, key: bytes, slot: int) -> None:
        self._row_of.move_to_end(key)
        self._restores.append(Copy(self._row_of[key], slot))

    def plan(self, page: int, key: bytes, slot: int) -> None:
        """Unless the same step has taken every row."""
        if key in self._row_of:
            self._row_of.move_to_end(key)
        elif key not in self._planned and (self._blank or self._row_of):
            row = self._blank.pop() if self._blank else self._row_of.popitem(last=False)[1]
            self._planned[key] = _Planned(page, Copy(slot, row))

    def demote(self, key: bytes) -> None:
        if key in self._row_of:
            self._row_of.move_to_end(key, last=False)

    def copies(self) -> tuple[list[Copy], list[Copy]]:
        """Those to make before the next step, and those to make after it."""
        restores, saves = self._restores, [planned.copy for planned in self._planned.values()]
        self._row_of.update((key, planned.copy.target) for key, planned in self._planned.items())
        self._restores, self._planned = [], {}
        return restores, saves

    def forget(self) -> None:
        self._blank += self._row_of.values()
        self._row_of.clear()

"""Layers that remember the same tokens form a group, and all groups share the same arrays.

The cache is a few *pools*, arrays of equal shape, and a *block* is one row of every pool: room for a page of tokens
in as many layers as there are pools. A group with more layers than that has several page tables, and each of its pages
takes a block for each table. Any block can serve any group, so what a window gives back can hold anything.

When all layers are alike there is one group, one table and a pool for each layer, and a page is a block.

A recurrent layer has no pages, but a *state* of its own, with a row for each slot. The states follow the pools.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

MOST_PADDING = 0.05  # a group's last table may leave some pools unused


class Group(NamedTuple):
    window: int | None  # its layers see this many tokens, the newest included; None for all
    tables: int

    def first_visible(self, position: int) -> int:
        return max(0, position + 1 - self.window) if self.window else 0


class Placement(NamedTuple):
    """Where one layer's keys and values are."""

    pool: int
    table: int


@dataclass(frozen=True)
class CacheGroups:
    groups: tuple[Group, ...]  # their tables are numbered in this order
    placements: tuple[Placement, ...]  # by layer
    pools: int
    states: int = 0

    @classmethod
    def of(cls, windows: Sequence[int | None]) -> Self:
        """From each layer's window."""
        sizes = Counter(windows)
        pools = _count_pools(list(sizes.values()))
        groups: list[Group] = []
        placements: dict[int, Placement] = {}
        for window, size in sizes.items():
            first_table = sum(group.tables for group in groups)
            members = [layer for layer, own in enumerate(windows) if own == window]
            for index, layer in enumerate(members):
                placements[layer] = Placement(pool=index % pools, table=first_table + index // pools)
            groups.append(Group(window, tables=ceil_div(size, pools)))
        return cls(tuple(groups), tuple(placements[layer] for layer in range(len(windows))), pools)

    def with_states(self, layers: Sequence[int]) -> Self:
        """Put layers that have no pages between the others, so that they get these numbers, which rise."""
        placements = list(self.placements)
        for index, layer in enumerate(layers):
            placements.insert(layer, Placement(pool=self.pools + index, table=0))
        return replace(self, placements=tuple(placements), states=len(layers))

    @property
    def layers(self) -> int:
        """That have pages."""
        return len(self.placements) - self.states

    @cached_property
    def tables(self) -> int:
        return sum(group.tables for group in self.groups)

    @cached_property
    def longest(self) -> int:
        """The group that sees furthest back. A drafter's pools go by its first table."""
        return max(range(len(self.groups)), key=lambda index: self.groups[index].window or math.inf)

    @property
    def longest_table(self) -> int:
        return sum(group.tables for group in self.groups[: self.longest])

    def blocks_for(self, length: int, page_size: int, chunk: int) -> int:
        """The most that a sequence of `length` tokens holds, while it is computed `chunk` tokens at a time."""
        blocks, whole = 0, ceil_div(length, page_size)
        for group in self.groups:
            in_view = ceil_div(group.window + chunk, page_size) + 1 if group.window else whole
            blocks += group.tables * min(whole, in_view)
        return blocks


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _count_pools(group_sizes: list[int]) -> int:
    """More pools mean fewer tables, and more padding. Gemma 3 27B's 10 and 52 layers get 5, and 2 + 11 tables."""
    smallest, layers = min(group_sizes), sum(group_sizes)
    divisors = [pools for pools in range(1, smallest + 1) if smallest % pools == 0]
    return max(pools for pools in divisors if sum(-size % pools for size in group_sizes) <= MOST_PADDING * layers)

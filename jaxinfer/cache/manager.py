"""The one owner of the sequences' memory. The scheduler asks it to match, reserve, commit and release."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from jaxinfer.cache.groups import CacheGroups, Group, ceil_div
from jaxinfer.cache.keys import PrefixKeys
from jaxinfer.cache.pool import BlockPool, Page
from jaxinfer.cache.snapshots import Copy, Snapshots

NO_SLOT = -1


@dataclass(slots=True)
class _Held:
    """A sequence's pages in one group. Those before `first` have left the window."""

    group: Group
    first: int
    pages: list[Page]

    @property
    def end(self) -> int:
        return self.first + len(self.pages)

    def blocks(self, page: int) -> Page:
        return self.pages[page - self.first] if page >= self.first else (0,) * self.group.tables


@dataclass(slots=True, eq=False)
class Allocation:
    """What one sequence holds. Only the manager writes to it."""

    keys: PrefixKeys
    slot: int = NO_SLOT  # its row of the page tables, and of the sampler's state
    capacity: int = 0  # chunks that end within this many tokens need no `reserve`
    held: list[_Held] = field(default_factory=list)  # by group
    published_pages: int = 0  # offered to the prefix cache
    mapped_pages: int = 0  # entered in the device's page tables
    drafted_pages: int = 0  # that a draft model need not read
    fork: int = 0  # where the cached pages last ran out, and so where its prompt leaves an earlier one
    milestone: bytes = b""  # the key of its latest snapshot on the way through a long prompt

    def blocks(self, page: int) -> list[int]:
        """A page's entry in each table."""
        return [block for held in self.held for block in held.blocks(page)]


class TableUpdates(NamedTuple):
    """What the device's page tables must learn before the next step."""

    prefixes: dict[int, list[list[int]]]  # by slot, the blocks of each page that came from the prefix cache
    entries: list[list[int]]  # for each new page: the slot, the page's place in the sequence, and its blocks
    restores: Sequence[Copy] = ()  # of recurrent states, from snapshots to slots
    saves: Sequence[Copy] = ()  # the other way, once the step has run


class CacheManager:
    """Every scheduled step does run, in order. So slots and pages may change hands while a step is in flight, and a
    page may be shared from the moment its tokens are scheduled.
    """

    def __init__(
        self,
        groups: CacheGroups,
        blocks: int,
        page_size: int,
        slots: int,
        prefix_cache: bool,
        snapshots: Sequence[int] = (),
    ) -> None:
        """`snapshots` are the rows of the recurrent states that may hold one."""
        self._groups, self._tables, self._longest = groups.groups, groups.tables, groups.longest
        self._page_size, self._prefix_cache = page_size, prefix_cache
        self._pool = BlockPool(blocks)
        self._snapshots = Snapshots(snapshots) if groups.states and prefix_cache else None
        self._slots = list(reversed(range(slots)))
        self._unmapped: dict[Allocation, None] = {}  # those that have grown since the last `table_updates`
        self._prefixes: dict[int, list[list[int]]] = {}

    @property
    def free_slots(self) -> int:
        return len(self._slots)

    @property
    def free_tokens(self) -> int:
        return self._pool.available // self._tables * self._page_size

    @property
    def use(self) -> float:
        return 1 - self._pool.available / self._pool.size

    def match(self, memory: Allocation, most: int) -> int:
        """How many of the first `most` tokens need no computing: every group has the pages that the next one sees.

        Recurrent layers need a snapshot at that very token.
        """
        longest = 0
        gaps = [-1] * len(self._groups)  # each group's latest page that is not cached
        for page in range(most // self._page_size if self._prefix_cache else 0):
            key, length, usable = memory.keys[page], (page + 1) * self._page_size, True
            for index, group in enumerate(self._groups):
                if not self._pool.is_published((index, key)):
                    if not group.window:
                        return longest
                    gaps[index] = page
                usable = usable and gaps[index] < group.first_visible(length) // self._page_size
            if usable:
                memory.fork = length
                if self._snapshots is None or key in self._snapshots:
                    longest = length
        return longest

    def likely_match(self, memory: Allocation, most: int) -> int:
        """An estimate of `match` from a few look-ups: a prefix loses its last pages first, so one can bisect."""

        def is_missing(page: int) -> bool:
            return not self._pool.is_published((self._longest, memory.keys[page]))

        pages = range(most // self._page_size if self._prefix_cache else 0)
        if not pages or is_missing(0):  # most prompts then need only their first key
            return 0
        return bisect_left(pages, True, key=is_missing) * self._page_size

    def awaits_snapshot(self, memory: Allocation, most: int) -> bool:
        """Whether the step that is being scheduled leaves one within the first `most` tokens."""
        planned = self._snapshots.planned if self._snapshots else ()
        return any(page < most // self._page_size and memory.keys[page] == key for page, key in planned)

    def chunk_end(self, memory: Allocation, start: int, most: int, length: int) -> int:
        """Where to end a chunk of a prompt of `length` tokens, at `most`. Snapshots are taken only at such ends."""
        if self._snapshots is None:
            return most
        stops = self._landmarks(memory, length)
        if most < length:
            stops.append(most - most % self._page_size)
        return min((stop for stop in stops if start < stop <= most), default=most)

    def snapshot(self, memory: Allocation, end: int, length: int) -> None:
        """A chunk of that prompt is scheduled: keep the state at its `end`, if that is the end of a page."""
        if self._snapshots is None or end % self._page_size or end == length:
            return
        page = end // self._page_size - 1
        if end not in self._landmarks(memory, length):  # a long prompt must not evict all other snapshots
            self._snapshots.demote(memory.milestone)
            memory.milestone = memory.keys[page]
        self._snapshots.plan(page, memory.keys[page], memory.slot)

    def reserve(self, memory: Allocation, start: int, end: int, length: int) -> bool:
        """Make room to compute the tokens from `start` to `end`, if there is any. No later chunk may start earlier.

        A sequence that holds nothing gets a slot, and shares the `start` tokens that `match` has just found. A window
        gives back what `start` does not see. The other groups take room for `length` tokens at once, so that a prompt
        that does not fit is not begun.
        """
        starting = memory.slot == NO_SLOT
        if not starting:
            self._slide_windows(memory, start)
        elif self._slots:
            self._share_prefix(memory, start)
        else:
            return False

        chunk_pages, all_pages = ceil_div(end, self._page_size), ceil_div(max(end, length), self._page_size)
        missing = [max(0, (chunk_pages if held.group.window else all_pages) - held.end) for held in memory.held]
        if sum(pages * group.tables for pages, group in zip(missing, self._groups, strict=True)) > self._pool.available:
            if starting:
                self.release(memory)
            return False

        for held, pages in zip(memory.held, missing, strict=True):
            held.pages += [self._pool.acquire(held.group.tables) for _ in range(pages)]
        if starting and start:
            self._prefixes[memory.slot] = [memory.blocks(page) for page in range(memory.mapped_pages)]
            if self._snapshots:
                self._snapshots.restore(memory.keys[memory.mapped_pages - 1], memory.slot)
        memory.capacity = max(memory.capacity, chunk_pages * self._page_size)
        self._unmapped[memory] = None
        return True

    def commit(self, memory: Allocation, tokens: int) -> None:
        """The first `tokens` are final, and scheduled steps compute them: offer their full pages to others.

        Rejected drafts lie beyond that. Their room is kept, since the next step writes there.
        """
        while self._prefix_cache and (page := memory.published_pages) < tokens // self._page_size:
            for index, held in enumerate(memory.held):
                self._pool.publish(held.blocks(page), (index, memory.keys[page]))
            memory.published_pages += 1

    def share_drafted(self, memory: Allocation, tokens: int) -> int:
        """A draft model has read the first `tokens`. Returns how many it has, with those it read for others."""
        held = memory.held[self._longest]
        page = max(memory.drafted_pages, held.first)
        while page < held.end and (page < tokens // self._page_size or held.blocks(page) in self._pool.drafted):
            self._pool.drafted.add(held.blocks(page))
            page += 1
        memory.drafted_pages = page
        return page * self._page_size

    def release(self, memory: Allocation) -> None:
        placed = chain.from_iterable(enumerate(held.pages, held.first) for held in memory.held)
        # A prefix's end is of no use without its start, so it is evicted first.
        self._pool.release(page for _, page in sorted(placed, reverse=True))
        self._slots.append(memory.slot)
        self._unmapped.pop(memory, None)
        memory.slot, memory.capacity, memory.drafted_pages, memory.held = NO_SLOT, 0, 0, []

    def table_updates(self) -> TableUpdates:
        """All that has been reserved since the last call."""
        updates = TableUpdates(self._prefixes, [], *self._snapshots.copies() if self._snapshots else ())
        for memory in self._unmapped:
            pages = range(memory.mapped_pages, memory.capacity // self._page_size)
            updates.entries.extend([memory.slot, page, *memory.blocks(page)] for page in pages)
            memory.mapped_pages = pages.stop
        self._prefixes, self._unmapped = {}, {}
        return updates

    def forget_prefixes(self) -> None:
        """As when the weights have changed."""
        self._pool.forget()
        if self._snapshots:
            self._snapshots.forget()

    def _landmarks(self, memory: Allocation, length: int) -> list[int]:
        """Where later prompts are likeliest to leave this one: where it left another, and before its last token."""
        return [memory.fork, (length - 1) // self._page_size * self._page_size]

    def _share_prefix(self, memory: Allocation, tokens: int) -> None:
        memory.slot = self._slots.pop()
        memory.published_pages = memory.mapped_pages = end = tokens // self._page_size
        for index, group in enumerate(self._groups):
            first = group.first_visible(tokens) // self._page_size
            pages = [self._pool.share((index, memory.keys[page])) for page in range(first, end)]
            memory.held.append(_Held(group, first, pages))

    def _slide_windows(self, memory: Allocation, position: int) -> None:
        for held in memory.held:
            behind = held.group.first_visible(position) // self._page_size - held.first
            if behind > 0:
                self._pool.release(held.pages[:behind])
                del held.pages[:behind]
                held.first += behind

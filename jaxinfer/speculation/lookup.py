"""Drafts that follow from a sequence's tokens alone, with no model to run."""

from typing import Protocol

from jaxtyping import Array, Int

NO_DRAFT = -1  # from a lookup that has no guess


class Lookup(Protocol):
    @property
    def max_drafts(self) -> int: ...

    def propose(self, history: Int[Array, "rows max_len"], lengths: Int[Array, " rows"]) -> Int[Array, "rows drafts"]:
        """The `max_drafts` tokens likely to follow each row's prompt and output. It runs under `jit`."""

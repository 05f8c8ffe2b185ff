"""What the hub and a bucket have in common: a model's files elsewhere, and a local folder that they are copied to."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol


class Remote(Protocol):
    @property
    def folder(self) -> Path:
        """Holds the files that have been fetched so far. Each of them is whole."""

    @property
    def commit(self) -> str | None:
        """None where there are no commits."""

    @property
    def cache_variable(self) -> str:
        """The environment variable that moves `folder` to another disk."""

    def sizes(self) -> Mapping[str, int]:
        """Every file on offer, by its path in the model, with the bytes that fetching it would add to the disk."""

    def fetch(self, patterns: Sequence[str], progress: bool) -> None:
        """Copy the files that match and are not in `folder` yet. The patterns are `fnmatch`'s."""

    def read(self, name: str, start: int, stop: int) -> bytes:
        """One request for some bytes of a file. It raises whatever the store's client does."""

    def check_unchanged(self, names: Sequence[str]) -> None:
        """Raise if any of these files has been replaced since it was listed."""

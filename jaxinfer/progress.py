"""Progress bars, on standard error."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def track(items: Iterable[T], total: int, description: str, show: bool) -> Iterable[T]:
    if not show:
        return items
    from rich import console, progress

    # In a notebook rich would otherwise need ipywidgets, and warn without it.
    return progress.track(items, description, total=total, console=console.Console(stderr=True, force_jupyter=False))

"""One choice's output in the order in which the model wrote it. Wire protocols are written from these.

A call's `CallArguments` follow its `CallBegun` directly, and any other event ends the call. `Finished` comes last.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallBegun:
    index: int  # counts one choice's calls from 0
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str  # a call's pieces add up to a JSON object, unless the choice ends in the middle of them


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    matched_stop: str | int | None = None  # the stop string, or the stop token's id


Event = Reasoning | Text | CallBegun | CallArguments | Finished


def merge(events: Iterable[Event]) -> list[Event]:
    """The same output, with each run of reasoning, text or arguments as one event."""
    merged: list[Event] = []
    for _, run in groupby(events, type):
        first, *rest = run
        if isinstance(first, Reasoning | Text | CallArguments):
            merged.append(replace(first, text=first.text + "".join(each.text for each in rest)))  # type: ignore[union-attr]
        else:
            merged += first, *rest
    return merged

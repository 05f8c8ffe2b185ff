"""Generation on the terminal. The model's answer goes to standard output, and everything else to standard error."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from jaxinfer.errors import InvalidRequest
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.requests import ChatRequest
from jaxinfer.text.results import Result

if TYPE_CHECKING:
    from jaxinfer.text.pipeline import Job, Pipeline


def show(job: Job) -> Result:
    """Print one choice as it is written."""
    deltas, in_reasoning = [], False
    try:
        for delta in job:
            deltas.append(delta)
            if delta.reasoning:
                _aside(delta.reasoning, end="")
                in_reasoning = True
            if delta.text and in_reasoning:
                _aside("\n")
                in_reasoning = False
            print(delta.text, end="", flush=True)
    finally:
        job.cancel()
        print(flush=True)
    if deltas[-1].finish_reason == "length":
        _aside(f"[cut off after {job.usage.completion_tokens} tokens, by --max-tokens or the end of the context]")
    return Result.join(deltas)


def converse(pipeline: Pipeline, params: SamplingParams, system: str | None) -> None:
    opening: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
    pipeline.render(ChatRequest(messages=[*opening, {"role": "user", "content": "Hi"}]))  # fails with no template
    history = opening
    for line in _typed_lines():
        if line == "/clear":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            history = [*asked, show(pipeline.chat(ChatRequest(messages=asked, params=params))).message]
        except KeyboardInterrupt:
            _aside("[stopped; this turn is forgotten]")
        except InvalidRequest as error:
            if not sys.stdin.isatty():
                raise
            _aside(f"{error} (/clear starts again)")


def _typed_lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            importlib.import_module("readline")  # gives `input` line editing and history
        _aside("/clear starts again, Ctrl-C stops a reply, and /exit or Ctrl-D leaves.")
    with suppress(EOFError):
        while (line := input("\n> " if interactive else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line


def _aside(text: str, end: str = "\n") -> None:
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end=end, file=sys.stderr, flush=True)

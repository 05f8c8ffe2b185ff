"""The one way from a chat or a prompt to its output, shared by HTTP, batch files, the command line and `LLM`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from os import PathLike
from typing import Any

from jaxinfer.engine.options import EngineOptions
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.options import TextOptions
from jaxinfer.text.requests import ChatRequest, CompletionRequest
from jaxinfer.text.results import Delta, Result, Usage


class Job:
    """Running choices (will move to job.py; it stays importable from here). Read it once, in one of four ways.

    Reading raises InvalidRequest (a grammar or bias left nothing to draw) or EngineError; the other choices are then
    cancelled. Leaving an iterator early cancels too, once it is closed; `finally: job.cancel()` is the sure way.
    """

    size: int  # number of choices
    usage: Usage  # so far; final once the job has been read
    first_token_time: float | None  # time.monotonic() when the engine delivered the first token

    def __iter__(self) -> Iterator[Delta]:
        raise NotImplementedError

    def __aiter__(self) -> AsyncIterator[Delta]:
        raise NotImplementedError

    def results(self) -> list[Result]:
        raise NotImplementedError

    async def aresults(self) -> list[Result]:
        raise NotImplementedError

    def cancel(self) -> None:
        """Thread-safe, idempotent, harmless after the end. Iteration then stops; `results` raises EngineError."""


class Pipeline:
    """Thread-safe. Every method but `close` may be slow and raise InvalidRequest: call them off the event loop."""

    engine: Any  # Engine
    defaults: SamplingParams  # flags over generation_config.json
    chat_template: str | None
    has_vision: bool

    @classmethod
    def load(
        cls,
        model: str | PathLike[str],
        options: EngineOptions | None = None,
        text_options: TextOptions | None = None,
        defaults: SamplingParams | None = None,
        progress: bool = False,
    ) -> Pipeline:
        """Fetch the model if need be and start its engine, which is not yet warmed up."""
        raise NotImplementedError

    def chat(self, request: ChatRequest) -> Job:
        raise NotImplementedError

    def complete(self, request: CompletionRequest) -> Job:
        raise NotImplementedError

    def render(self, request: ChatRequest) -> str:
        """The text that `chat` would tokenize."""
        raise NotImplementedError

    def tokenize(self, text: str, add_special: bool = False, parse_special: bool = True) -> list[int]:
        raise NotImplementedError

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Special tokens are spelled out. An unknown id is refused."""
        raise NotImplementedError

    def token_bytes(self, token: int) -> bytes:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

"""Carries the engine's updates to whoever reads them, in a thread or in an event loop.

The engine's thread only appends to a list. All the work on text is done by the reader, on as many tokens as have come.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from jaxinfer.engine.request import Update
from jaxinfer.errors import EngineError, InvalidRequest, Overloaded
from jaxinfer.text.choice import Choice, ChoiceSpec
from jaxinfer.text.pause import Pause, no_pause
from jaxinfer.text.results import Delta, PromptLogprobs, Result, Usage

if TYPE_CHECKING:
    from jaxinfer.engine.engine import Engine, Ticket

MAX_BACKLOG = 1 << 16  # tokens that a reader may fall behind by before its job is ended
_LULL = 256  # tokens that may gather before a reader who wants only results is woken

Offload = Callable[[Callable[[Pause], list[Delta]]], Awaitable[list[Delta]]]
"""Runs a slow read away from the event loop."""


async def _in_a_thread(read: Callable[[Pause], list[Delta]]) -> list[Delta]:
    return await asyncio.to_thread(read, no_pause)


class Waker:
    """Wakes an event loop once for all the jobs that one step has news for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._due: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}

    def wake(self, future: asyncio.Future[None]) -> None:
        loop = future.get_loop()
        with self._lock:
            due = self._due.setdefault(loop, [])
            due.append(future)
            if len(due) > 1:
                return
        try:
            loop.call_soon_threadsafe(self._resolve, loop)
        except RuntimeError:  # the loop has been closed
            self._collect(loop)

    def _collect(self, loop: asyncio.AbstractEventLoop) -> list[asyncio.Future[None]]:
        with self._lock:
            return self._due.pop(loop)

    def _resolve(self, loop: asyncio.AbstractEventLoop) -> None:
        for future in self._collect(loop):
            if not future.done():
                future.set_result(None)


class Job:
    """Running choices. Read it once: as deltas or as results, in a thread or in an event loop.

    Reading raises InvalidRequest (a grammar or bias left nothing to draw), Overloaded (the reader fell too far behind)
    or EngineError. That, or leaving early, cancels what is left; but Python closes an abandoned asynchronous iterator
    late, so use `finally: job.cancel()` there.
    """

    def __init__(self, engine: Engine, specs: Sequence[ChoiceSpec], waker: Waker) -> None:
        self.size = self._running = len(specs)
        self.first_token_time: float | None = None  # time.monotonic() when the engine delivered it
        self.start_time: float | None = None  # likewise, when the step that began that choice was scheduled
        self._failed = False
        self._choices = [Choice(index, spec) for index, spec in enumerate(specs)]
        self._waker = waker
        self._wake_at = 1  # unread tokens
        self._has_stops = any(choice.stops_at_text for choice in self._choices)
        self.scores_prompt = any(spec.request.score_prompt for spec in specs)
        # There is no lock for the engine's thread to wait on. It appends, and then looks for a reader to wake; a reader
        # signs up, and then looks for news. One of the two always sees the other.
        self._inbox: list[Update] = []
        self._sleepers: list[Callable[[], None]] = []  # one at most
        self._cancelled = self._aborting = False
        self.aborted: set[int] = set()  # the choices that `abort` has cut short
        self._ticket: Ticket | None = engine.submit([spec.request for spec in specs], self._receive)

    def _receive(self, update: Update) -> None:
        """On the engine's thread."""
        if self.first_token_time is None:
            self.first_token_time, self.start_time = time.monotonic(), update.start_time
        if self._cancelled:
            return
        self._inbox.append(update)
        if len(self._inbox) > MAX_BACKLOG:
            error = Overloaded(f"the reader fell {MAX_BACKLOG} tokens behind, so its request was cancelled")
            self._inbox = [Update(0, error=error)]
            self.cancel()
        elif self._sleepers and (len(self._inbox) >= self._wake_at or update.finish_reason or update.error):
            self._wake_reader()

    def _wake_reader(self) -> None:
        with contextlib.suppress(IndexError):  # the reader has seen the news by itself
            self._sleepers.pop()()

    def cancel(self) -> None:
        """Thread-safe, and harmless after the end. Iteration then stops; `results` raises EngineError."""
        self._cancelled = True
        # The ticket leads back here, and a cycle would keep the prompt and its images until a garbage collection.
        ticket, self._ticket = self._ticket, None
        if ticket and self._running:
            ticket.cancel()
        self._wake_reader()

    def abort(self) -> None:
        """Like `cancel`, but the reader sees each unfinished choice end where it is, as if at its token limit."""
        self._aborting = True
        self.cancel()

    def _must_wait(self, wake: Callable[[], None]) -> bool:
        """If there is nothing to read, arrange for `wake` to be called when there is."""
        self._sleepers[:] = [wake]
        if self._inbox or self._cancelled:
            self._sleepers.clear()
            return False
        return True

    @property
    def _open(self) -> bool:
        return bool(self._running and (self._inbox or not self._cancelled or self._aborting))

    def _read(self, pause: Pause = no_pause) -> list[Delta]:
        inbox = self._inbox
        updates = inbox[:]
        del inbox[: len(updates)]
        touched: dict[int, Choice] = {}
        if len(updates) > 1 and self.size == 1 and (only := self._choices[0]).takes_runs:
            *run, last = updates  # no other can end the choice
            only.add_run(run)
            touched, updates = {0: only}, [last]
        for update in updates:
            choice = self._choices[update.index]
            if choice.finish_reason and not isinstance(update.error, Overloaded):  # the engine ran past a stop string
                continue
            if isinstance(update.error, InvalidRequest) and getattr(choice.request.constraint, "exhausted", False):
                choice.end("stop")
                touched[update.index] = choice
                self._running -= 1
                continue
            if update.error and touched:  # deliver what came before it first
                self._inbox.insert(0, update)
                break
            if update.error:
                self._failed = True
                failure = getattr(choice.request.constraint, "failure", None)
                raise failure if failure and isinstance(update.error, InvalidRequest) else update.error
            if update.prompt_logprobs:
                pause()
            choice.add(update)
            touched[update.index] = choice
            if choice.finish_reason:
                self._running -= 1
                if not update.finish_reason and (ticket := self._ticket):
                    ticket.cancel(update.index)
        if self._aborting and not self._inbox:
            for choice in self._choices:
                if not choice.finish_reason:
                    choice.end("length")
                    touched[choice.index] = choice
                    self.aborted.add(choice.index)
            self._running = 0
        return [delta for choice in touched.values() if (delta := choice.take())]

    def __iter__(self) -> Generator[Delta]:
        news = threading.Event()
        try:
            while self._open:
                news.clear()
                if self._must_wait(news.set):
                    news.wait()
                yield from self._read()
        finally:
            self.cancel()

    async def abatches(self, offload: Offload = _in_a_thread) -> AsyncGenerator[list[Delta]]:
        """All the deltas that are ready, one for each choice at most, however long the reader stayed away."""
        loop = asyncio.get_running_loop()
        try:
            while self._open:
                if not self._inbox and self._must_wait(partial(self._waker.wake, news := loop.create_future())):
                    await news
                # A scored prompt arrives whole, and spelling out its tokens would hold up every other stream.
                if deltas := await offload(self._read) if self.scores_prompt else self._read():
                    yield deltas
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncGenerator[Delta]:
        async with contextlib.aclosing(self.abatches()) as batches:
            async for deltas in batches:
                for delta in deltas:
                    yield delta

    def results(self) -> list[Result]:
        self._wake_at = 1 if self._has_stops else _LULL
        return self._join(self)

    async def aresults(self, offload: Offload = _in_a_thread) -> list[Result]:
        self._wake_at = 1 if self._has_stops else _LULL
        return self._join([delta async for deltas in self.abatches(offload) for delta in deltas])

    def _join(self, deltas: Iterable[Delta]) -> list[Result]:
        by_choice: list[list[Delta]] = [[] for _ in self._choices]
        for delta in deltas:
            by_choice[delta.index].append(delta)
        if not all(own and own[-1].finish_reason for own in by_choice):
            raise EngineError("the request was cancelled, or has been read already")
        pairs = zip(by_choice, self._choices, strict=True)
        return [Result.join(own, choice.request.prompt, choice.prompt_logprobs) for own, choice in pairs]

    def prompt_token_ids(self, index: int) -> Sequence[int]:
        return self._choices[index].request.prompt

    def cached_tokens(self, index: int) -> int:
        return self._choices[index].cached_tokens

    def prompt_logprobs(self, index: int) -> PromptLogprobs | None:
        """If they were asked for, and a delta of that choice has been read."""
        return self._choices[index].prompt_logprobs

    @property
    def outcomes(self) -> list[str]:
        """How each choice has ended, once the job has: stop, length, abort or error."""

        def outcome(choice: Choice) -> str:
            if choice.finish_reason is None or choice.index in self.aborted:
                return "error" if self._failed else "abort"
            return "length" if choice.finish_reason == "length" else "stop"

        return list(map(outcome, self._choices))

    @property
    def longest_choice(self) -> int:
        """Its tokens."""
        return max((choice.generated for choice in self._choices), default=0)

    @property
    def usage(self) -> Usage:
        """Of what has been read so far."""
        firsts = [choice for choice in self._choices if choice.request.choice == 0]
        reasoning = [count for choice in self._choices if (count := choice.reasoning_tokens) is not None]
        return Usage(
            prompt_tokens=sum(len(choice.request.prompt) for choice in firsts),
            completion_tokens=sum(choice.generated for choice in self._choices),
            cached_tokens=sum(choice.cached_tokens for choice in firsts),
            reasoning_tokens=sum(reasoning) if reasoning else None,
            accepted_drafts=sum(choice.drafts.accepted for choice in self._choices if choice.drafts),
            rejected_drafts=sum(choice.drafts.rejected for choice in self._choices if choice.drafts),
        )

"""The engine's door, safe to use from any thread. Behind it, one thread of its own runs the loop."""

import atexit
import logging
import os
import queue
import threading
import time
from collections import abc, deque
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from jaxinfer_convert.tensor import Tensor

from jaxinfer import exiting
from jaxinfer.engine import startup, warmup
from jaxinfer.engine.adapters.library import Library
from jaxinfer.engine.adapters.slots import AdapterUse
from jaxinfer.engine.admission import check_images, check_request
from jaxinfer.engine.expert_load import LoadReader
from jaxinfer.engine.live_weights import Change, LiveWeights
from jaxinfer.engine.loop import Loop, Stats
from jaxinfer.engine.memory import NO_ROOM_TO_WAKE, explaining_out_of_memory
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.params import Params, public_params
from jaxinfer.engine.request import Image, Request, Sink, Update
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.sequence import Sequence
from jaxinfer.engine.trace import Trace
from jaxinfer.errors import EngineError, InvalidOption, Overloaded
from jaxinfer.parallel.mesh import describe
from jaxinfer.progress import track
from jaxinfer.sampling import LogitsFunction, SamplingParams, Vocabulary, prepare
from jaxinfer.sampling.schedule import TURNS, Schedule
from jaxinfer.speculation.lookup import Lookup

if TYPE_CHECKING:
    from jaxinfer.parallel.hosts import Leader

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_WAITING = 8192
ASLEEP = "the engine is asleep, and has no cache; call wake() first"
UNLOAD_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Ticket:
    _engine: "Engine"
    _sequences: list[Sequence]

    def cancel(self, index: int | None = None) -> None:
        """Stop one of the requests, or all. Their pages are free before the next step is scheduled."""
        for sequence in self._sequences if index is None else [self._sequences[index]]:
            if not sequence.done:
                self._engine._cancelled.append(sequence)


class Engine:
    def __init__(
        self,
        runner: Runner,
        prefix_cache: bool = True,
        vocabulary: Vocabulary | None = None,
        end_ids: abc.Iterable[int] = (),
        adapters: Library | None = None,
    ) -> None:
        self.adapters = adapters or Library(runner.programs.engine_config.adapters)
        experts = LoadReader(runner) if runner.programs.engine_config.model.expert_layers else None
        self._runner, self._loop = runner, Loop(runner, prefix_cache, experts)
        self._weights = LiveWeights(runner.programs)
        self._vocabulary, self._end_ids = vocabulary, frozenset(end_ids)
        self.engine_config = runner.programs.engine_config
        self.config, self.sizes = self.engine_config.model_config, self.engine_config.sizes
        self.vocab_size = self.config.vocab_size
        self.max_model_len = self.sizes.max_model_len
        self.max_num_seqs = self.sizes.max_num_seqs * len(self._loop.schedulers)
        self.failure: Exception | None = None

        self._inbox: queue.SimpleQueue[abc.Callable[[], object] | None] = queue.SimpleQueue()  # None ends the thread
        self._cancelled: deque[Sequence] = deque()  # apart from the inbox, which a task may keep waiting
        self._lock = threading.Lock()  # makes checking the next two and posting to the inbox one act
        self._refusal: EngineError | None = None
        self._logged_drafts = 0
        self._step_began: float | None = None
        self._posted = 0  # sequences still in the inbox
        self._thread = threading.Thread(target=self._serve, name="jaxinfer-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # JAX aborts if the interpreter ends under a running step

    @classmethod
    def load(
        cls,
        folder: os.PathLike[str],
        options: EngineOptions,
        *,
        vocabulary: Vocabulary | None = None,
        end_ids: abc.Iterable[int] = (),
        progress: bool = False,
        logits_fn: LogitsFunction | None = None,
        drafter: Lookup | None = None,
        leader: "Leader | None" = None,
    ) -> "Engine":
        """`end_ids` end every request that does not ignore them. With a `leader`, its followers' devices join in."""
        exiting.prepare()
        startup.configure_jax(options)
        if leader and (logits_fn or drafter):
            raise InvalidOption("the other hosts cannot be sent a logits function or a drafter")
        if leader:
            from jaxinfer.engine.lockstep import lead

            runner = lead(leader, folder, options, progress)
        elif jax.process_count() > 1:
            raise InvalidOption("this process is one of several; on many hosts, run jaxinfer serve or jaxinfer batch")
        else:
            memory = startup.open_devices(options)
            runner = startup.load_runner(Path(folder), options, memory, progress, logits_fn, drafter)
        adapters = Library(runner.programs.engine_config.adapters, options.max_cpu_loras)
        for name, path in options.adapters.items():
            adapters.load(name, path)
        return cls(runner, options.prefix_cache, vocabulary, end_ids, adapters)

    @property
    def summary(self) -> str:
        kernels = ", ".join(
            f"{operation}: {choice.backend}" for operation, choice in self.engine_config.choices.items()
        )
        cache = "an fp8 cache" if self.engine_config.kernels.fp8_cache else "a cache"
        return (
            f"{describe(self.engine_config.mesh)}, {np.dtype(self.engine_config.kernels.dtype)}, {cache} of "
            f"{self.sizes.kv_cache_tokens} tokens, a context of {self.max_model_len}; {kernels}"
        )

    @property
    def params(self) -> Params:
        return self._call(lambda: public_params(self._runner.params, self._runner.programs.lazy_params))

    @explaining_out_of_memory()
    def warm_up(self, progress: bool = False) -> None:
        """Compile every shape and run it once, so that no request has to wait."""
        self._call(partial(self._if_awake, self._runner.announce_compilation))
        warmup.Compilation.of(self._runner.programs).start().wait(progress)
        calls = warmup.rehearsals(self._runner)
        for call in track(calls, len(calls), "Warming up", progress):
            self._call(partial(self._if_awake, call))

    def submit(self, requests: abc.Sequence[Request], sink: Sink) -> Ticket:
        """Queue all of the requests or none. They are checked in the caller's thread, and count as one client's."""
        self._check_room(len(requests))
        client = object()
        return self._post([self._sequence(request, index, sink, client) for index, request in enumerate(requests)])

    def logits(
        self, token_ids: abc.Sequence[int], images: tuple[Image, ...] = (), lora: str | None = None
    ) -> np.ndarray:
        """Float32 [tokens, vocab], from the steps that serve requests."""
        logits: list[np.ndarray] = []
        self._read(token_ids, images, logits=logits, lora=lora)
        return np.concatenate(logits)

    def trace(self, token_ids: abc.Sequence[int], lora: str | None = None) -> Trace:
        chunks: list[Any] = []
        sequence = self._read(token_ids, traced=chunks, lora=lora)
        return Trace.join(token_ids, chunks, sequence.rank, self.engine_config)

    def update_params(self, tree: Any) -> None:
        """Swap the weights, once the requests under way have finished with the old ones."""
        self._change_params(self._weights.change_to(tree))

    def load_weights(self, folder: Path) -> int:
        """As `update_params`, from a checkpoint of the same model. Returns how many new sequences had to wait."""
        if self._runner.relay:
            raise InvalidOption("the other hosts cannot be sent new weights; restart the job with them")
        return self._change_params(self._weights.change_to_folder(folder))

    def canonical_tensors(self) -> dict[str, Tensor]:
        """The present weights, whatever changes them later."""
        return self._weights.canonical(self._call(lambda: jax.tree.map(lambda array: array, self._runner.params)))

    def unload_adapter(self, name: str) -> None:
        """No new request can name it. This returns when those under way have finished."""
        adapter = self.adapters.remove(name)
        while self._call(lambda: self._loop.uses(adapter)):
            time.sleep(UNLOAD_POLL_SECONDS)

    def sleep(self) -> None:
        """Free the cache and the sampler's state, once the requests under way have finished. Later ones fail."""

        def free() -> None:
            self._forget_prefixes()
            self._runner.sleep()

        self._call(free, when_idle=True)

    @explaining_out_of_memory(NO_ROOM_TO_WAKE)
    def wake(self) -> None:
        self._call(self._runner.wake)

    def flush_cache(self) -> None:
        """Forget every cached prefix. Running requests keep their pages."""
        self._call(self._forget_prefixes)

    def stats(self) -> Stats:
        stats = self._loop.stats()
        stats.waiting += self._posted
        stats.step_age = time.monotonic() - began if (began := self._step_began) else 0.0
        return stats

    def adapter_use(self) -> AdapterUse | None:
        """None if requests cannot choose an adapter."""
        layout = self.engine_config.adapters
        return self._loop.adapter_use() if layout and not layout.permanent else None

    def close(self) -> None:
        """Fail what is unfinished and free the devices' memory. During an interrupt, that may end after this does."""
        with self._lock:
            self._refusal = self._refusal or EngineError("the engine is closed")
            self._inbox.put(None)
        if exiting.wait_for(self._thread):
            atexit.unregister(self.close)

    def _change_params(self, change: Change) -> int:
        def swap() -> int:
            self._forget_prefixes()
            with explaining_out_of_memory():
                self._runner.change_params(change)
            return self._posted

        return self._call(swap, when_idle=True)

    def _if_awake(self, function: abc.Callable[[], None]) -> None:
        if self._runner.asleep:
            raise EngineError(ASLEEP)
        function()

    def _forget_prefixes(self) -> None:
        for scheduler in self._loop.schedulers:
            scheduler.cache.forget_prefixes()

    def _sequence(self, request: Request, index: int, sink: Sink, client: object) -> Sequence:
        max_tokens, params = check_request(request, self.config, self.max_model_len), request.params
        adapter = None if request.lora is None else self.adapters.get(request.lora)
        sequence = Sequence(request, max_tokens, self.sizes.page_size, index, sink, client, adapter)
        if request.images:
            sequence.indivisible = check_images(request, self.config.vision, self.sizes.max_step_tokens)
        sequence.stop_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._end_ids)
        if max_tokens:
            sequence.settings = prepare(params, request.choice, self.vocab_size, self._end_ids, self._vocabulary)
            sequence.costly = len(Schedule.of(sequence.settings).turns) > len(TURNS)
        return sequence

    def _read(
        self,
        token_ids: abc.Sequence[int],
        images: tuple[Image, ...] = (),
        logits: list | None = None,
        traced: list | None = None,
        lora: str | None = None,
    ) -> Sequence:
        """Compute every position of a prompt, so that the list given is filled."""
        done: queue.SimpleQueue[Update] = queue.SimpleQueue()
        request = Request(token_ids, SamplingParams(max_tokens=0), score_prompt=True, images=images, lora=lora)
        sequence = self._sequence(request, 0, done.put, client=object())
        sequence.positions_to_score, sequence.logits, sequence.traced = range(len(token_ids)), logits, traced
        ticket = self._post([sequence])
        try:
            if error := done.get().error:
                raise error
        finally:
            ticket.cancel()
        return sequence

    def _check_room(self, count: int) -> None:
        if self._refusal:
            raise EngineError(str(self._refusal))
        limit = MAX_WAITING if count > 1 else MAX_WAITING * 9 // 8  # so that bulk requests cannot shut a chat out
        if (waiting := self.stats().waiting) + count > limit:
            raise Overloaded(f"{waiting} sequences are waiting, and the limit is {limit}; try again shortly")

    def _post(self, sequences: list[Sequence]) -> Ticket:
        def add() -> None:
            for sequence in sequences:
                self._loop.add(sequence)
                if self._runner.asleep:  # only this thread can tell, since `sleep` may have been ahead in the inbox
                    self._loop.fail(sequence, EngineError(ASLEEP))
            with self._lock:
                self._posted -= len(sequences)

        with self._lock:
            self._check_room(len(sequences))
            self._posted += len(sequences)
            self._inbox.put(add)
        return Ticket(self, sequences)

    def _call(self, function: abc.Callable[[], T], when_idle: bool = False) -> T:
        """Run `function` on the engine's thread, between two steps."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                while when_idle and self._loop.busy and not self._refusal and not future.cancelled():
                    self._step()
                if not future.set_running_or_notify_cancel():
                    return
                if self._refusal:
                    raise EngineError(str(self._refusal))
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        with self._lock:
            self._check_room(0)
            self._inbox.put(run)
        try:
            return future.result()
        finally:
            future.cancel()  # after an interrupt, what has not begun must not happen later

    def _serve(self) -> None:
        while True:
            if self._loop.busy and not self.failure and self._inbox.empty():
                self._step()
                if not self._loop.busy:
                    self._log_drafts()
            elif task := self._inbox.get():
                self._drop_cancelled()
                task()
            else:
                break
        assert self._refusal
        self._loop.abandon(self._refusal)
        self._runner.close()

    def _log_drafts(self) -> None:
        stats = self._loop.stats()
        if stats.checked_drafts > self._logged_drafts:
            self._logged_drafts = stats.checked_drafts
            log.info("Since the start, %d of %d drafts were accepted.", stats.accepted_drafts, stats.checked_drafts)

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            self._loop.drop(self._cancelled.popleft())

    def _step(self) -> None:
        self._step_began = time.monotonic()
        try:
            self._drop_cancelled()
            with explaining_out_of_memory():
                self._loop.step()
        except Exception as error:  # the donated buffers are lost, so nothing can go on
            log.exception("A step failed, and the engine has stopped.")
            with self._lock:
                self.failure, self._refusal = error, EngineError(f"the engine has stopped: {error}")
                self._inbox.put(None)
        self._step_began = None

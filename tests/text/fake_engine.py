"""An engine without a model, for fast tests of all that surrounds one. It plays a script, within any constraint."""

import queue
import random
import threading
from types import SimpleNamespace

import numpy as np

from jaxinfer.engine.adapters.library import Library
from jaxinfer.engine.request import Logprobs, Update
from jaxinfer.errors import EngineError, InvalidRequest, Overloaded
from jaxinfer.text.model import TextModel
from jaxinfer.text.options import TextOptions
from jaxinfer.text.pipeline import Pipeline
from tests.text.tiny_tokenizer import write_tokenizer


def fake_pipeline(folder, script="Hello<|end|>", text_options=None, defaults=None, tokenizer=None, **engine_options):
    """A real Pipeline over a FakeEngine. `tokenizer` holds keywords for `write_tokenizer`, if the folder has none."""
    if not any(folder.glob("tokenizer.*")) and not (folder / "tekken.json").exists():
        write_tokenizer(folder, **(tokenizer or {}))
    model = TextModel.load(folder, text_options or TextOptions())
    return Pipeline(FakeEngine(model, script, **engine_options), model, defaults)


class FakeEngine:
    """`script` is text, a list of ids, or a function from a Request to either; it may be changed between requests.

    After the script's end come end tokens. Where a constraint forbids the script's token, a seeded random allowed one
    takes its place. An exception in a list of ids fails the request there. Clear `running` to pause the engine.
    """

    def __init__(self, model, script, max_model_len=4096, vocab_size=None, vision=None, delay=0.0, max_waiting=8192):
        self.model, self.script, self.delay, self.max_waiting = model, script, delay, max_waiting
        self.vocab_size, self.max_model_len, self.max_num_seqs = vocab_size or model.tokenizer.size, max_model_len, 256
        self.config = SimpleNamespace(
            vision=vision, lacks_tower=False, vocab_size=self.vocab_size, hidden_size=4, labels=0, generates=True
        )
        self.summary, self.params = "fake engine", {}
        self.failure, self.adapters = None, Library()
        self.requests = []  # all that were submitted
        self.live = set()  # the unfinished ones
        self.generated = self.steps = self.flushes = 0
        self.running = threading.Event()
        self.running.set()
        self._closed = threading.Event()
        self._arrivals = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def submit(self, requests, sink):
        if self._closed.is_set() or self.failure:
            raise EngineError("the engine is closed")
        if len(self.live) + len(requests) > self.max_waiting:
            raise Overloaded("the queue is full")
        for request in requests:
            if not request.prompt:
                raise InvalidRequest("the prompt is empty", "prompt")
            if len(request.prompt) >= self.max_model_len:
                raise InvalidRequest("the prompt leaves no room", "prompt", "context_length_exceeded")
        self.requests += requests
        runs = [(self._play(index, each, self._script_of(each)), index, sink) for index, each in enumerate(requests)]
        self.live.update(runs)
        self._arrivals.put(runs)
        return SimpleNamespace(
            cancel=lambda index=None: self.live.difference_update(runs if index is None else [runs[index]])
        )

    def _script_of(self, request):
        script = self.script(request) if callable(self.script) else self.script
        return self.model.tokenizer.encode(script) if isinstance(script, str) else list(script)

    def _serve(self):
        runs = []
        while not self._closed.is_set():
            while not runs or not self._arrivals.empty():
                if (arrived := self._arrivals.get()) is None:
                    return
                runs += arrived
            self.running.wait()
            self._closed.wait(self.delay)
            self.steps += 1
            for run in runs:
                if run in self.live:
                    try:
                        update = next(run[0])
                    except Exception as error:  # as in the real engine, a constraint that raises fails its request
                        update = Update(run[1], error=error)
                    if update.finish_reason or update.error:
                        self.live.discard(run)
                    run[2](update)
            runs = [run for run in runs if run in self.live]

    def _play(self, index, request, script):
        params, rng = request.params, random.Random(f"{request.params.seed} {request.choice}")
        prompt_logprobs = (
            [self._scores(token, params) for token in request.prompt[1:]] if request.score_prompt else None
        )
        room = self.max_model_len - len(request.prompt)
        limit = room if params.max_tokens is None else min(room, params.max_tokens)
        if request.pooling:
            yield Update(index, finish_reason="length", pooled=-np.ones(len(request.pooling.labels) or 4, np.float32))
        if limit == 0:
            yield Update(index, finish_reason="length", prompt_logprobs=prompt_logprobs)
        stops = {*params.stop_token_ids, *(() if params.ignore_eos else self.model.end_ids)}
        for place in range(limit):
            token = script[place] if place < len(script) else min(self.model.end_ids)
            if request.constraint and not isinstance(token, Exception):
                token = self._constrained(request.constraint, token, rng)
            if isinstance(token, Exception):
                yield Update(index, error=token)
            self.generated += 1
            finish = "stop" if token in stops else "length" if place + 1 == limit else None
            logprobs = None if params.logprobs is None else self._scores(token, params)
            yield Update(index, token, logprobs, finish, 0, None if place else prompt_logprobs)

    def _constrained(self, constraint, token, rng):
        mask = np.full(-(-self.vocab_size // 32), -1, np.int32)
        constraint.fill_mask(mask)
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")[: self.vocab_size]
        if not allowed.any():
            return InvalidRequest("no token is allowed")
        token = token if allowed[token] else int(rng.choice(np.flatnonzero(allowed)))
        constraint.advance(token)
        return token

    def _scores(self, token, params):
        """The token itself has -0.5; the ids after it have -1.5, -2.5 and so on."""
        top = tuple(((token + rank) % self.vocab_size, -0.5 - rank) for rank in range(params.logprobs or 0))
        return Logprobs(-0.5, top)

    def warm_up(self, progress=False):
        pass

    def flush_cache(self):
        self.flushes += 1

    def stats(self):
        totals = {"prompt_tokens": sum(len(each.prompt) for each in self.requests), "generated_tokens": self.generated}
        timing = {"prompt_seconds": 1.0, "decode_seconds": 1.0, "steps": self.steps, "step_rows": self.generated}
        drafts = {"checked_drafts": 0, "accepted_drafts": 0}
        gauges = {"running": len(self.live), "waiting": 0, "cache_use": 0.0}
        gauges |= {"step_age": 0.0, "page_size": 16, "pages": 256}
        totals |= {"admitted_tokens": totals["prompt_tokens"], "cached_tokens": 0, "preemptions": 0}
        return SimpleNamespace(**totals, **timing, **drafts, **gauges, expert_load=None)

    def adapter_use(self):
        return None

    def fail(self, error):
        """As when a step raises."""
        self.failure = error
        self.close()

    def close(self):
        self._closed.set()
        self.running.set()
        self._arrivals.put(None)
        self._thread.join()
        while self.live:
            _, index, sink = self.live.pop()
            sink(Update(index, error=EngineError(str(self.failure or "the engine is closed"))))

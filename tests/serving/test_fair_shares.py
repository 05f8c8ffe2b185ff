"""How long a live request waits behind others, over the real engine, in its steps."""

import threading
from contextlib import ExitStack

import pytest

from jaxinfer.engine.options import EngineOptions
from jaxinfer.text.pipeline import Pipeline
from tests.serving.servers import COMPLETIONS, PATIENCE, serving, until
from tests.serving.test_batches import line, start, wait
from tests.text.scripted import write_scripted

SLOTS = 4
ENDLESS = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}
AT_ONCE = 3  # the step that was in flight, its own, and one for a preempted sequence to leave


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = EngineOptions(dtype="float32", tp=1, max_num_seqs=SLOTS, max_step_tokens=32, page_size=16)
    pipeline = Pipeline.load(write_scripted(tmp_path_factory.mktemp("model")), options)
    with serving(pipeline, tmp_path_factory.mktemp("storage")) as client:
        yield client


@pytest.fixture
def client(server):
    yield server
    until(lambda: not server.engine.stats().running + server.engine.stats().waiting)


class StepCounter:
    """Counts the steps from a chat's submission to its token. The engine is held in a sink while it is submitted."""

    def __init__(self, client, monkeypatch):
        self._client, self._submit = client, client.engine.submit
        self._held, self._free = threading.Event(), threading.Event()
        self._free.set()
        self._marks = []
        monkeypatch.setattr(client.engine, "submit", self._submit_and_watch)

    def steps_for_a_chat(self, **fields):
        until(lambda: (stats := self._client.engine.stats()).running == SLOTS and stats.waiting)
        self._client.chat(max_tokens=1, **fields)
        submitted, answered = self._marks[-2:]
        return answered - submitted

    def _submit_and_watch(self, requests, sink):
        if requests[0].params.max_tokens > 1:
            return self._submit(requests, lambda update: (self._hold(), sink(update)))
        self._free.clear()
        try:
            assert self._held.wait(PATIENCE)
            self._mark()
            return self._submit(requests, lambda update: (self._mark(), sink(update)))
        finally:
            self._held.clear()
            self._free.set()

    def _hold(self):
        if not self._free.is_set():
            self._held.set()
            self._free.wait(PATIENCE)

    def _mark(self):
        self._marks.append(self._client.engine.stats().steps)


@pytest.fixture
def counter(client, monkeypatch):
    return StepCounter(client, monkeypatch)


@pytest.mark.parametrize("bulk", [{"prompt": list(map(str, range(256)))}, {"n": 128}], ids=["prompts", "n"])
def test_a_chat_does_not_wait_for_a_bulk_request(client, counter, bulk):
    with client.connect(COMPLETIONS, ENDLESS | bulk):
        assert counter.steps_for_a_chat() <= AT_ONCE


@pytest.mark.parametrize("n", [1, 16])
def test_a_chat_does_not_wait_for_a_batch_whatever_their_priorities(client, counter, n):
    batch = start(client, [line(str(number), **ENDLESS, n=n, priority=-100) for number in range(20)])
    try:
        assert counter.steps_for_a_chat(priority=100) <= AT_ONCE
    finally:
        client.openai.batches.cancel(batch.id)
        wait(client, batch.id)


def test_a_lower_priority_takes_a_slot_from_a_higher(client, counter):
    with ExitStack() as others:
        for _ in range(SLOTS + 2):
            others.enter_context(client.connect(COMPLETIONS, ENDLESS))
        assert counter.steps_for_a_chat(priority=-1) <= AT_ONCE


def test_a_higher_priority_waits_until_no_lower_one_does(client):
    before = client.engine.stats().generated_tokens
    with client.connect(COMPLETIONS, ENDLESS | {"n": 4 * SLOTS, "max_tokens": 30}):
        until(lambda: client.engine.stats().generated_tokens > before)
        client.chat(max_tokens=1, priority=1)
        assert client.engine.stats().generated_tokens - before > 3 * SLOTS * 30


def test_a_prefix_is_shared_only_under_equal_salts(client):
    def cached(**salt):
        usage = client.post(COMPLETIONS, prompt="s" * 40, max_tokens=1, **salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached()] == [0, 0, 0]
    assert [cached(cache_salt="a"), cached(extra_key="b"), cached()] == [32, 32, 32]

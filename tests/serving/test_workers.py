"""Slow preparation holds up nobody else, and stops when its client leaves. Gates stand in for the slow work."""

import json
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from jaxinfer_serving import workers
from jaxinfer_serving.batch import runner

from tests.serving.servers import CHAT, COMPLETIONS, HELLO, PATIENCE, serving, until
from tests.serving.test_batches import line, start, wait

SLOW = {"messages": [{"role": "user", "content": "slow"}]}


@pytest.fixture
def works(monkeypatch):
    """Every piece of work that is handed to a pool."""
    made = []

    class Recorded(workers.WorkerCall):
        def __init__(self, slow):
            super().__init__(slow)
            self.ended = False
            made.append(self)

        def run(self, function):
            try:
                return super().run(function)
            finally:
                self.ended = True

    monkeypatch.setattr(workers, "WorkerCall", Recorded)
    return made


@pytest.fixture
def gate_at(monkeypatch):
    """Makes a method wait, whenever "slow" is among its arguments, until the gate is opened."""
    gate = SimpleNamespace(entered=[], opened=threading.Event())

    def install(owner, name):
        method = getattr(owner, name)

        def gated(*arguments, **keywords):
            if "slow" in repr(arguments) or str(list(b"slow"))[1:-1] in repr(arguments):
                gate.entered.append(arguments)
                gate.opened.wait(PATIENCE)
            return method(*arguments, **keywords)

        monkeypatch.setattr(owner, name, gated)
        return gate

    yield install
    gate.opened.set()


def abandoned(works):
    return [work for work in works if work.abandoned.is_set()]


@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, SLOW), (COMPLETIONS, {"prompt": ["slow"] * 100}), ("/tokenize", {"content": "slow"})],
    ids=["chat", "prompts", "tokenize"],
)
def test_slow_requests_let_a_chat_by_and_stop_when_their_clients_leave(client, gate_at, works, path, body):
    gate = gate_at(client.service.pipeline.model.tokenizer, "encode")
    with ExitStack() as clients:
        for _ in range(40):
            clients.enter_context(client.connect(path, body))
        until(lambda: len(gate.entered) == 40)
        assert client.chat()["choices"][0]["message"]["content"] == "Hello"
    until(lambda: len(abandoned(works)) == 40)
    gate.opened.set()
    until(lambda: all(work.ended for work in works))
    assert (len(gate.entered), len(client.engine.requests)) == (40, 1)


def test_a_request_whose_client_leaves_as_it_is_submitted_is_cancelled(client, gate_at, works):
    gate = gate_at(client.engine, "submit")
    client.engine.running.clear()
    with client.connect(CHAT, SLOW):
        until(lambda: gate.entered)
    until(lambda: abandoned(works))
    gate.opened.set()
    until(lambda: client.engine.requests and not client.engine.live)


def test_large_bodies_queue_apart_and_one_whose_client_left_never_starts(client, gate_at, works, monkeypatch):
    monkeypatch.setattr(client.service.workers, "large", workers.Pool("large", 1, set()))
    gate, padding = gate_at(client.service.pipeline.model.tokenizer, "encode"), "x" * workers.LARGE_BODY_BYTES
    with client.connect(CHAT, SLOW | {"user": padding}):
        until(lambda: gate.entered)
        with client.connect(CHAT, SLOW | {"user": padding}):
            until(lambda: len(works) == 2)
            assert client.chat()["choices"][0]["finish_reason"] == "stop"
        until(lambda: abandoned(works))
        gate.opened.set()
        client.chat(user=padding)  # it comes after both in the queue
    assert len(gate.entered) == 1 and not works[1].ended


def test_slow_work_rests_while_the_other_slow_work_has_a_turn_and_quick_work_never_does(monkeypatch):
    clock, rests, slow = SimpleNamespace(now=0.0), [], set()
    monkeypatch.setattr(workers, "thread_time", lambda: clock.now)

    def rests_of(stages, nested=0):
        """Run work with stages of those lengths, while `nested` other slow works are under way."""
        work = workers.WorkerCall(slow)
        monkeypatch.setattr(work.abandoned, "wait", rests.append)

        def function(pause):
            for seconds in [1.0] if nested else stages:
                clock.now += seconds
                pause()
            return rests_of(stages, nested - 1) if nested else list(filter(None, rests))

        rests.clear()
        return work.run(function)

    assert rests_of([0.001] * 15, nested=5) == []
    assert rests_of([0.03, 5.0]) == []
    assert rests_of([0.015, 0.015, 0.001, 5.0], nested=5) == pytest.approx([5 * 0.03, 5 * 0.1])
    assert not slow


def test_batch_lines_that_are_slow_to_prepare_take_no_live_requests_thread(pipeline, tmp_path, gate_at):
    gate = gate_at(pipeline.model.tokenizer, "encode")
    with serving(pipeline, tmp_path) as client:
        batch = start(client, [line(f"slow {number}", priority=-5, cache_salt="s") for number in range(50)])
        until(lambda: len(gate.entered) >= workers.BATCH_THREADS)
        client.chat()
        assert len(gate.entered) == workers.BATCH_THREADS
        gate.opened.set()
        assert wait(client, batch.id).request_counts.completed == 50
    found = [(request.background, request.priority, request.cache_salt) for request in pipeline.engine.requests]
    assert found == [(False, 0, None), *[(True, -5, "s")] * 50]


def test_batches_leave_room_in_the_engines_queue(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "MAX_CHOICES", 32)
    engine, queued = pipeline.engine, []
    engine.max_waiting, engine.script = 64, lambda request: queued.append(len(engine.live)) or "a"
    engine.running.clear()
    with serving(pipeline, tmp_path) as client:
        lines = [line(str(number), prompt=["a", "b"], n=8) for number in range(6)]
        batches = [start(client, lines) for _ in range(3)]
        until(lambda: len(engine.live) >= 32)
        with client.http.stream("POST", CHAT, content=json.dumps({"messages": HELLO, "n": 32, "stream": True})) as live:
            assert (live.status_code, len(engine.live)) == (200, 64)
        until(lambda: len(engine.live) == 32)
        queued.clear()
        engine.running.set()
        assert [wait(client, batch.id).request_counts.completed for batch in batches] == [6] * 3
    assert max(queued) <= 16  # when a line of 16 more was submitted

import asyncio
import gc
import pickle
import threading
import weakref
from types import SimpleNamespace

import pytest

from jaxinfer.engine.request import Update
from jaxinfer.errors import EngineError, Overloaded
from jaxinfer.text import job as jobs
from jaxinfer.text.requests import CompletionRequest
from tests.text.asking import stream, tool
from tests.text.tiny_tokenizer import END


@pytest.fixture
def start(pipeline_with):
    """Starts jobs whose updates the test delivers itself, through `job.send`."""
    pipeline = pipeline_with()

    def start(**body):
        cancelled, sinks = [], []
        ticket = SimpleNamespace(cancel=lambda index=None: cancelled.append(index))
        pipeline.engine.submit = lambda _, sink: sinks.append(sink) or ticket
        job = pipeline.complete(CompletionRequest.from_wire({"prompt": "a", **body}))
        job.cancelled, job.sink = cancelled, sinks[0]
        job.send = lambda text, index=0: [job.sink(Update(index, token)) for token in text.encode()]
        job.end = lambda index=0: job.sink(Update(index, END, finish_reason="stop"))
        return job

    return start


def test_a_stop_string_cancels_its_choice_alone_and_later_tokens_are_dropped(start):
    job = start(n=2, stop="!")
    job.send("a!bc", 0), job.send("de", 1), job.end(1)
    assert [(each.text, len(each.token_ids)) for each in job.results()] == [("a", 2), ("de", 3)]
    assert (job.cancelled, job.usage.completion_tokens) == ([0], 5)


def test_a_reader_who_was_away_gets_one_delta_for_each_choice(start):
    job = start(n=2)
    for text in "abc":
        job.send(text, 0), job.send(text.upper(), 1)
    job.end(0), job.end(1)

    async def read():
        return [[delta.text for delta in deltas] async for deltas in job.abatches()]

    assert asyncio.run(read()) == [["abc", "ABC"]]


def test_a_run_of_tokens_reads_as_it_does_a_token_at_a_time(start):
    tokens = [*"naïve “x” 🙂".encode(), END, *b"\xe2\x82a\xff"]
    tokens.insert(3, END)  # skipped, in the middle of a character
    for size in (1, 2, 3, 7, len(tokens)):
        job, deltas = start(), []
        for first in range(0, len(tokens), size):
            for token in tokens[first : first + size]:
                job.sink(Update(0, token, cached_tokens=1))
            deltas += job._read()
        job.sink(Update(0, 0xC3)), job.sink(Update(0, 0xA9, finish_reason="length"))
        deltas += job._read()
        assert "".join(delta.text for delta in deltas) == "naïve “x” 🙂\ufffda\ufffdé"
        assert [token for delta in deltas for token in delta.token_ids] == [*tokens, 0xC3, 0xA9]
        assert (job.usage.completion_tokens, job.usage.cached_tokens) == (len(tokens) + 2, 1)


def test_a_job_that_was_read_is_freed_without_a_garbage_collection(pipeline_with):
    pipeline = pipeline_with()

    def submit(requests, sink):
        sink(Update(0, END, finish_reason="stop"))
        return SimpleNamespace(sink=sink)  # as a ticket's sequences hold it

    pipeline.engine.submit = submit
    gc.disable()
    try:
        job = pipeline.complete(CompletionRequest.from_wire({"prompt": "a"}))
        job.results()
        watch = weakref.ref(job)
        del job
        assert watch() is None
    finally:
        gc.enable()


def test_one_step_wakes_the_loop_once_for_all_streams(start):
    streams = [start() for _ in range(50)]

    async def read():
        loop, wakes = asyncio.get_running_loop(), []
        wake = loop.call_soon_threadsafe
        loop.call_soon_threadsafe = lambda *arguments: wakes.append(wake(*arguments))
        tasks = [asyncio.ensure_future(anext(job.abatches())) for job in streams]
        await asyncio.sleep(0)
        step = threading.Thread(target=lambda: [job.send("xy") for job in streams])
        step.start(), step.join()
        return [deltas[0].text for deltas in await asyncio.gather(*tasks)], len(wakes)

    assert asyncio.run(read()) == (["xy"] * 50, 1)


def test_text_before_a_failure_is_delivered_and_the_other_choices_are_cancelled(start):
    job = start(n=2)
    job.send("ab"), job.sink(Update(1, error=EngineError("broken")))
    deltas = iter(job)
    assert next(deltas).text == "ab"
    with pytest.raises(EngineError, match="broken"):
        next(deltas)
    assert job.cancelled == [None]


def test_leaving_the_loop_cancels(start):
    job = start()
    job.send("a")
    for _ in job:
        break
    assert job.cancelled == [None]


def test_cancelling_from_another_thread_releases_the_reader(start):
    job = start()
    threading.Timer(0.01, job.cancel).start()
    with pytest.raises(EngineError, match="cancelled"):
        job.results()


def test_cancelling_a_task_cancels_its_job_and_a_closed_loop_harms_nobody(start):
    job, orphan = start(), start()

    async def abandon():
        task = asyncio.ensure_future(job.aresults())
        news = asyncio.get_running_loop().create_future()
        orphan._must_wait(lambda: orphan._waker.wake(news))
        await asyncio.sleep(0)
        task.cancel()

    asyncio.run(abandon())
    assert job.cancelled == [None]
    orphan.end()
    assert orphan.results()[0].finish_reason == "stop"


def test_a_reader_that_stalls_is_dropped_with_its_backlog(start, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_BACKLOG", 100)
    job = start()
    job.send("a" * 1000)
    assert job.cancelled == [None] and len(job._inbox) == 1
    with pytest.raises(Overloaded, match="100 tokens behind"):
        job.results()


def test_a_stalled_reader_is_told_so_though_its_first_choice_has_ended(start, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_BACKLOG", 100)
    job = start(n=2)
    job._receive(Update(0, END, finish_reason="stop"))
    deltas = iter(job)
    assert next(deltas).finish_reason == "stop"
    for _ in range(101):
        job._receive(Update(1, ord("a")))
    with pytest.raises(Overloaded, match="100 tokens behind"):
        list(deltas)


def test_many_readers_of_both_kinds_each_get_their_own_text(pipeline_with):
    pipeline = pipeline_with(lambda request: chr(request.prompt[-1]) * 300)

    def job(letter):
        return pipeline.complete(CompletionRequest.from_wire({"prompt": letter, "max_tokens": 999}))

    async def streamed(letter):
        return "".join([delta.text async for delta in job(letter)])

    async def whole(letter):
        return (await job(letter).aresults())[0].text

    async def read():
        threaded = [asyncio.to_thread(lambda letter=letter: job(letter).results()[0].text) for letter in "ghi"]
        return await asyncio.gather(*map(streamed, "abc"), *map(whole, "def"), *threaded)

    assert asyncio.run(read()) == [letter * 300 for letter in "abcdefghi"]


def test_a_delta_with_ordered_events_is_still_a_tuple_of_eight(pipeline_with):
    script = 'Sure.<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    deltas = stream(pipeline_with(), script, tools=[tool("f")])
    (ordered,) = [delta for delta in deltas if delta.tool_calls]
    _, _, _, calls, _, _, _, _ = ordered
    assert [call.name for call in calls] == ["f"]
    assert ordered.ordered
    assert pickle.loads(pickle.dumps(ordered)).events == ordered.events


def test_an_aborted_job_gives_what_it_has_and_leaves_finished_choices_alone(pipeline_with):
    pipeline = pipeline_with()
    pipeline.engine.running.clear()
    job = pipeline.complete(CompletionRequest(prompt=["a", "b"]))
    for update in (Update(0, ord("x")), Update(1, END, finish_reason="stop")):
        job._receive(update)
    job.abort()
    assert [(each.text, each.finish_reason) for each in job.results()] == [("x", "length"), ("", "stop")]
    assert job.aborted == {0} and not pipeline.engine.live

"""The scheduler against a toy device, whose pages hold whole prefixes so that any mix-up shows."""

import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from jaxinfer.engine.loop import Loop
from jaxinfer.engine.request import Image, Request
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.engine.sequence import Sequence
from jaxinfer.engine.sizes import Sizes
from jaxinfer.sampling import SamplingParams

PAGE = 4
PARAMS = SamplingParams()


def sequence(prompt, limit=1, **request):
    return Sequence(Request(prompt, PARAMS, **request), limit, PAGE, 0, print)


def next_token(history):
    return hash(tuple(history)) % 3


class Simulation:
    """Runs a step ahead, as the engine does."""

    def __init__(self, pages=64, max_seqs=4, max_tokens=16, prefix_cache=True):
        self.scheduler = Scheduler(pages, PAGE, max_seqs, max_tokens, prefix_cache)
        self.max_tokens = max_tokens
        self.memory, self.last, self.flight = {}, {}, []
        self.computed = self.admissions = 0

    def end(self, sequence):
        sequence.done = True
        self.scheduler.remove(sequence)

    def step(self):
        chunks, admitted = self.scheduler.schedule()
        self.admissions += len(admitted)
        assert sum(end - start for _, start, end, _ in chunks) <= self.max_tokens
        assert len({chunk.sequence.slot for chunk in chunks}) == len(chunks)
        histories = [[*each.tokens, self.last.get(each.slot)][:end] for each, _, end, _ in chunks]
        for (each, start, end, _), history in zip(chunks, histories, strict=True):
            assert start < end
            self.computed += end - start
            for position in range(start, end):
                self.memory[each.pages[position // PAGE], position % PAGE] = history[: position + 1]
        drawn = []
        for (each, _, end, samples), history in zip(chunks, histories, strict=True):
            assert all(self.memory[each.pages[p // PAGE], p % PAGE] == history[: p + 1] for p in range(end))
            if samples:
                self.last[each.slot] = next_token(history)
                drawn.append((each, self.last[each.slot]))
        for each, token in self.flight:
            if not each.done:
                each.tokens.append(token)
                if len(each.tokens) - each.prompt_length == each.limit:
                    self.end(each)
        self.flight = drawn
        return chunks

    def finish(self, *sequences):
        for each in sequences:
            self.scheduler.add(each)
        for _ in range(5000):
            if not self.scheduler.running and not self.scheduler.waiting:
                return
            self.step()
        raise AssertionError("some request never ended")


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_under_random_arrivals_and_cancellations_every_request_ends_and_every_page_comes_back(prefix_cache):
    preemptions = hits = 0
    for seed in range(100):
        rng = random.Random(seed)
        pages, max_seqs = rng.randint(6, 10), rng.randint(1, 5)
        simulation = Simulation(pages, max_seqs, rng.randint(5, 20), prefix_cache)
        stems = [[rng.randrange(3) for _ in range(14)] for _ in range(3)]
        sequences, cancelled = [], set()
        for _ in range(60):
            if rng.random() < 0.4:
                sequences.append(sequence(rng.choice(stems)[: rng.randint(1, 14)], rng.randint(1, 10)))
                simulation.scheduler.add(sequences[-1])
            if (live := [each for each in sequences if not each.done]) and rng.random() < 0.1:
                cancelled.add(victim := rng.choice(live))
                simulation.end(victim)
            simulation.step()
        simulation.finish()

        for each in set(sequences) - cancelled:
            alone = list(each.request.prompt)
            for _ in range(each.limit):
                alone.append(next_token(alone))
            assert list(each.tokens) == alone
        assert simulation.scheduler.room == pages
        assert sorted(simulation.scheduler.pool.acquire(pages)[0]) == list(range(1, pages + 1))
        preemptions += simulation.admissions - sum(each.slot is not None for each in sequences)
        hits += sum(each.cached_tokens for each in sequences)
    assert preemptions > 100
    assert (hits > 0) == prefix_cache


def test_a_running_stream_gets_a_token_in_every_step_of_a_long_prefill():
    simulation, stream, long = Simulation(), sequence([1], limit=50), sequence([2] * 150)
    simulation.scheduler.add(stream)
    simulation.step()
    simulation.scheduler.add(long)
    for _ in range(10):
        assert [(chunk.sequence, chunk.end - chunk.start) for chunk in simulation.step()] == [(stream, 1), (long, 15)]


@pytest.mark.parametrize("max_tokens", [8, 200])
def test_requests_that_arrive_together_compute_their_common_prefix_once(max_tokens):
    simulation = Simulation(max_tokens=max_tokens)
    sequences = [sequence([*range(40), 100 + index]) for index in range(4)]
    simulation.finish(*sequences)
    assert simulation.computed == 40 + 4
    assert [each.cached_tokens for each in sequences] == [0, 40, 40, 40]


def test_the_least_recently_used_prefix_is_evicted_first():
    simulation = Simulation(pages=5)

    def cached(token):
        simulation.finish(each := sequence([token] * 9))
        return each.cached_tokens

    assert [cached(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 8, 0, 8, 0]


def test_an_image_is_part_of_the_key_from_its_first_page_on():
    simulation = Simulation()
    sequences = [sequence([0] * 17, images=(Image(9, np.full(3, shade)),)) for shade in (1.0, 2.0, 1.0)]
    simulation.finish(*sequences)
    assert [each.cached_tokens for each in sequences] == [0, 8, 16]


def test_the_scheduler_does_not_import_jax():
    check = "import sys, jaxinfer.engine.scheduler; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_a_rank_with_free_slots_is_used_although_another_has_more_cache():
    sizes = Sizes(4096, 4, 4096, 16, 256, 64)
    loop = Loop(SimpleNamespace(step=SimpleNamespace(sizes=sizes, mesh=SimpleNamespace(shape={"data": 2}))), True)
    for length in [2000] + [10] * 9:
        loop.add(Sequence(Request([1] * length, SamplingParams()), 1, 16, 0, print))
    assert [len(scheduler.waiting) for scheduler in loop.schedulers] == [5, 5]

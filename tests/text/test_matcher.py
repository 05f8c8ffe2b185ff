"""Constraints on several threads: each keeps its own place, and a slow one leaves the interpreter to the others."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from jaxinfer.text.grammar import matcher
from jaxinfer.text.requests import CompletionRequest
from tests.text.asking import chat_request

AMBIGUOUS = "root ::= root root | [a-z ]"  # each token costs more than the one before
NESTED = 'root ::= "(" root* ")" | [a-c]'


def constraints(pipeline, ebnf, n=1):
    specs = pipeline.builder.completion(CompletionRequest.from_wire({"prompt": "a", "ebnf": ebnf, "n": n}))
    return [spec.request.constraint for spec in specs]


def allowed(pipeline, constraint):
    mask = np.full(-(-pipeline.engine.vocab_size // 32), -1, np.int32)
    constraint.fill_mask(mask)
    return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())


@pytest.mark.parametrize("body", [{}, {"thinking_budget": 5}], ids=str)
def test_a_copy_follows_drafts_as_the_constraint_would_and_leaves_it_where_it_was(pipeline_with, body):
    pipeline = pipeline_with(reasoning="deepseek-r1")

    def fresh():
        return pipeline.builder.chat(chat_request(ebnf=NESTED, **body))[0].request.constraint

    wanted, reference, path, masks = pipeline.tokenize("a < b, so</think>(a(b))"), fresh(), [], []
    for token in wanted:
        masks.append(allowed(pipeline, reference))
        path.append(token if token in masks[-1] else min(masks[-1]))
        reference.advance(path[-1])
    assert len(set(map(frozenset, masks))) > 2

    constraint = fresh()
    for place, token in enumerate(path):
        scout = constraint.copy()
        for draft, expected in zip(path[place : place + 4], masks[place + 1 : place + 5], strict=False):
            scout.advance(draft)
            assert allowed(pipeline, scout) == expected
        assert allowed(pipeline, constraint) == masks[place]
        constraint.advance(token)


@contextmanager
def counting_turns():
    """A list that grows only when this thread gives up the interpreter lock by itself."""
    turns, stop, interval = [], threading.Event(), sys.getswitchinterval()

    def count():
        while not stop.wait(1e-5):
            turns.append(None)

    sys.setswitchinterval(1000)
    counter = threading.Thread(target=count)
    counter.start()
    try:
        yield turns
    finally:
        stop.set()
        counter.join()
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("slow_seconds", [-1, 1000])
def test_choices_of_one_grammar_keep_their_own_places_on_several_threads(pipeline_with, monkeypatch, slow_seconds):
    monkeypatch.setattr(matcher, "SLOW_MASK_SECONDS", slow_seconds)
    pipeline = pipeline_with()

    def nest(depth, constraint):
        for place, token in enumerate(b"(" * depth + b"ab" + b")" * depth):
            assert allowed(pipeline, constraint) == set(b"()abc" if place else b"(abc")
            constraint.advance(token)
        return allowed(pipeline, constraint)

    with ThreadPoolExecutor(4) as pool:
        ends = list(pool.map(nest, range(20, 28), constraints(pipeline, NESTED, n=8)))
    assert ends == [pipeline.model.end_ids] * 8


@pytest.mark.parametrize("call", ["fill_mask", "advance"])
def test_other_threads_run_during_a_slow_grammars_calls(pipeline_with, monkeypatch, call):
    monkeypatch.setattr(matcher, "SLOW_MASK_SECONDS", -1)
    pipeline = pipeline_with()
    (constraint,) = constraints(pipeline, AMBIGUOUS)
    mask = np.full(-(-pipeline.engine.vocab_size // 32), -1, np.int32)

    def gave_a_turn(turns):
        before = len(turns)
        constraint.fill_mask(mask)
        between = len(turns)
        constraint.advance(ord("a"))
        return between > before if call == "fill_mask" else len(turns) > between

    with counting_turns() as turns:
        assert any(gave_a_turn(turns) for _ in range(500))

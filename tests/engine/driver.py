"""Small engines, and a way to run requests on them to the end."""

import queue
from contextlib import closing, contextmanager

import jax

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.request import Request
from jaxinfer.sampling import SamplingParams
from tests.reference import tiny

SMALL = {"dtype": "float32", "tp": 1, "max_num_seqs": 8, "max_step_tokens": 8, "max_model_len": 64}


def load(name="granitemoe", logits_fn=None, drafter=None, **options):
    options = EngineOptions(**SMALL | options)
    return closing(Engine.load(tiny.checkpoint(name), options, logits_fn=logits_fn, drafter=drafter))


def greedy(prompt, max_tokens=12, score_prompt=False, **params):
    return Request(prompt, SamplingParams(temperature=0, max_tokens=max_tokens, **params), score_prompt=score_prompt)


def run(engine, *requests):
    """Each request's updates."""
    news, updates = queue.SimpleQueue(), [[] for _ in requests]
    engine.submit(requests, news.put)
    while not all(each and (each[-1].finish_reason or each[-1].error) for each in updates):
        update = news.get(timeout=900)
        updates[update.index].append(update)
    return updates


def tokens(updates):
    assert updates[-1].error is None
    return [update.token for update in updates]


@contextmanager
def compilations():
    """Lists what is compiled, or fetched from the compilation cache, within the block."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)

"""Run a checkpoint through the engine, as requests do."""

import queue
from contextlib import closing

import numpy as np

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.request import Request
from jaxinfer.sampling import SamplingParams

TOLERANCE = 2e-3


def load(folder, ep=1, tp=1, step=8, **options):
    """Steps of 8 tokens keep the compilations few, and make most of a prompt attend to the cache."""
    sizes = {"ep": ep, "tp": tp, "dp": 1, "max_num_seqs": 1, "max_step_tokens": step, "max_model_len": 64}
    return closing(Engine.load(folder, EngineOptions(**{"dtype": "float32"} | sizes | options)))


def score(engine, prompt, images=()):
    """The logprob of each token but the first."""
    updates = queue.SimpleQueue()
    engine.submit(
        [Request(prompt, SamplingParams(max_tokens=0, logprobs=0), images=images, score_prompt=True)], updates.put
    )
    update = updates.get(timeout=600)
    assert update.error is None
    return np.array([each.logprob for each in update.prompt_logprobs])


def assert_matches(folder, expected, ep=1, tp=1, **options):
    """Every logit, in chunked prefill and then in steps of one token, which are decode. No sampler is compiled."""
    known = len(expected.prompt)
    for step in (8, 1):
        with load(folder, ep, tp, step, **options) as engine:
            logits = engine.logits(expected.prompt + expected.continuation)
        np.testing.assert_allclose(logits[:known], expected.logits, atol=TOLERANCE, rtol=0)
        assert logits[known - 1 : -1].argmax(axis=1).tolist() == expected.continuation

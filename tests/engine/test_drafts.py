"""Steps that yield several tokens. The drafter replays known outputs and errs on purpose; no token may change."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.engine.request import Request
from jaxinfer.sampling import SamplingParams
from tests.engine.driver import compilations, greedy, load, run, tokens
from tests.reference import tiny
from tests.sampling.test_in_engine import STATEFUL

MODEL, DRAFTS, LENGTH = "gemma3", 3, 64  # it has windowed layers and full ones
EXPECTED = tiny.expected(MODEL)
SIZES = {"page_size": 4, "max_num_seqs": 4, "max_step_tokens": 32, "kv_cache_tokens": 64}


class OddTokens:
    def fill_mask(self, mask):
        mask &= np.uint32(0xAAAAAAAA).view(np.int32)

    def advance(self, token):
        assert token % 2

    def copy(self):
        return self


SEEDED = [
    Request(EXPECTED.prompt[seed:][:5], SamplingParams(seed=seed, max_tokens=40, logprobs=2, **fields))
    for seed, fields in enumerate([*STATEFUL, {"presence_penalty": 1, "min_tokens": 9, "logit_bias": {7: 2}}], 1)
]
REQUESTS = [*SEEDED, replace(greedy(EXPECTED.prompt[9:14], 20, logprobs=2), constraint=OddTokens())]


class Replay:
    """Follows the script that starts as the history does. It is wrong about every position that `period` divides."""

    max_drafts = DRAFTS

    def __init__(self, scripts, period):
        self.scripts = np.array([np.pad(script, (0, LENGTH + DRAFTS - len(script))) for script in scripts], np.int32)
        self.period = period

    def propose(self, history, lengths):
        script = jnp.argmax((history[:, None, :4] == self.scripts[:, :4]).all(-1), axis=1)
        positions = lengths[:, None] + jnp.arange(DRAFTS)
        return jnp.asarray(self.scripts)[script[:, None], positions] + 1000 * (positions % self.period == 0)


@pytest.fixture(scope="module")
def plain():
    with load(MODEL, **SIZES) as engine:
        return [run(engine, request)[0] for request in REQUESTS]


def drafting(plain, **options):
    scripts = [[*request.prompt, *tokens(updates)] for request, updates in zip(REQUESTS, plain, strict=True)]
    return load(MODEL, drafter=Replay([EXPECTED.prompt + EXPECTED.continuation, *scripts], 7), **SIZES | options)


def counting(engine, *requests):
    before = engine.stats()
    results = run(engine, *requests)
    engine.params  # noqa: B018  (waits until the engine has counted its last step)
    return results, engine.stats().steps - before.steps, engine.stats().prompt_tokens - before.prompt_tokens


def assert_same(results, plain):
    assert [tokens(updates) for updates in results] == [tokens(updates) for updates in plain]
    logprobs = [[update.logprobs.logprob for updates in each for update in updates] for each in (results, plain)]
    np.testing.assert_allclose(*logprobs, atol=1e-4)


def test_drafts_change_no_token_and_save_steps(plain):
    with drafting(plain) as engine:
        [updates] = run(engine, greedy(EXPECTED.prompt))
        assert tokens(updates) == EXPECTED.continuation

        # After the prompt's step, tokens 6 to 44 come as [6 7], then [8 9 10 11] [12 13 14] in turn up to 42, and the
        # last two. The host, a step ahead, may launch one step more than it needed.
        [updates], steps, _ = counting(engine, SEEDED[0])
        assert_same([updates], plain[:1])
        assert 1 + 1 + 10 + 1 <= steps <= 1 + 1 + 10 + 2

        results, _, prompt_tokens = counting(engine, *REQUESTS)
        assert_same(results, plain)
        assert prompt_tokens > sum(len(request.prompt) for request in REQUESTS)  # so some were preempted

        for cut in range(2, 8):  # in the middle of the drafts, and at each end
            stop = EXPECTED.continuation[cut]
            stopped, short = run(engine, greedy(EXPECTED.prompt, stop_token_ids=[stop]), greedy(EXPECTED.prompt, cut))
            assert tokens(stopped) == EXPECTED.continuation[: EXPECTED.continuation.index(stop) + 1]
            assert tokens(short) == EXPECTED.continuation[:cut]
            for generated, update in enumerate(stopped):  # a stop string may end the output at any of them
                assert update.drafts is None or update.drafts.accepted <= generated
        assert engine.stats().cache_use == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"dp": 2, "tp": 2}, *(pytest.param({"kernels": name}, marks=pytest.mark.exhaustive) for name in ("gpu", "tpu"))],
    ids=str,
)
def test_drafts_work_on_a_mesh_and_with_the_tuned_kernels_and_compile_nothing_after_warm_up(plain, options):
    with drafting(plain, **options) as engine:
        engine.warm_up()
        with compilations() as seen:
            assert_same(run(engine, *REQUESTS), plain)
        assert seen == []

"""The published cases, most of them llama.cpp's own. They are kept outside the repository."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxinfer import sampling
from jaxinfer.errors import InvalidRequest
from tests.sampling.batch import Batch
from tests.sampling.naive import softmax

PATH = Path(__file__).parents[3] / "shared" / "vectors" / "sampling.json"
if not PATH.exists():
    pytest.skip(f"{PATH} is absent", allow_module_level=True)
VECTORS = json.loads(PATH.read_text())


def cases(*groups):
    return pytest.mark.parametrize("case", [c for group in groups for c in VECTORS[group]], ids=lambda c: c["name"])


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(values, np.float64)).astype(np.float32)


def through_the_chain(case, logits):
    batch = Batch()
    extras = {"end_ids": case.get("end_ids", ()), "breakers": case.get("breaker_sequences", ())}
    batch.admit(3, case["params"], case.get("prompt", ()), **extras)
    for token in case.get("output", ()):
        batch.force([3], [token])
    for token in case.get("drawn", [0]):
        (final,), (before,) = batch.final_logits([3], logits, coins=[case.get("xtc_u", 0.5)])
        yield final[: len(logits)]
        batch.force([3], [token], log([softmax(before)[token]]))


def through_mirostat_1(case, logits):
    """Its formula holds the size of the vocabulary, so these rows cannot be widened to the batch's."""
    params = sampling.SamplingParams(**case["params"])
    mu = np.float32(2 * params.mirostat_tau)
    for token in case["drawn"]:
        final = np.asarray(jax.jit(sampling.mirostat_1)(logits / params.temperature, mu))
        yield final
        mu = np.float32(
            sampling.mirostat_update(mu, log(softmax(final))[token], params.mirostat_tau, params.mirostat_eta)
        )


def through_the_stage_alone(case, logits):
    with pytest.raises(InvalidRequest):
        sampling.SamplingParams(**case["params"])
    ((name, value),) = case["params"].items()
    yield np.asarray(jax.jit(getattr(sampling, name))(logits, value))


@cases("cases", "extra_cases")
def test_distribution_matches_the_published_one(case):
    logits = np.float32(case["logits"]) if "logits" in case else log(case["probs"])
    run = through_mirostat_1 if case["params"].get("mirostat") == 1 else through_the_chain
    run = through_the_stage_alone if case.get("out_of_range") else run
    actual = [softmax(final) for final in run(case, logits)]
    np.testing.assert_allclose(actual, np.atleast_2d(case["expected"]), rtol=0, atol=VECTORS["tolerance"])


@cases("ramp_cases")
def test_exactly_the_published_ids_survive(case):
    ids = np.arange(case["vocab_size"])
    (final,) = through_the_chain(case, log(ids))
    np.testing.assert_array_equal(np.flatnonzero(final > -np.inf), ids[case["first_kept_id"] :])
    weights = np.where(ids >= case["first_kept_id"], ids, 0)
    np.testing.assert_allclose(softmax(final), weights / weights.sum(), rtol=1e-5)

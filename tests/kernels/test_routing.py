"""Every routing back end against a loop over tokens. The Pallas kernel runs under the interpreter."""

from functools import partial

import numpy as np
import pytest
from scipy.special import expit, softmax

from jaxinfer.kernels.routing import gpu, xla
from jaxinfer.kernels.routing.spec import RoutingSpec
from tests.kernels.interpreters import jit, stand_in

pytestmark = [
    pytest.mark.usefixtures("interpreted"),
    pytest.mark.parametrize("backend", [xla, gpu], ids=["xla", "gpu"]),
]
CASES = {  # experts, whether they have a selection bias, and the rest
    "softmax": (60, False, RoutingSpec(top_k=3)),
    "every_expert": (3, False, RoutingSpec(top_k=3, renormalise=False, scale=16)),
    "groups_of_20": (120, False, RoutingSpec(top_k=6, groups=6, top_groups=3, renormalise=False)),
    "sigmoid_with_bias_and_groups": (
        32,
        True,
        RoutingSpec(top_k=4, scoring="sigmoid", groups=4, top_groups=2, group_top_k=2, renormalise_eps=0.1, scale=2.5),
    ),
}


def best(values, count):
    return np.argsort(-values, kind="stable")[:count]


def naive(logits, bias, spec):
    scores = expit(logits) if spec.scoring == "sigmoid" else softmax(logits)
    merit = (scores + bias).reshape(spec.groups, -1)
    groups = best(np.array([group[best(group, spec.group_top_k)].sum() for group in merit]), spec.top_groups)
    merit[np.setdiff1d(np.arange(spec.groups), groups)] = -np.inf
    chosen = best(merit.ravel(), spec.top_k)
    total = scores[chosen].sum() + spec.renormalise_eps if spec.renormalise else 1
    return chosen, scores[chosen] / total * spec.scale


@pytest.mark.parametrize(("experts", "biased", "spec"), CASES.values(), ids=CASES)
def test_equals_a_naive_loop_with_ties_nans_and_padding(backend, experts, biased, spec):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (11, experts)).astype(np.float32)
    logits[0], logits[1], logits[-2:] = 0, logits[1].round(), np.nan
    bias = rng.normal(-1, 0.1, experts).astype(np.float32) if biased else None  # below what a padded expert has
    route = jit(partial(backend.route, spec=spec, hardware=stand_in(backend)))
    chosen, gates = route(logits, bias, np.arange(11) < 10)

    for token, row in enumerate(logits[:-2].astype(np.float64)):
        expected_chosen, expected_gates = naive(row, bias if biased else 0, spec)
        np.testing.assert_array_equal(chosen[token], expected_chosen)
        np.testing.assert_allclose(gates[token], expected_gates, rtol=1e-5)
    assert len(set(chosen[-2].tolist()) & set(range(experts))) == spec.top_k  # a kernel relies on their differing
    assert not np.isfinite(gates[-2]).any()
    assert (chosen[-1] == -1).all()

"""Data ranks that share one copy of the experts, through the engine."""

from collections import Counter

import jax
import numpy as np
import pytest

from jaxinfer.engine.config import EngineConfig, weight_bytes
from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption
from jaxinfer.layers import dispatch
from jaxinfer.models import abstract_weights, decoder, read_config
from tests.engine.driver import greedy, run, tokens
from tests.layers.ragged import RaggedStandIn
from tests.models.engines import TOLERANCE, load
from tests.models.params import build, lazy_params
from tests.reference import tiny
from tests.reference.tiny_quantized import checkpoint

EXPECTED = tiny.expected("granitemoe")


@pytest.fixture(scope="module")
def engine():
    with load(tiny.checkpoint("granitemoe"), ep=2, dp=2, dp_attention=True, prefix_cache=False) as engine:
        yield engine


def test_both_ranks_give_transformers_tokens_and_the_metrics_count_just_those(engine):
    """The second request is the shorter, so its rank is idle for the last steps."""
    prompt, continuation = EXPECTED.prompt, EXPECTED.continuation
    before = engine.stats().expert_load
    first, second = run(engine, greedy(prompt, 12), greedy(prompt + continuation[:2], 3))
    after = engine.stats().expert_load
    assert (tokens(first), tokens(second)) == (continuation[:12], continuation[2:5])

    traces = [engine.trace(prompt + continuation[:computed]) for computed in (11, 4)]
    for layer in (0, 1):
        chosen = Counter(expert for trace in traces for expert in trace.experts[layer].ravel().tolist())
        by_expert = [chosen[expert] for expert in range(8)]
        by_device = [by_expert[2 * device] + by_expert[2 * device + 1] for device in range(4)]
        assert (after.experts[layer] - before.experts[layer]).tolist() == by_expert
        assert (after.devices[layer] - before.devices[layer]).tolist() == by_device
        assert sum(trace.expert_load[layer] for trace in traces).tolist() == by_expert
        assert sum(trace.device_load[layer] for trace in traces).tolist() == by_device


def test_params_keep_their_paths_and_shapes_and_can_be_swapped(engine):
    original, edited = engine.params, engine.params
    without = lazy_params(build(tiny.checkpoint("granitemoe"), ep=2))
    assert [leaf.shape for leaf in jax.tree.leaves(original)] == [lazy.shape for lazy in without.values()]
    down = original["layers"][1]["mlp"]["experts"]["down"]
    assert [shard.index[0] for shard in down.addressable_shards] == [slice(n, n + 2) for n in (0, 2, 4, 6)]

    edited["layers"][1]["mlp"]["experts"]["down"] = np.array(down) * (np.arange(8) != 7)[:, None, None]
    engine.update_params(edited)
    moved = np.abs(engine.logits(EXPECTED.prompt) - EXPECTED.logits).max(axis=1) > TOLERANCE
    engine.update_params(original)
    assert moved.any() and moved.tolist() == (engine.trace(EXPECTED.prompt).experts[1] == 7).any(axis=1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernels", "tp", "ragged"),
    [
        ("gpt_oss", "gpu", 2, True),  # biases
        ("gemma4_moe", "xla", 2, False),  # experts beside an MLP
        ("llama4", "xla", 1, True),  # gates that scale the input, and a shared expert
        ("mxfp4", "tpu", 1, False),
    ],
)
def test_each_kind_of_experts_matches_transformers_in_several_rounds(name, kernels, tp, ragged, monkeypatch):
    collective = RaggedStandIn(monkeypatch)
    monkeypatch.setattr(decoder, "has_ragged_all_to_all", lambda *_: ragged)
    monkeypatch.setattr(dispatch, "LEAST_SAVING", 0)
    monkeypatch.setattr(dispatch, "ROWS_AT_ONCE", 48)
    folder, expected = checkpoint(name) if name == "mxfp4" else tiny.checkpoint(name), tiny.expected(name)
    with load(folder, tp=tp, step=64, dp=2, dp_attention=True, kernels=kernels) as engine:
        np.testing.assert_allclose(engine.logits(expected.prompt), expected.logits, atol=TOLERANCE, rtol=0)
    assert bool(collective.sent_rows) == ragged and not any(collective.faults)


def resolve(name, **options):
    config = read_config(tiny.checkpoint(name))
    return EngineConfig.resolve(config, abstract_weights(config), EngineOptions(**options), jax.devices())


def test_an_mtp_heads_experts_are_spread_too():
    copied, spread = (resolve("deepseek_v3", dp=4, dp_attention=flag, speculate="mtp") for flag in (False, True))
    experts = weight_bytes(copied.drafter.layers[0].mlp.experts, copied.mesh)
    assert weight_bytes(copied.drafter, copied.mesh) - weight_bytes(spread.drafter, spread.mesh) == experts * 3 // 4


@pytest.mark.parametrize(
    ("name", "mesh", "message"),
    [
        ("llama", {"dp": 2}, "dp_attention spreads experts, and this model has none"),
        ("granitemoe", {"dp": 3, "ep": 1}, "dp=3 × ep=1 does not divide 8 experts; use 1, 2, 4 or 8"),
        ("granitemoe", {"dp": 1, "ep": 2}, "set dp to 2 or more"),
    ],
)
def test_a_mesh_that_cannot_share_the_experts_is_refused(name, mesh, message):
    with pytest.raises(InvalidOption, match=message):
        resolve(name, dp_attention=True, **mesh)

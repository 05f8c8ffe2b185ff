"""Each way for tokens to reach their experts, against a dense sum. `vmap` stands in for the mesh."""

from types import SimpleNamespace
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.routing.spec import Routing
from jaxinfer.layers import dispatch
from jaxinfer.layers.dispatch import GatherScatter, InPlace, RaggedAllToAll, choose_dispatcher, has_ragged_all_to_all
from jaxinfer.layers.sharding import Shards
from jaxinfer.parallel.mesh import DATA, EXPERT
from tests.layers.ragged import RaggedStandIn

EXPERTS, TOKENS, K, WIDTH = 24, 7, 3, 5


def routings(rng, ranks):
    even = rng.random((ranks, TOKENS, EXPERTS)).argsort()[..., :K].astype(np.int32)
    live = np.arange(TOKENS) < rng.integers(1, TOKENS, (ranks, 1))
    live[0] = False
    yield even
    yield np.where(live[..., None], even, -1)  # with padding, and an idle rank
    yield np.broadcast_to(np.int32([23, 22, 21]), even.shape)  # all on one device
    yield np.broadcast_to(np.int32([0, 23, 8]), even.shape)  # all on the same few
    yield np.full_like(even, -1)


@pytest.mark.parametrize(
    ("form", "ranks", "ep", "at_once", "dtype"),
    [
        ("gather", 2, 2, 4096, jnp.bfloat16),
        ("gather", 4, 1, 8, jnp.float32),
        ("ragged", 2, 1, 4096, jnp.float32),
        ("ragged", 4, 2, 8, jnp.bfloat16),
        ("ragged without skipping", 3, 2, 8, jnp.float32),
    ],
)
def test_every_token_gets_all_its_experts_however_uneven_the_routing(form, ranks, ep, at_once, dtype, monkeypatch):
    """All numbers are small integers, so that every sum is exact."""
    monkeypatch.setattr(dispatch, "ROWS_AT_ONCE", at_once)
    rng, collective = np.random.default_rng(0), RaggedStandIn(monkeypatch)
    shards, local = Shards(ep, 1, ranks), EXPERTS // (ranks * ep)
    dispatcher = GatherScatter(shards, local) if form == "gather" else RaggedAllToAll(shards, local, form == "ragged")
    weights = rng.integers(-2, 3, (EXPERTS, WIDTH, WIDTH)).astype(np.float32)
    x = rng.integers(-2, 3, (ranks, TOKENS, WIDTH)).astype(dtype)
    gates = rng.integers(1, 4, (ranks, TOKENS, K)).astype(np.float32)

    def on_a_device(own, x, routing):
        def experts(rows, routing):
            outputs = jnp.einsum("rkoi,ri,rk->rko", own[routing.chosen], rows, routing.gates)
            is_local = (routing.chosen >= 0) & (routing.chosen < local)
            return jnp.where(is_local[..., None], outputs, 0).sum(axis=1).astype(dtype)

        return dispatcher(experts, x, routing)

    on_all = jax.jit(jax.vmap(jax.vmap(on_a_device, (0, None, None), axis_name=EXPERT), axis_name=DATA))
    for chosen in routings(rng, ranks):
        collective.sent_rows.clear()
        terms = on_all(weights.reshape(ranks, ep, local, WIDTH, WIDTH), x, Routing(chosen, gates))
        dense = np.einsum("rtkoi,rti,rtk->rto", weights[chosen], x.astype(np.float32), gates * (chosen >= 0))
        np.testing.assert_array_equal(np.float32(terms).sum(axis=1), dense)
        jax.effects_barrier()
        visits = sum(len({expert // local for expert in token if expert >= 0}) for token in chosen.reshape(-1, K))
        assert sum(collective.sent_rows) == (0 if form == "gather" else 2 * visits) and not any(collective.faults)


def test_tokens_are_gathered_unless_sending_fewer_saves_enough():
    def form(tokens, ranks=16, ep=4, ragged=True):
        shards = Shards(ep, 1, ranks, ragged)
        return type(choose_dispatcher(shards, Hardware("tpu"), 256 // (ranks * ep), 8, tokens * 7168 * 2))

    assert form(2048, ranks=1) is InPlace
    assert form(1) is form(2048, ragged=False) is form(2048, ranks=2, ep=1) is GatherScatter
    assert form(16) is form(2048) is RaggedAllToAll


@pytest.mark.parametrize(
    ("hardware", "count", "processes", "slices", "expected"),
    [
        (Hardware("cpu"), 4, 1, 1, False),
        (Hardware.interpreted("tpu"), 4, 1, 1, False),
        (Hardware("tpu", "TPU v6 lite"), 64, 16, 1, True),
        (Hardware("tpu", "TPU v6 lite"), 64, 16, 2, False),
        (Hardware("tpu", "TPU v3"), 8, 1, 1, False),
        (Hardware("gpu", "NVIDIA H200"), 8, 1, 1, True),
        (Hardware("gpu", "NVIDIA H200"), 8, 8, 1, False),
        (Hardware("gpu", "NVIDIA H200"), 16, 2, 1, False),
        (Hardware("gpu", "NVIDIA GeForce RTX 4090"), 2, 1, 1, False),
    ],
)
def test_the_ragged_collective_is_used_only_where_xla_can_run_it(hardware, count, processes, slices, expected):
    devices = [SimpleNamespace(process_index=n % processes, slice_index=n % slices) for n in range(count)]
    assert has_ragged_all_to_all(Mock(Mesh, devices=np.array(devices)), hardware) == expected

"""The bytes of collectives, against the arithmetic of a ring."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh

from jaxinfer.parallel.mesh import DATA, MODEL
from jaxinfer.plan import targets
from jaxinfer.plan.traffic import collectives_of

MESH, SIZE = AbstractMesh((4, 4, 1), (DATA, *MODEL)), 4 * 1024  # on two hosts of 8 GPUs, each has two ranks


@pytest.mark.parametrize(
    ("body", "kind", "sent", "crossing"),
    [
        (lambda x: lax.psum(x, MODEL), "all-reduce", 2 * SIZE * 3 / 4, 0),
        (lambda x: lax.psum(x, (DATA, *MODEL)), "all-reduce", 2 * SIZE * 15 / 16, SIZE / 8),
        (lambda x: lax.all_gather(x, DATA), "all-gather", 3 * SIZE, SIZE),
        (lambda x: lax.psum_scatter(x, DATA, tiled=True), "reduce-scatter", SIZE * 3 / 4, SIZE / 4),
        (lambda x: lax.all_to_all(x, DATA, 0, 0, tiled=True), "all-to-all", SIZE * 3 / 4, SIZE / 2),
    ],
)
def test_a_collective_takes_as_long_as_its_slowest_link(body, kind, sent, crossing):
    def with_one_device(x):
        return body(lax.psum(x, MODEL[1]))

    sharded = jax.shard_map(with_one_device, mesh=MESH, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    [found] = collectives_of(jax.make_jaxpr(jax.jit(sharded))(jnp.zeros(1024)).jaxpr, MESH.shape)
    assert (found.kind, found.sent) == (kind, sent)
    assert found.seconds(targets.parse("h200x16")) == pytest.approx(max(sent / 450e9, crossing / 50e9))
    assert found.seconds(targets.parse("v6e-16")) == pytest.approx(sent / 400e9)

"""The tuner may give the GPU kernels any mix of their candidates, and each mix must give the right numbers."""

import random
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.kernels.attention import gpu as gpu_attention
from jaxinfer.kernels.experts import gpu as gpu_experts
from jaxinfer.kernels.experts.gpu_sort import sort_into_tiles
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.matmul import gpu as gpu_matmul
from jaxinfer.kernels.tiles import TileTable
from tests.kernels import test_attention, test_experts
from tests.kernels.interpreters import jit
from tests.kernels.packing import FORMS

pytestmark = pytest.mark.usefixtures("interpreted")


@dataclass(frozen=True)
class RandomTable(TileTable):
    seed: int = 0

    def choose(self, kernel, shape, default, candidates):
        rng = random.Random(f"{self.seed} {kernel} {shape}")
        return default._replace(**{name: rng.choice(values) for name, values in candidates.items()})


def card(tiles):
    return Hardware("gpu", interpret=True, tiles=tiles)


def tile_randomly(monkeypatch, tests, seed):
    monkeypatch.setattr(tests, "stand_in", lambda *_: card(RandomTable(seed=seed)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("seed", "name"), list(enumerate(test_attention.CASES)))
def test_paged_attention(monkeypatch, seed, name):
    tile_randomly(monkeypatch, test_attention, seed)
    case = test_attention.CASES[name]
    test_attention.Bench(gpu_attention, case).check(case.steps[0])


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "name"), list(enumerate(test_experts.CASES)))
def test_expert_mlps(monkeypatch, seed, name):
    tile_randomly(monkeypatch, test_experts, seed)
    check = test_experts.test_equals_a_naive_loop_and_ignores_unchosen_experts_and_padding
    check(gpu_experts, test_experts.CASES[name])


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize(("seed", "form"), list(enumerate(FORMS)))
def test_packed_matmuls_in_bfloat16(seed, form, tokens):
    rng = np.random.default_rng(0)
    weight, floats = FORMS[form].random((70, 650), rng, turned=False)
    x = rng.standard_normal((tokens, 650)).astype(jnp.bfloat16)
    out = jit(partial(gpu_matmul.dense, dtype=jnp.float32, hardware=card(RandomTable(seed=seed))))(x, weight)
    np.testing.assert_allclose(out, x.astype(float) @ floats.T, atol=2e-2, rtol=0)


@pytest.mark.parametrize(("tokens", "by"), [(1, "pallas"), (1, "xla"), (20, "pallas")])
def test_both_ways_to_multiply_by_floats_equal_numpy(tokens, by):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((rows, 1100)).astype(jnp.bfloat16) for rows in (tokens, 40))
    tiles = TileTable({f"dense_method tokens={tokens} outputs=40 inputs=1100": {"by": by}})
    traced = jit(partial(gpu_matmul.dense, dtype=jnp.float32, hardware=card(tiles))).trace(x, weight)
    assert ("pallas_call" in str(traced.jaxpr)) == (by == "pallas")
    expected = x.astype(float) @ weight.astype(float).T
    np.testing.assert_allclose(traced.lower().compile()(x, weight), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("assignments", "experts"), [(12, 20), (300, 7)], ids=["few", "many"])
def test_the_sorts_tiles_hold_each_local_assignment_once_with_its_expert(assignments, experts):
    rng, height = np.random.default_rng(0), 8
    tiles = TileTable({f"sort_assignments assignments={assignments} experts={experts}": {"chunk": 128}})
    sort = jit(partial(sort_into_tiles, experts=experts, height=height, hardware=card(tiles)))
    everywhere = rng.integers(-2, experts + 2, assignments)
    for chosen in (everywhere, np.arange(assignments) % experts, 0 * everywhere, 0 * everywhere + experts - 1):
        order, found = sort(chosen.astype(np.int32))
        listed = [
            (group, np.asarray(order)[place])
            for group, first, end in np.transpose(found)
            for place in range(first, min(first + height, end))
        ]
        assert listed == sorted((expert, at) for at, expert in enumerate(chosen) if 0 <= expert < experts)

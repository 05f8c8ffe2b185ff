"""What the logits of a whole model do not show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxinfer.kernels import Kernels
from jaxinfer.layers.batch import PageTable, Spans
from jaxinfer.layers.vision.patches import cut
from tests.models.params import build, loaded
from tests.reference import tiny


def test_vision_gives_the_embeddings_of_transformers():
    expected = tiny.expected_with_image()
    vision = loaded(build(tiny.checkpoint("yi_vl")).vision)

    def see(patches):
        x, layout = vision.enter(patches)
        for layer in vision.layers:
            x = layer(x, layout)
        return vision.leave(x, [], patches.places)

    np.testing.assert_allclose(jax.jit(see)(cut(vision.config, expected.pixels, 16)), expected.embeddings, atol=1e-4)


def test_padding_tokens_go_to_no_expert():
    moe = loaded(build(tiny.checkpoint("granitemoe")).layers[0].mlp)
    live = np.arange(8) < 5
    x = np.random.RandomState(0).standard_normal((8, 64)).astype(np.float32)
    y = jax.jit(lambda x: moe(x, moe.router(x, live)))(x)
    np.testing.assert_array_equal(np.asarray(y).any(axis=1), live)


def test_latent_attention_caches_one_latent_and_one_rotary_key_a_token():
    spec = build(tiny.checkpoint("deepseek_v3")).layers[0].attention_spec
    assert Kernels.select("auto", jax.devices()[0], jnp.float32).pool_shape(spec, 1, 1).size == 32 + 8


@pytest.mark.parametrize(
    ("name", "count"), [("llama_tied", 2), ("qwen2_moe", 2), ("deepseek_v3", 2), ("gpt_oss", 2), ("olmoe", 3)]
)
def test_all_reduces_of_a_layer_and_its_types_in_bfloat16(name, count, monkeypatch):
    monkeypatch.setattr(Kernels, "activation_dtype", jnp.bfloat16)  # as on an accelerator
    model = build(tiny.checkpoint(name), ep=2, tp=2, dtype=jnp.bfloat16)
    mesh = jax.sharding.AbstractMesh((2, 2), ("expert", "tensor"))
    graph, state = nnx.split(model.layers[1])

    def local(lazy):
        return jax.ShapeDtypeStruct(jax.NamedSharding(mesh, lazy.spec).shard_shape(lazy.shape), lazy.dtype)

    def step(state, x, pool):
        spans = Spans(*(jnp.zeros(size, jnp.int32) for size in (8, 3, 2, 1)))
        table = PageTable(jnp.zeros((2, 4), jnp.int32), jnp.zeros(8, jnp.int32))
        return nnx.merge(graph, state)(x, pool, model.embed.batch(spans, (table,)))[0]

    x = jax.ShapeDtypeStruct((8, model.embed.config.hidden_size), jnp.bfloat16)
    pool = model.embed.kernels.pool_shape(model.layers[1].attention_spec, 4, 16)
    jaxpr = jax.make_jaxpr(step, axis_env=list(mesh.shape.items()))(jax.tree.map(local, state), x, pool)
    assert str(jaxpr).count("psum[") == count
    assert jaxpr.out_avals[0].dtype == jnp.bfloat16

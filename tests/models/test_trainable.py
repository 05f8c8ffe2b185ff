"""`load_model`, against transformers' logits and PyTorch's gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxinfer
from jaxinfer.errors import InvalidOption, InvalidRequest
from jaxinfer.kernels import plain
from jaxinfer.models import open_weights, read_config
from jaxinfer.models.trainable import plain_decoder
from tests.models.engines import TOLERANCE
from tests.reference import gradients, tiny, tiny_quantized
from tests.reference.tiny_configs import CONFIGS
from tests.tiers import tiers

# Between them, these have every operation: latents, sinks, windows, experts, and the delta rule.
IN_CI = ("deepseek_v3", "gpt_oss", "qwen3_next")


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, atol=TOLERANCE, rtol=0)


def cross_entropy(model, ids):
    logits = model(ids[None])[0]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits[:-1]), ids[1:, None], axis=1).mean(), logits


@pytest.mark.parametrize("name", tiers([name for name in tiny.NAMES if name != "yi_vl"], ["gpt_oss"], slow=IN_CI))
def test_its_logits_and_gradient_are_pytorchs(name, tmp_path, monkeypatch):
    monkeypatch.setattr(plain, "RUN", 16)
    model, expected = jaxinfer.load_model(tiny.checkpoint(name)), tiny.expected(name)
    gradient, logits = nnx.jit(nnx.grad(cross_entropy, has_aux=True))(model, jnp.array(expected.prompt))
    assert_close(logits, expected.logits)

    config, parts, slopes = read_config(tiny.checkpoint(name)), jax.tree.leaves(gradient), {}
    for kind, weights in gradients.directions(name):
        folder = tiny.write_folder(tmp_path / kind, CONFIGS[name], weights)
        direction = jax.tree.leaves(nnx.state(plain_decoder(config, open_weights(folder, config), "float32")))
        slopes[kind] = sum(np.vdot(part, lazy.read()) for part, lazy in zip(parts, direction, strict=True))
    assert slopes == pytest.approx(gradients.expected(name), rel=2e-3, abs=1e-4)


def test_padding_anywhere_changes_no_logit_also_under_vmap():
    model, expected = jaxinfer.load_model(tiny.checkpoint("granite4")), tiny.expected("granite4")
    mask = np.array([[0] * 4 + [1] * 8, [1] * 9 + [0] * 3, [1, 0, 0, 1] * 3, [0] * 12], bool)
    ids = np.full(mask.shape, -100)
    ids[mask] = np.concatenate([expected.prompt[: row.sum()] for row in mask])
    logits = jax.jit(jax.vmap(model))(ids.reshape(2, 2, -1), mask.reshape(2, 2, -1)).reshape(*mask.shape, -1)
    assert_close(logits[mask], np.concatenate([expected.logits[: row.sum()] for row in mask]))
    assert not logits[~mask].any()


def test_hidden_states_run_from_the_embeddings_to_the_input_of_the_head():
    ids, weights = np.array(tiny.expected("llama").prompt), tiny.tensors("llama")
    model = jaxinfer.load_model(tiny.checkpoint("llama"))
    _, states = jax.jit(lambda ids: model(ids, hidden_states=True))(ids)
    assert len(states) == 1 + CONFIGS["llama"]["num_hidden_layers"]
    np.testing.assert_array_equal(states[0], weights["model.embed_tokens.weight"][ids].astype(np.float32))
    assert_close(np.asarray(states[-1]) @ weights["lm_head.weight"].astype(np.float32).T, tiny.expected("llama").logits)


def test_a_quantised_checkpoint_becomes_floats():
    name = next(name for name, case in tiny_quantized.CASES.items() if not case.options)
    model, expected = jaxinfer.load_model(tiny_quantized.checkpoint(name), jnp.float32), tiny.expected(name)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(nnx.state(model))} == {"float32"}
    assert_close(jax.jit(model.__call__)(np.array(expected.prompt)), expected.logits)


def test_in_bfloat16_it_stays_near_and_a_vision_tower_is_left_out():
    model, expected = jaxinfer.load_model(tiny.checkpoint("yi_vl"), "bfloat16"), tiny.expected("yi_vl")
    assert set(nnx.state(model)["decoder"]) == {"embed", "layers", "head"}
    assert np.abs(jax.jit(model.__call__)(np.array(expected.prompt)) - expected.logits).mean() < 0.05


def test_bad_input_is_named():
    with pytest.raises(InvalidOption, match="dtype='int8' is not known"):
        jaxinfer.load_model(tiny.checkpoint("llama"), "int8")
    model = jaxinfer.load_model(tiny.checkpoint("llama"))
    with pytest.raises(InvalidRequest, match=r"ids must be integers .* not float32\[1, 2\]"):
        model([[1.0, 2.0]])
    with pytest.raises(InvalidRequest, match=r"mask has shape \[2\], but ids have \[1, 2\]"):
        model([[1, 2]], [1, 1])
    assert np.isnan(model.decoder.embed(jnp.array([-1, 10**6]))).all()

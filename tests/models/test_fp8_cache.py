"""`kv_cache_dtype="fp8"` through the whole engine, against a Llama written in NumPy."""

import logging

import ml_dtypes
import numpy as np
import pytest
from jaxinfer_convert import CheckpointError

from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption
from jaxinfer.models import abstract_weights, read_config
from jaxinfer.models.cache_warnings import cache_warnings
from jaxinfer.models.convert import convert
from tests.models.engines import TOLERANCE, load
from tests.models.params import assert_same_params, build, lazy_params
from tests.plan import absent_tpus
from tests.reference import tiny
from tests.reference.tiny_configs import CONFIGS

CONFIG = CONFIGS["llama"] | {"rope_scaling": None}  # two layers, and four heads of 16 over two KV heads
# With this seed no key or value lies within 1e-5 of the middle between two codes, where float32 could tip it.
PROMPT = np.random.RandomState(19).randint(301, size=19).tolist()
# Keys and values are about 1 in size, so the first head's keys and the second's values reach beyond 448.
K_SCALE, V_SCALE = np.float32([0.004, 0.3]), np.float32([1.7, 0.003])


def with_scales(folder, scales, name="llama", config=CONFIG):
    """`scales` are by their names under `self_attn`. Every layer gets the same."""
    layers = range(config["num_hidden_layers"])
    extra = {f"model.layers.{layer}.self_attn.{key}": value for layer in layers for key, value in scales.items()}
    return tiny.write_folder(folder, config, tiny.tensors(name) | extra)


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    scales = {"k_scale": K_SCALE.reshape(2, 1, 1), "v_scale": V_SCALE.reshape(2, 1, 1)}  # llm-compressor's shape
    return with_scales(tmp_path_factory.mktemp("scaled"), scales)


def through_fp8(x, scale):
    stored = np.clip(x / scale[:, None], -448, 448).astype(ml_dtypes.float8_e4m3fn)
    return stored.astype(np.float64) * scale[:, None]


def naive_logits(tokens):
    weights = {name: value.astype(np.float64) for name, value in tiny.tensors("llama").items()}
    angles = np.arange(len(tokens))[:, None, None] * CONFIG["rope_theta"] ** -(np.arange(8) / 8)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + CONFIG["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def rotate(x):
        turned = (x[..., :8] + 1j * x[..., 8:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in ("model.layers.0", "model.layers.1"):
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(y, f"{layer}.self_attn.{name}_proj").reshape(len(x), -1, 16) for name in "qkv")
        k, v = through_fp8(rotate(k), K_SCALE).repeat(2, axis=1), through_fp8(v, V_SCALE).repeat(2, axis=1)
        shares = np.tril(np.exp(np.einsum("thd,shd->hts", rotate(q), k) / 4))
        attended = np.einsum("hts,shd->thd", shares / shares.sum(axis=-1, keepdims=True), v)
        x = x + linear(attended.reshape(len(x), -1), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(y, f"{layer}.mlp.gate_proj"), linear(y, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


def cache_scales(folder, tp=1):
    params = lazy_params(build(folder, tp=tp, kv_cache_dtype="fp8"))
    return [params[f"layers.1.attention.{name}"].read().tolist() for name in ("k_scale", "v_scale")]


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 4},
        *(pytest.param(each, marks=pytest.mark.slow) for each in ({"step": 1}, {"kernels": "gpu"}, {"kernels": "tpu"})),
    ],
    ids=str,
)
def test_logits_equal_those_of_scaled_clipped_and_rounded_keys_and_values(scaled, options, caplog):
    with load(scaled, kv_cache_dtype="fp8", **options) as engine:
        np.testing.assert_allclose(engine.logits(PROMPT), naive_logits(PROMPT), atol=TOLERANCE, rtol=0)
        assert "an fp8 cache of" in engine.summary
    assert "lacks fp8 cache scales" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_a_latent_and_sinks_with_a_window_stay_close_to_the_float_cache(name, tmp_path):
    """The error is under 0.1 with the scales in their places, and over 1 with either left out."""
    folder = with_scales(tmp_path, {"k_scale": np.float32(0.05), "v_scale": np.float32(9)}, name, CONFIGS[name])
    expected = tiny.expected(name)
    with load(folder, tp=2, kv_cache_dtype="fp8") as engine:
        assert TOLERANCE < np.median(np.abs(engine.logits(expected.prompt) - expected.logits)) < 0.15


def test_a_checkpoint_without_scales_gets_one_warning(caplog):
    with caplog.at_level(logging.WARNING), load(tiny.checkpoint("llama"), kv_cache_dtype="fp8_e4m3"):
        assert caplog.text.count("lacks fp8 cache scales for 2 of its 2 layers") == 1


@pytest.mark.parametrize(("tp", "warned"), [(1, False), (2, True)])
def test_a_tpu_says_when_fp8_saves_nothing(tp, warned, tmp_path):
    config = read_config(tiny.write_folder(tmp_path, CONFIG | {"head_dim": 128}, {}))
    options = EngineOptions(kv_cache_dtype="fp8", tp=tp)
    resolved = EngineConfig.resolve(config, abstract_weights(config), options, absent_tpus.devices("v6e-4"))
    assert any("saves no memory" in each for each in cache_warnings(resolved.model, resolved.kernels)) == warned


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_scale": np.float32([0.5]), "v_scale": np.array(3, "bfloat16")}, [[0.5, 0.5], [3, 3]]),
        ({"k_proj.k_scale": np.float32(0.5), "v_proj.v_scale": np.float32([3, 4])}, [[0.5, 0.5], [3, 4]]),
        ({"kv_scale": np.float32(0.25)}, [[0.25, 0.25], [0.25, 0.25]]),
    ],
    ids=["compressed-tensors", "modelopt", "old"],
)
def test_every_spelling_of_the_scales_is_read(scales, expected, tmp_path):
    assert cache_scales(with_scales(tmp_path, scales)) == expected


def test_a_head_that_is_only_padding_has_a_scale_that_can_divide(tmp_path):
    scales = {"k_scale": np.float32([2, 3, 4]), "v_scale": np.float32(5)}
    folder = with_scales(tmp_path, scales, "llama_tied", CONFIGS["llama_tied"])
    assert cache_scales(folder, tp=2) == [[2, 3, 4, 1], [5, 5, 5, 1]]


def test_a_float_cache_has_no_params_for_scales(scaled):
    assert_same_params(scaled, tiny.checkpoint("llama"))


def test_a_converted_folder_keeps_the_scales(tmp_path):
    source = with_scales(tmp_path / "source", {"k_proj.k_scale": np.float32(0.5), "v_scale": np.float32([3, 4])})
    convert(source, tmp_path / "out")
    assert cache_scales(tmp_path / "out") == [[0.5, 0.5], [3, 4]]
    assert_same_params(tmp_path / "out", tiny.checkpoint("llama"))


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (np.float32(0), "holds 0.0"),
        (np.float32([1, np.nan]), "holds nan"),
        (np.ones(3, np.float32), "has 3 values"),
        (np.int32(1), "has the type int32"),
    ],
)
def test_a_bad_scale_is_refused_by_name_but_only_if_it_is_needed(scale, message, tmp_path):
    folder = with_scales(tmp_path, {"k_scale": scale})
    build(folder)
    with pytest.raises(CheckpointError, match=f"layers.0.self_attn.k_scale {message}"):
        build(folder, kv_cache_dtype="fp8")


@pytest.mark.parametrize("name", ["fp8_e5m2", "int8", None])
def test_other_types_of_cache_are_refused_by_name(name):
    with pytest.raises(InvalidOption, match=f"kv_cache_dtype={name!r} is not known; use auto or fp8"):
        EngineOptions(kv_cache_dtype=name)

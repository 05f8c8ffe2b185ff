"""What is settled before loading: the mesh, and the sizes."""

import zlib
from dataclasses import replace

import jax
import pytest
from flax import nnx

from jaxinfer.engine.config import DoesNotFit, EngineConfig
from jaxinfer.engine.mesh_choice import best_mesh
from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption
from jaxinfer.layers.moe import Moe
from jaxinfer.models import abstract_weights, read_config
from jaxinfer.models.quantization import with_quantizer
from jaxinfer.parallel.mesh import candidate_meshes
from tests.engine.driver import load
from tests.reference import tiny


def resolve(name="granitemoe", memory=None, **options):
    config = read_config(tiny.checkpoint(name))
    return EngineConfig.resolve(config, abstract_weights(config), EngineOptions(**options), jax.devices(), memory)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("llama", {}, (2, 1, 2)),  # two KV heads, so a wider copy would repeat the cache
        ("granitemoe", {}, (2, 2, 1)),
        ("granitemoe", {"dp": 1}, (1, 4, 1)),
        ("granitemoe", {"tp": 2}, (1, 1, 2)),
        ("llama", {"ep": 3}, (1, 3, 1)),
    ],
)
def test_the_mesh_follows_the_options_and_otherwise_uses_every_device(name, options, shape):
    assert resolve(name, **options).mesh.devices.shape == shape


@pytest.mark.parametrize(("quantize", "ep", "backend"), [("int8", 1, "xla"), ("int8", 2, "gpu"), (None, 1, "gpu")])
def test_codes_whose_offsets_would_overflow_are_kept_from_the_gpu_kernel(quantize, ep, backend):
    config = read_config(tiny.checkpoint("granitemoe"))
    config = replace(config, hidden_size=5120, experts=replace(config.experts, count=160, width=1536))  # 2.5e9 codes
    options = EngineOptions(kernels="gpu", quantize=quantize, ep=ep)
    choices = EngineConfig.resolve(config, abstract_weights(config), options, jax.devices()).choices
    assert (choices["experts"].backend, choices["matmul"].backend) == (backend, "gpu")


@pytest.mark.parametrize(
    ("memory", "options", "chosen"),
    [
        (4e9, {}, (4, False)),  # a wider rank would repeat the latent, however many heads there are
        (1e9, {}, (4, True)),
        (1e9, {"dp_attention": False}, (1, False)),
        (1e9, {"dp": 2}, (2, True)),
        (4e9, {"dp_attention": True, "ep": 2}, (2, True)),
        (4e9, {"dp": 2, "ep": 2}, (2, False)),
    ],
)
def test_ranks_share_the_experts_if_they_cannot_each_hold_them(memory, options, chosen):
    config = read_config(tiny.checkpoint("deepseek_v3"))
    sparse_layers = sum(isinstance(layer.mlp, Moe) for layer in resolve("deepseek_v3", tp=1).model.layers)
    width = int(2e9 / (2 * 3 * sparse_layers * config.num_experts * config.hidden_size))  # 2 GB of experts
    config = replace(config, experts=replace(config.experts, width=width))
    found = EngineConfig.resolve(config, abstract_weights(config), EngineOptions(**options), jax.devices(), int(memory))
    assert (found.mesh.shape["data"], found.dp_attention) == chosen


def test_weights_that_cannot_be_sized_do_not_turn_on_dp_attention():
    config = with_quantizer(read_config(tiny.checkpoint("granitemoe")), "int8", ("only_in_the_checkpoint",))
    candidates = candidate_meshes(jax.devices(), EngineOptions(dp=2), config.num_experts, config.cache_heads)
    assert [each.dp_attention for each in candidates] == [False, True]
    assert not best_mesh(candidates, config, resolve().kernels, memory=10**9).dp_attention


RELEASED_TREES = {  # checksums of `llm.params`'s paths and shapes with tp=2, made with 2c0848f
    "llama_tied": 485932533,
    "qwen2_moe": 3571897446,
    "olmoe": 716867148,
    "gemma3": 820832638,
    "deepseek_v3": 3212296420,
    "gpt_oss": 4220889183,
    "yi_vl": 2513744101,
}


@pytest.mark.parametrize("name", RELEASED_TREES)
def test_the_params_keep_their_released_paths_and_shapes(name):
    params = jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.state(resolve(name, tp=2).model)))
    shapes = sorted((jax.tree_util.keystr(path), tuple(map(int, lazy.shape))) for path, lazy in params)
    assert zlib.crc32(repr(shapes).encode()) == RELEASED_TREES[name]


def test_a_model_too_large_for_a_narrow_copy_gets_a_wider_one():
    config = replace(read_config(tiny.checkpoint("llama")), mlp_width=1_000_000)  # 768 MB
    for memory, shape in ((600e6, (2, 1, 2)), (400e6, (1, 1, 4))):
        engine_config = EngineConfig.resolve(
            config, abstract_weights(config), EngineOptions(), jax.devices(), int(memory)
        )
        assert engine_config.mesh.devices.shape == shape


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ep": 3}, "ep=3 does not divide"),
        ({"ep": 2, "tp": 4}, "8 devices, but there are 4"),
        ({"dp": 5}, "5 devices"),
        ({"tp": 0}, "tp=0"),
        ({"dtype": "float16"}, "float16"),
        ({"speculate": "mtp"}, "needs a checkpoint with an MTP head"),
        ({"speculate": "EAGLE3"}, "names no drafter"),
        ({"speculate_tokens": 3}, "does nothing alone"),
        ({"speculate": "ngram", "speculate_tokens": 4, "max_step_tokens": 8}, "at least 10"),
        ({"page_size": 24}, "power of two"),
        ({"max_model_len": 10_000}, "more than the model's"),
        ({"max_model_len": 128, "kv_cache_tokens": 64}, "more than the cache's 64"),
        ({"max_num_seqs": 9, "max_step_tokens": 8}, "raise max_step_tokens"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, words):
    with pytest.raises(InvalidOption, match=words):
        resolve(**options)


def test_the_context_shrinks_to_the_cache_with_a_notice(caplog):
    with load(kv_cache_tokens=64, max_model_len=None) as engine:
        assert engine.max_model_len == 64
    assert "context is cut" in caplog.text


def test_a_model_that_does_not_fit_is_refused_with_what_to_try():
    with pytest.raises(DoesNotFit, match="try quantize"):
        resolve(memory=10_000)


@pytest.mark.parametrize(("layers", "full", "window", "gain"), [(62, 10, 1024, 4), (36, 18, 128, 1.8)])
def test_windows_like_gemma_3s_and_gpt_osss_multiply_the_long_sequences_that_fit(layers, full, window, gain):
    dense = replace(read_config(tiny.checkpoint("llama")), layers=layers, max_positions=2**15)
    windowed = replace(dense, window=window, sliding_layers=frozenset(range(full, layers)))
    options = EngineOptions(tp=1, kv_cache_tokens=10 * 2**15)
    before, after = (EngineConfig.resolve(c, abstract_weights(c), options, jax.devices()) for c in (dense, windowed))
    assert after.sizes.groups.pools * after.pool_shape.size <= before.sizes.groups.pools * before.pool_shape.size
    assert before.sizes.sequences_that_fit(2**15) == 10
    assert after.sizes.sequences_that_fit(2**15) >= 10 * gain

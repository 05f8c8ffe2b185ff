"""Every step of full-size models, lowered for TPUs. That checks each kernel's operations and blocks, and needs no
libtpu. Only the compiler can tell whether a kernel fits the chip's memory: see test_full_size.py."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding

from benchmarks.support.shapes import write_config
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.programs import RANK, Programs
from jaxinfer.models import read_config
from jaxinfer.parallel.mesh import DATA
from tests.plan import absent_tpus

pytestmark = pytest.mark.compile


@pytest.mark.parametrize(
    ("name", "target", "quantize", "kv_cache_dtype"),
    [
        ("llama-3.1-8b", "v6e-8", None, "auto"),
        ("llama-3.1-8b", "v6e-4", None, "fp8"),
        ("llama-3.1-8b", "v5e-1", "int4", "auto"),
        ("qwen3-30b-a3b", "v6e-8", None, "auto"),
        ("gemma-4-26b-a4b", "v6e-8", None, "auto"),
        ("xverse-moe-a4.2b", "v5p-8", "int8", "auto"),
        ("xverse-moe-a36b", "v5e-64", None, "auto"),
    ],
)
def test_every_shape_of_step_lowers_with_the_tuned_kernels(name, target, quantize, kv_cache_dtype, tmp_path):
    config = read_config(write_config(tmp_path, name))
    options = EngineOptions(quantize=quantize, kv_cache_dtype=kv_cache_dtype)
    programs = Programs(absent_tpus.resolve_config(config, target, options))
    assert {choice.backend for choice in programs.engine_config.choices.values()} == {"tpu"}
    for bucket in programs.sizes.token_buckets:
        text = absent_tpus.lower(programs.mesh, programs.forward, *programs.abstract_inputs(bucket))
        kernels = set(re.findall(r'@tpu_custom_call.*?kernel_name = "(\w+)"', text))
        assert "ragged_paged_attention_kernel" in kernels
        assert (len(kernels) > 1) == bool(config.experts or quantize)
        assert ("packed_matmul" in kernels) == bool(quantize)

    params, cache, *_ = programs.abstract_inputs(1)
    ends = {name: params[name] for name in ("embed", "head")}
    for count in programs.sizes.row_buckets:
        rows = jax.ShapeDtypeStruct(
            (programs.mesh.shape[DATA] * count,), jnp.int32, sharding=NamedSharding(programs.mesh, RANK)
        )
        assert f"x{config.vocab_size}xf32>" in absent_tpus.lower(programs.mesh, programs.head, ends, cache.hidden, rows)


@pytest.mark.parametrize(
    ("name", "target", "options", "experts"),
    [
        ("deepseek-v3", "v6e-64", {"dp": 64, "dp_attention": True}, 4),
        ("deepseek-v3", "v5e-16", {"ep": 16, "kv_cache_dtype": "fp8"}, 16),
        ("gpt-oss-120b", "v5e-1", {"kv_cache_dtype": "fp8"}, 128),
    ],
)
def test_a_latent_or_sinks_take_our_kernel_and_experts_reach_theirs_packed(name, target, options, experts, tmp_path):
    config = read_config(write_config(tmp_path, name, num_hidden_layers=1, first_k_dense_replace=0))
    programs = Programs(absent_tpus.resolve_config(config, target, EngineOptions(**options)))
    assert {choice.backend for choice in programs.engine_config.choices.values()} == {"tpu"}
    for tokens in (1, programs.sizes.token_buckets[-1]):
        text = absent_tpus.lower(programs.mesh, programs.forward, *programs.abstract_inputs(tokens))
        kernels = set(re.findall(r'@tpu_custom_call.*?kernel_name = "(\w+)"', text))
        assert kernels == {"paged_attention", "packed_matmul"}
        stack_of_codes = rf"tensor<{experts}x\d{{4}}x\d{{4}}xi8>"
        readers = re.findall(rf"= stablehlo\.(\w+(?: @\w+)?).*{stack_of_codes}", text)
        assert set(readers) - {"while"} == {"custom_call @tpu_custom_call"}  # a loop only hands them on

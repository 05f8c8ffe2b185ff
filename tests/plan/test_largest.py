"""The largest mixtures of experts, on the hardware that is rented for them."""

from collections import Counter

import pytest

from benchmarks.support.shapes import write_config
from jaxinfer.engine.options import EngineOptions
from jaxinfer.models import read_config
from jaxinfer.plan import plan, planner, targets

pytestmark = pytest.mark.compile


def assert_tuned(found, backend):
    assert found.fits and found.kernels == {"attention": backend, "experts": backend}
    assert found.fallbacks == found.weight_copies == ()


def test_deepseeks_layers_compile_for_two_hosts_with_the_collectives_that_the_plan_counts(tmp_path):
    config = read_config(write_config(tmp_path, "deepseek-v3", num_hidden_layers=2, first_k_dense_replace=1))
    target = targets.parse("h200x16")
    engine_config = planner.resolve_config(config, target, EngineOptions(dp=8, ep=2, dp_attention=True))
    compiled = planner.compile_steps(engine_config)
    found = planner.summarise(engine_config, target, compiled)
    assert_tuned(found, "gpu")
    made = compiled.forward.collectives + compiled.head.collectives
    assert made.keys() == found.collectives.keys() and made <= Counter(found.collectives)  # XLA may fuse gathers
    assert found.collective_bytes["reduce-scatter"] == 7 * 7168 * 2  # one bfloat16 token for each other rank


def test_gpt_oss_120b_fits_a_v6e_host(tmp_path):
    found = plan(write_config(tmp_path, "gpt-oss-120b"), "v6e-8")
    assert_tuned(found, "tpu")
    assert found.command == f"jaxinfer serve {tmp_path} --tp 1 --ep 8 --dp 1"
    assert ("only lowered" in str(found)) == (not found.compiled) == (not targets.parse("v6e-8").has_compiler)


@pytest.mark.exhaustive
def test_gpt_oss_120b_fits_one_h100(tmp_path):
    assert_tuned(plan(write_config(tmp_path, "gpt-oss-120b"), "h100"), "gpu")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("target", "backend"), [("v6e-64", "tpu"), ("h200x16", "gpu")])
def test_deepseek_v3_fits_with_eight_times_the_cache_that_it_has_without_dp_attention(target, backend, tmp_path):
    found = plan(write_config(tmp_path, "deepseek-v3"), target)
    assert_tuned(found, backend)
    assert found.command.endswith("--dp-attention --distributed")
    without = planner.resolve_config(read_config(tmp_path), targets.parse(target), EngineOptions(dp_attention=False))
    assert found.mesh["data"] * found.kv_cache_tokens >= 8 * without.mesh.shape["data"] * without.sizes.kv_cache_tokens

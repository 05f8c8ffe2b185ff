"""Steps with `dp_attention` at full width: lowered for a TPU, and compiled for GPUs. Nothing here runs."""

import re
from collections import Counter

import jax
import pytest

from benchmarks.support.shapes import write_config
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.programs import Programs
from jaxinfer.models import read_config
from jaxinfer.plan import planner, targets
from jaxinfer.plan.executable import Executable
from tests.plan import absent_tpus

pytestmark = pytest.mark.compile


@pytest.fixture
def config(tmp_path):
    return read_config(write_config(tmp_path, "qwen3-30b-a3b", num_hidden_layers=1))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [(1, {"all_gather": 1, "reduce_scatter": 1}), (2048, {"all_gather": 1, "ragged_all_to_all": 2})],
)
def test_a_tpu_gathers_a_small_steps_tokens_and_sends_a_large_steps(config, tokens, expected):
    options = EngineOptions(dp=16, ep=4, dp_attention=True, max_step_tokens=2048)
    programs = Programs(absent_tpus.resolve_config(config, "v6e-64", options))
    text = absent_tpus.lower(programs.mesh, programs.forward, *programs.abstract_inputs(tokens))
    assert Counter(re.findall(r"(?:stablehlo\.|@)(all_gather|reduce_scatter|ragged_all_to_all)\b", text)) == expected


def test_the_gpus_of_one_host_send_a_large_steps_tokens_and_copy_no_experts(config):
    options = EngineOptions(dp=8, ep=1, dp_attention=True, kv_cache_tokens=2**16, max_step_tokens=2048)
    programs = Programs(planner.resolve_config(config, targets.parse("h100x8"), options))
    with jax.sharding.use_abstract_mesh(programs.mesh.abstract_mesh):
        executable = Executable.of(programs.forward.lower(*programs.abstract_inputs(2048)).compile())
    assert executable.collectives == {"all-gather": 1, "ragged-all-to-all": 2}
    stacks = ("bf16[16,1536,2048]", "bf16[16,2048,768]")
    assert {each.op for each in executable.instructions if each.shape.startswith(stacks)} <= {
        "parameter",
        "get-tuple-element",
    }
    assert all("known_trip_count" in each.attributes for each in executable.instructions if each.op == "while")

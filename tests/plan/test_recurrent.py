"""Qwen3-Next-80B at full size: compiled for H100s, and lowered for a v6e slice. Nothing here runs or is timed."""

import re
from collections import Counter

import pytest

from benchmarks.support.shapes import write_config
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.programs import Programs
from jaxinfer.models import read_config
from jaxinfer.plan import planner, targets
from tests.plan import absent_tpus
from tests.plan.hlo import copies_of, kernel_calls

pytestmark = pytest.mark.compile


def test_it_compiles_for_h100s_with_the_tuned_kernels_and_no_copy_of_a_state(tmp_path):
    config, target = read_config(write_config(tmp_path, "qwen3-next-80b")), targets.parse("h100x4")
    engine_config = planner.resolve_config(config, target, EngineOptions())
    compiled = planner.compile_steps(engine_config)
    plan = planner.summarise(engine_config, target, compiled)
    held = plan.weights_bytes_per_device + plan.cache_bytes_per_device + plan.state_bytes_per_device
    assert plan.fits and held + plan.prefill_temp_bytes_per_device < plan.memory_bytes_per_device

    matrices = 36 * (plan.max_num_seqs + 1 + plan.snapshots) * 32 * 128 * 128 * 4 // 4
    assert matrices < plan.state_bytes_per_device < 1.1 * matrices
    assert compiled.forward.aliased_bytes >= plan.cache_bytes_per_device + plan.state_bytes_per_device
    assert plan.temp_bytes_per_device < matrices / 36 / 20
    assert copies_of(compiled.forward, "params") == []
    for executable in compiled.forward, compiled.prefill:
        states = {each.shape for each in executable.entry if re.search(r"pools.*(matrix|inputs|pending)", each.source)}
        assert len(states) == 3
        assert not [each.name for each in executable.instructions if each.op == "copy" and each.shape in states]
        assert not [each.name for each in executable.instructions if each.op == "while"]

    decode, prefill = (Counter(call.name for call in kernel_calls(x)) for x in (compiled.forward, compiled.prefill))
    assert (decode["paged_attention"], decode["recurrence_advance"], decode["grouped_matmul"]) == (12, 36, 96)
    assert (prefill["paged_attention"], prefill["recurrence_scan"], prefill["grouped_matmul"]) == (1, 3, 8)
    assert compiled.forward.collectives == {"all-reduce": 2 * 48 + 1}


@pytest.mark.parametrize(("speculate", "tokens"), [(None, 1), ("mtp", 2048)])
def test_it_lowers_for_a_v6e_slice_with_the_tuned_kernels_and_its_states_in_place(speculate, tokens, tmp_path):
    config = read_config(write_config(tmp_path, "qwen3-next-80b"))
    programs = Programs(absent_tpus.resolve_config(config, "v6e-8", EngineOptions(speculate=speculate)))
    assert {choice.backend for choice in programs.engine_config.choices.values()} == {"tpu"}
    text = absent_tpus.lower(programs.mesh, programs.forward, *programs.abstract_inputs(tokens))
    calls = {re.findall(r'kernel_name = "(\w+)"', line)[0]: line for line in re.findall("@tpu_custom_call.*", text)}
    experts = "grouped_matmul" if tokens == 1 else "kernel"  # JAX's own takes the long steps
    assert calls.keys() == {"ragged_paged_attention_kernel", "recurrence_advance", experts}
    assert "output_operand_alias" in calls["recurrence_advance"]
    arguments = re.search(r"func.func public @main\((.*?)\) ->", text)[1].split("%arg")
    matrices = [argument for argument in arguments if "x4x128x128xf32>" in argument]
    assert len(matrices) == 36 and all(re.search("buffer_donor|aliasing_output", each) for each in matrices)

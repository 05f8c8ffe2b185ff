"""The whole step of full-size models, through the real TPU and CUDA compilers. Nothing here runs or is timed."""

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
from tests.plan.absent_tpus import needs_libtpu
from tests.plan.hlo import copies_of, kernel_calls

pytestmark = pytest.mark.compile

PROOFS = [
    "llama-3.1-8b v6e:2x4",
    "llama-3.1-8b h100",
    "qwen3-30b-a3b v6e:2x4",
    "qwen3-30b-a3b h100",
    "xverse-moe-a4.2b h100 int8",
]
MORE_PROOFS = [
    "llama-3.1-8b rtx4090",
    "gemma-4-26b-a4b h100",
    "qwen3-30b-a3b rtx4090 int4",
    "xverse-moe-a4.2b v6e:2x4",
    "xverse-moe-a4.2b v6e:2x4 int8",
    "xverse-moe-a4.2b h100",
    "xverse-moe-a36b v5e-64",
]


class Proof:
    def __init__(self, folder, name, target, quantize=None):
        self.config, self.target = read_config(write_config(folder, name)), targets.parse(target)
        self.quantize = quantize
        engine_config = planner.resolve_config(self.config, self.target, EngineOptions(quantize=quantize))
        self.compiled = planner.compile_steps(engine_config)
        self.plan = planner.summarise(engine_config, self.target, self.compiled)
        self.on_gpu = isinstance(self.target.chip, targets.Gpu)


def case(name, *marks):
    """With `-n 2 --dist loadgroup`, one worker takes all tests of a proof, which is then compiled once."""
    compiler = [needs_libtpu] if isinstance(targets.parse(name.split()[1]).chip, targets.Tpu) else []
    return pytest.param(name, marks=[pytest.mark.xdist_group(name), *compiler, *marks], id=name.replace(" ", "-"))


@pytest.fixture(
    scope="module", params=[*map(case, PROOFS), *(case(name, pytest.mark.exhaustive) for name in MORE_PROOFS)]
)
def proof(request, tmp_path_factory):
    return Proof(tmp_path_factory.mktemp("model"), *request.param.split())


def test_it_fits_with_room_for_the_longest_step(proof):
    plan = proof.plan
    used = plan.weights_bytes_per_device + plan.cache_bytes_per_device + plan.prefill_temp_bytes_per_device
    assert plan.fits and used < plan.memory_bytes_per_device


def test_every_layer_launches_the_tuned_kernels(proof):
    layers, backend = proof.config.layers, "gpu" if proof.on_gpu else "tpu"
    attention = "paged_attention" if proof.on_gpu else "ragged_paged_attention_kernel"
    assert proof.plan.kernels == {"attention": backend, "experts": backend}
    first_full = min(set(range(layers)) - proof.config.sliding_layers)  # prefill is compiled up to the last new kind
    for executable, count in ((proof.compiled.forward, layers), (proof.compiled.prefill, first_full + 1)):
        launches = Counter(launch.name for launch in kernel_calls(executable))
        floats = launches["grouped_matmul"] + launches["gmm"]
        assert launches[attention] == count
        assert floats == (2 * count if proof.config.experts and not proof.quantize else 0)
        assert launches["packed_matmul"] >= (2 * count if proof.quantize else 0)


def test_the_pool_is_updated_in_place(proof):
    assert proof.compiled.forward.aliased_bytes >= proof.plan.cache_bytes_per_device
    assert proof.plan.temp_bytes_per_device < proof.plan.cache_bytes_per_device / proof.config.layers


def test_decode_temporaries_are_under_5_percent_of_the_weights(proof):
    assert proof.plan.temp_bytes_per_device < 0.05 * proof.plan.weights_bytes_per_device


def test_no_weight_is_copied_transposed_or_gathered(proof):
    assert copies_of(proof.compiled.forward, "params") == []
    assert copies_of(proof.compiled.head, "params") == []


def test_no_array_of_floats_is_as_large_as_a_stack_of_packed_experts(proof):
    if not proof.quantize:
        pytest.skip("the experts are floats")
    arguments = [each for each in proof.compiled.forward.entry if each.op == "parameter"]
    codes = [each for each in arguments if re.search("experts.*codes", each.source)]
    assert len(codes) == 2 * proof.config.layers and all(each.shape.startswith("s8") for each in codes)
    pool, smallest = next(each.size for each in arguments if "pools" in each.source), min(each.size for each in codes)
    made = [each for each in proof.compiled.forward.entry if each.op != "parameter" and each.size != pool]
    assert not [each.name for each in made if re.match("b?f(16|32)", each.shape) and each.size >= smallest]
    assert proof.plan.temp_bytes_per_device < smallest


def test_a_layer_has_two_all_reduces_and_no_other_collective(proof):
    sharded = proof.plan.mesh["expert"] * proof.plan.mesh["tensor"] > 1
    assert sharded == (proof.target.count > 1)
    # The embedding's look-up is one more, and the head gathers its logits.
    assert proof.compiled.forward.collectives == ({"all-reduce": 2 * proof.config.layers + 1} if sharded else {})
    assert proof.compiled.head.collectives.total() == sharded


def test_gpu_kernels_fill_the_card_at_batch_1(proof):
    if not proof.on_gpu:
        pytest.skip("a TPU's grid is a loop")
    sizes = {
        launch.blocks
        for launch in kernel_calls(proof.compiled.forward)
        if launch.name not in ("merge_attention", "route")
    }
    assert min(sizes) >= proof.target.chip.multiprocessors


def test_layers_that_share_a_pool_all_update_it_in_place(tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 1}
    config = read_config(write_config(tmp_path, "llama-3.1-8b", model_type="qwen2", num_hidden_layers=3, **windows))
    engine_config = planner.resolve_config(config, targets.parse("h100"), EngineOptions())
    programs, pool = Programs(engine_config), engine_config.pool_shape
    assert programs.sizes.groups.pools == 1
    with jax.sharding.use_abstract_mesh(programs.mesh.abstract_mesh):
        executable = Executable.of(programs.forward.lower(*programs.abstract_inputs(16)).compile())
    assert executable.aliased_bytes > 2 * pool.size > 1000 * executable.temp_bytes


@needs_libtpu
def test_a_tpu_does_not_fetch_a_small_pool_or_unchosen_experts_onto_the_chip(tmp_path):
    """Left alone, XLA copies any operand that fits into on-chip memory, `S(1)`, however little of it a kernel reads."""
    config = read_config(write_config(tmp_path, "qwen3-30b-a3b", num_hidden_layers=2))
    programs = Programs(planner.resolve_config(config, targets.parse("v6e-8"), EngineOptions(kv_cache_tokens=2**17)))
    with jax.sharding.use_abstract_mesh(programs.mesh.abstract_mesh):
        executable = Executable.of(programs.forward.lower(*programs.abstract_inputs(1)).compile())
    on_chip = [each.size for each in executable.entry if "S(1)" in each.shape]
    assert 0 < max(on_chip) < 2**24  # a pool has 2**25 elements, and each stack of experts more


@pytest.mark.parametrize(
    ("name", "target", "tokens"),
    [("llama-3.1-8b", "h100", 1), ("qwen3-30b-a3b", "h100", 1), ("qwen3-30b-a3b", "h100", 64)],
)
def test_a_gpu_decode_step_is_one_cuda_graph(name, target, tokens, tmp_path):
    config = read_config(write_config(tmp_path, name, num_hidden_layers=2))
    programs = Programs(planner.resolve_config(config, targets.parse(target), EngineOptions(kv_cache_tokens=2**17)))
    with jax.sharding.use_abstract_mesh(programs.mesh.abstract_mesh):
        programs.forward.lower(*programs.abstract_inputs(tokens)).compile({"xla_dump_to": str(tmp_path)})
    [schedule] = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: (\w+)", schedule.read_text(), re.M) == ["kCommandBuffer"]

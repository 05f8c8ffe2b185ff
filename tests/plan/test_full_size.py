"""The whole step of full-size models, through the real TPU and CUDA compilers. Nothing here runs or is timed."""

import re
from collections import Counter

import jax
import pytest

from benchmarks.shapes import write_config
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.step import Step
from jaxinfer.models import read_config
from jaxinfer.plan import planner, targets

pytestmark = pytest.mark.compile

PROOFS = [
    ("llama-3.1-8b", "v6e:2x4"),
    ("llama-3.1-8b", "h100"),
    ("llama-3.1-8b", "rtx4090"),
    ("qwen3-30b-a3b", "v6e:2x4"),
    ("qwen3-30b-a3b", "h100"),
    ("xverse-moe-a4.2b", "v6e:2x4"),
    ("xverse-moe-a4.2b", "h100"),
    ("xverse-moe-a36b", "v5e-64"),
]


class Proof:
    def __init__(self, folder, name, target):
        self.config, self.target = read_config(write_config(folder, name)), targets.parse(target)
        blueprint = planner.draw(self.config, self.target, EngineOptions())
        self.compiled = planner.compile_steps(blueprint)
        self.plan = planner.summarise(blueprint, self.target, self.compiled)
        self.on_gpu = isinstance(self.target.chip, targets.Gpu)


@pytest.fixture(scope="module", params=PROOFS, ids="-on-".join)
def proof(request, tmp_path_factory):
    return Proof(tmp_path_factory.mktemp("model"), *request.param)


def test_it_fits_with_room_for_the_longest_step(proof):
    plan = proof.plan
    used = plan.weights_bytes_per_device + plan.cache_bytes_per_device + plan.prefill_temp_bytes_per_device
    assert plan.fits and used < plan.memory_bytes_per_device


def test_every_layer_launches_the_tuned_kernels(proof):
    layers, backend = proof.config.layers, "gpu" if proof.on_gpu else "tpu"
    attention, matmul = (
        ("paged_attention", "grouped_matmul") if proof.on_gpu else ("ragged_paged_attention_kernel", "gmm")
    )
    decode, prefill = (
        Counter(launch.name for launch in each.launches) for each in (proof.compiled.forward, proof.compiled.prefill)
    )
    assert proof.plan.kernels == {"attention": backend, "experts": backend}
    assert (decode[attention], decode[matmul]) == (layers, 2 * layers if proof.config.experts else 0)
    assert prefill[attention] and prefill[matmul] == (2 * prefill[attention] if proof.config.experts else 0)


def test_the_pool_is_updated_in_place(proof):
    assert proof.compiled.forward.aliased_bytes >= proof.plan.cache_bytes_per_device
    assert proof.plan.temp_bytes_per_device < proof.plan.cache_bytes_per_device / proof.config.layers


def test_decode_temporaries_are_under_5_percent_of_the_weights(proof):
    assert proof.plan.temp_bytes_per_device < 0.05 * proof.plan.weights_bytes_per_device


def test_no_weight_is_copied_transposed_or_gathered(proof):
    assert proof.compiled.forward.copies_of("params") == []
    assert proof.compiled.head.copies_of("params") == []


def test_a_layer_has_two_all_reduces_and_no_other_collective(proof):
    sharded = proof.plan.mesh["expert"] * proof.plan.mesh["tensor"] > 1
    assert sharded == (proof.target.count > 1)
    # The embedding's look-up is one more, and the head gathers its logits.
    assert proof.compiled.forward.collectives == ({"all-reduce": 2 * proof.config.layers + 1} if sharded else {})
    assert proof.compiled.head.collectives.total() == sharded


def test_gpu_kernels_fill_the_card_at_batch_1(proof):
    if not proof.on_gpu:
        pytest.skip("a TPU's grid is a loop")
    sizes = {launch.blocks for launch in proof.compiled.forward.launches if launch.name != "merge_attention"}
    assert min(sizes) >= proof.target.chip.multiprocessors


@pytest.mark.parametrize(
    ("name", "target", "tokens"),
    [("llama-3.1-8b", "h100", 1), ("qwen3-30b-a3b", "h100", 1), ("qwen3-30b-a3b", "h100", 64)],
)
def test_a_gpu_decode_step_is_one_cuda_graph(name, target, tokens, tmp_path):
    config = read_config(write_config(tmp_path, name, num_hidden_layers=2))
    step = Step(planner.draw(config, targets.parse(target), EngineOptions(kv_cache_tokens=2**17)))
    with jax.sharding.use_abstract_mesh(step.mesh.abstract_mesh):
        step.forward.lower(*step.abstract_inputs(tokens)).compile({"xla_dump_to": str(tmp_path)})
    [schedule] = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: (\w+)", schedule.read_text(), re.M) == ["kCommandBuffer"]

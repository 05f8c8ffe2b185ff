"""What speculation adds to a step, lowered for accelerators that are absent. It needs neither's compiler."""

from dataclasses import dataclass, replace

import jax
import pytest

from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.drafter import Arrays
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.programs import Programs
from jaxinfer.models import abstract_weights, read_config
from tests.plan import absent_tpus
from tests.reference import tiny
from tests.speculation import checkpoints

pytestmark = [pytest.mark.compile, pytest.mark.filterwarnings("ignore:Some donated buffers")]


@dataclass(frozen=True)
class AbsentGpu:
    id: int = 0
    device_kind: str = "NVIDIA H100 80GB HBM3"
    platform: str = "gpu"
    process_index: int = 0
    compute_capability: str = "9.0"
    core_count: int = 132
    shared_memory_per_block_optin: int = 227 * 1024


def ngram():
    return tiny.checkpoint("qwen3"), "ngram"


@pytest.mark.parametrize(
    ("pair", "platform"), [(ngram, "tpu"), (checkpoints.eagle3_original, "tpu"), (checkpoints.draft_model, "cuda")]
)
def test_each_of_a_drafters_programs_lowers_and_its_layers_use_the_tuned_kernels(pair, platform):
    target, speculate = pair()[:2]
    config, devices = read_config(target), absent_tpus.devices("v6e-1") if platform == "tpu" else [AbsentGpu()]
    options = EngineOptions(speculate=speculate, max_num_seqs=2, max_step_tokens=16)
    resolved = EngineConfig.resolve(config, abstract_weights(config), options, devices, 2**30)
    programs = Programs(replace(resolved, mesh=resolved.mesh.abstract_mesh))
    params, cache, _, _ = programs.abstract_inputs(1)
    _, sampler_state = programs.allocate.abstract_results()
    largest = {shape.function: shape for shape in programs.drafter.shapes(Arrays(params, cache, sampler_state, None))}
    assert largest
    for shape in largest.values():
        with jax.sharding.use_abstract_mesh(programs.mesh):
            text = shape.function.trace(*shape.args).lower(lowering_platforms=(platform,)).as_text()
        assert ("paged_attention" in text) == shape.name.endswith("tokens"), shape.name

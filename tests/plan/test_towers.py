"""Full-size towers, and the layers of a step that holds an image, compiled for a GPU and lowered for a TPU."""

import json

import jax
import pytest

from jaxinfer.engine.config import _tower_bytes
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.programs import Programs
from jaxinfer.models import read_config
from jaxinfer.plan import planner, targets
from jaxinfer.plan.executable import Executable
from tests.plan import absent_tpus

pytestmark = pytest.mark.compile

_TEXT = {"num_hidden_layers": 2, "vocab_size": 4096, "num_attention_heads": 32, "head_dim": 128}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 1}
CONFIGS = {
    "gemma3": {
        "text_config": _TEXT | {"hidden_size": 5376, "num_key_value_heads": 16, "sliding_window": 1024},
        "vision_config": _SIGLIP | {"image_size": 896, "patch_size": 14},
    },
    "qwen3_vl": {
        "text_config": _TEXT | {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8},
        "vision_config": {"depth": 1, "deepstack_visual_indexes": [0]},
    },
}
LARGEST = {
    "gemma3": ["tower layer 0 and its like, 256 tokens", "layer 0 and its like, 2048 tokens with images"],
    "qwen3_vl": ["patches, 16384 tokens", "tower layer 0 and its like, 16384 tokens", "projector, 16384 tokens"],
}


@pytest.fixture(params=CONFIGS)
def config(request, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": request.param, **CONFIGS[request.param]}))
    if request.param == "qwen3_vl":
        (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": {"longest_edge": 2**24}}))
    return read_config(tmp_path)


def largest_shapes(programs):
    params, cache, upcoming, packed = programs.abstract_inputs(2048)
    shapes = [*programs._stages.stage_shapes(2048, params, cache, upcoming, packed)]
    shapes += programs.vision.tower.shapes(params["vision"], programs.vision.tower.buckets[-1])[0]
    by_name = {shape.name: shape for shape in shapes}
    return [by_name[name] for name in LARGEST[programs.engine_config.model_config.family]]


def test_the_largest_view_fits_the_memory_kept_for_it_and_no_pool_is_copied(config):
    programs = Programs(planner.resolve_config(config, targets.parse("h100"), EngineOptions(kv_cache_tokens=2**20)))
    budget = _tower_bytes(config, programs.sizes)
    assert budget < 2 * programs.engine_config.pool_shape.size  # a pool's bytes
    with jax.sharding.use_abstract_mesh(programs.mesh.abstract_mesh):
        for shape in largest_shapes(programs):
            assert Executable.of(shape.compile()).temp_bytes < budget, shape.name


def test_they_lower_for_a_tpu_where_text_keeps_the_tuned_kernel(config):
    programs = Programs(absent_tpus.resolve_config(config, "v6e-4", EngineOptions()))
    with jax.sharding.use_abstract_mesh(programs.mesh):
        shapes = largest_shapes(programs)
    for shape in shapes:
        text = absent_tpus.lower(programs.mesh, shape.function, *shape.args)
        assert ("ragged_paged_attention_kernel" in text) == shape.name.endswith("with images")

"""The programs of the start-up check, at full size, for hardware that is absent. If one of them could not be built,
a sound kernel would be given up."""

import jax
import pytest

from benchmarks.support.shapes import write_config
from jaxinfer.engine import selfcheck
from jaxinfer.engine.options import EngineOptions
from jaxinfer.models import read_config
from jaxinfer.plan import planner, targets

pytestmark = [pytest.mark.compile, pytest.mark.filterwarnings("ignore:Some donated buffers")]


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [("llama-3.1-8b", "h100", {}), ("qwen3-30b-a3b", "rtx4090", {"quantize": "int4", "kv_cache_dtype": "fp8"})],
)
def test_each_check_compiles_and_needs_a_fraction_of_the_card(name, target, options, tmp_path):
    target = targets.parse(target)
    engine_config = planner.resolve_config(read_config(write_config(tmp_path, name)), target, EngineOptions(**options))
    with jax.sharding.use_abstract_mesh(engine_config.mesh.abstract_mesh):
        trials = selfcheck.kernel_trials(engine_config)
        assert {trial.probe.operation for trial in trials} == engine_config.choices.keys()
        for trial in trials:
            for function, args in trial.programs():
                memory = function.lower(*args).compile().memory_analysis()
                used = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
                assert used < target.memory / 5, trial.probe.label

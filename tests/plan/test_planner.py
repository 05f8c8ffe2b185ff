"""Plans, against sizes worked out from the models' published shapes."""

import json
import subprocess
import sys

import pytest

from benchmarks.support.shapes import write_config
from jaxinfer.engine.config import weight_bytes
from jaxinfer.engine.options import EngineOptions
from jaxinfer.models import read_config
from jaxinfer.plan import plan
from tests.plan import absent_tpus

pytestmark = pytest.mark.compile


def test_a_plan_adds_up_for_a_sharded_model(tmp_path):
    options = EngineOptions(tp=4, dp=2, kv_cache_tokens=4096, max_model_len=2048, max_step_tokens=64)
    result = plan(write_config(tmp_path, "llama-3.1-8b", num_hidden_layers=2), "h100x8", options)
    layer, table = 4096 * (4096 + 2 * 1024 + 4096 + 3 * 14336), 128256 * 4096
    fields = json.loads(json.dumps(result.as_dict()))
    assert fields["fits"] and fields["mesh"] == {"data": 2, "expert": 1, "tensor": 4}
    assert fields["weights_bytes_per_device"] == pytest.approx(2 * (2 * layer + 2 * table) / 4, rel=1e-3)
    sent = {"all-reduce": 5 * 2 * (2 * 4096) * 3 // 4, "all-gather": 3 * (4 * 128256 // 4)}  # bfloat16, and float32
    assert fields["collective_bytes"] == sent
    reading_ms, sending_ms = 2 * (2 * layer + table) / 4 / 3352e6, sum(sent.values()) / 450e6
    assert fields["decode_floor_ms"] == pytest.approx(reading_ms + sending_ms, rel=1e-3)
    flags = "--tp 4 --ep 1 --dp 2 --max-model-len 2048 --kv-cache-tokens 4096 --max-step-tokens 64"
    assert fields["command"] == f"jaxinfer serve {tmp_path} {flags}"
    assert fields["compiled"] and fields["weight_copies"] == fields["fallbacks"] == []
    assert fields["cache_bytes_per_device"] == pytest.approx(4096 * 2 * 2 * 1024 * 2 / 4, rel=1e-2)
    assert fields["kv_cache_tokens"] == 4096 and 0 < fields["temp_bytes_per_device"] < 20e6
    assert fields["kernels"] == {"attention": "gpu", "experts": "gpu"}
    assert fields["collectives"] == {"all-reduce": 5, "all-gather": 1}
    assert all(text in str(result) for text in ("Fits on h100x8", "dp=2 ep=1 tp=4", "a bound", "5 all-reduce"))


def test_a_model_too_large_is_told_what_would_fit(tmp_path):
    result = plan(write_config(tmp_path, "qwen3-30b-a3b"), "rtx4090")
    assert not result.fits and result.kv_cache_tokens == 0
    assert result.weights_bytes_per_device == pytest.approx(2 * 30.5e9, rel=0.01)
    assert result.decode_floor_ms == pytest.approx(2 * (3.35e9 - 151936 * 2048) / 1008e6, rel=0.02)  # 3.35B active
    assert result.alternatives == (
        "--quantize int4",
        "--target rtx4090x4",
        "--target a100",
        "--target h100",
        "--target h200",
    )
    assert all(text in str(result) for text in ("Does not fit on rtx4090", "61.1 GB", "--target h100"))


def test_a_pod_slice_shares_experts_rather_than_repeat_the_cache(tmp_path):
    config, target = read_config(write_config(tmp_path, "xverse-moe-a36b")), "v5e-64"
    engine_config = absent_tpus.resolve_config(config, target, EngineOptions())
    assert dict(engine_config.mesh.shape) == {"data": 4, "expert": 16, "tensor": 1} and engine_config.dp_attention
    experts = 50 * 64 * 3 * 6144 * 4096
    expected = 2 * (experts / 64 + (255e9 - experts) / 16)
    assert weight_bytes(engine_config.model, engine_config.mesh) == pytest.approx(expected, rel=0.05)


def test_options_that_overfill_the_card_are_named(tmp_path):
    folder = write_config(tmp_path, "llama-3.1-8b")
    assert "--dtype bfloat16" in plan(folder, "rtx4090", EngineOptions(dtype="float32")).alternatives
    crowded = plan(folder, "rtx4090", EngineOptions(max_model_len=131072))
    assert not crowded.fits and "the default --kv-cache-tokens and --max-model-len" in crowded.alternatives


@absent_tpus.needs_libtpu
def test_a_layer_that_the_tuned_kernel_cannot_take_is_reported_as_xla(tmp_path):
    folder = write_config(tmp_path, "qwen3-30b-a3b", num_hidden_layers=1, head_dim=256, num_experts=8)
    options = EngineOptions(dtype="float32", kv_cache_tokens=2**18, max_step_tokens=8)
    result = plan(folder, "v5p-8", options)
    assert result.kernels == {"attention": "xla", "experts": "tpu"}
    assert result.temp_bytes_per_device < result.cache_bytes_per_device / 4


def test_the_command_prints_only_json_and_reads_only_the_config(tmp_path):
    folder = write_config(tmp_path, "qwen3-30b-a3b")
    command = [sys.executable, "-m", "jaxinfer_serving", "plan", str(folder), "--target", "rtx4090", "--json"]
    result = subprocess.run([*command, "--quantize", "int8"], capture_output=True, text=True, timeout=1000)
    assert result.returncode == 0, result.stderr
    fields = json.loads(result.stdout)
    assert not fields["fits"] and "--target rtx4090x2" in fields["alternatives"]
    assert fields["weights_bytes_per_device"] == pytest.approx(30.5e9 + 151936 * 2048, rel=0.03)  # a bfloat16 table


def test_a_skip_pattern_may_name_a_late_layer(tmp_path):
    options = EngineOptions(quantize="int8", quantize_skip=("layers.1",), max_step_tokens=8)
    assert plan(write_config(tmp_path, "llama-3.1-8b", num_hidden_layers=2), "h100", options).fits

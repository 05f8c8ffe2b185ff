import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from jaxinfer_convert import CheckpointError, read_json, resolve
from jaxinfer_serving.cli.commands import build_parser

from jaxinfer.errors import InvalidOption
from jaxinfer.models import read_config
from jaxinfer.models.convert import convert
from tests.models.engines import assert_matches, load
from tests.models.params import assert_same_params, build, lazy_params
from tests.reference import real, tiny, tiny_quantized


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Its source is gone, so it has to stand alone."""
    root = tmp_path_factory.mktemp("converted")
    source = shutil.copytree(tiny.checkpoint("granitemoe"), root / "source")
    (source / "tokenizer.json").write_text("{}")
    convert(source, root / "out")
    shutil.rmtree(source)
    return root / "out"


@pytest.fixture
def copy(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "copy")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_converted_model_runs_on_another_mesh(converted):
    assert (converted / "tokenizer.json").exists()
    assert_matches(converted, tiny.expected("granitemoe"), ep=2, tp=2)


@pytest.mark.parametrize("name", ["gpt_oss", "yi_vl"])
def test_converted_model_has_the_config_params_and_paths_of_its_source(name, tmp_path):
    source, out = tiny.checkpoint(name), tmp_path / "out"
    convert(source, out, progress=True)
    assert read_config(out) == read_config(source)
    assert_same_params(out, source, ep=2, tp=2)
    ours, theirs = ([lazy.paths for lazy in lazy_params(build(folder)).values()] for folder in (out, source))
    assert ours == theirs


@pytest.mark.parametrize("name", ["int8", "int4", "gptq", "mxfp4", "fp8_block"])
def test_quantised_model_is_converted_without_changing_a_code(name, tmp_path):
    source, out, options = tiny_quantized.checkpoint(name), tmp_path / "out", tiny_quantized.CASES[name].options or {}
    convert(source, out, **options)
    assert_same_params(out, source, ep=2, tp=2, **options)
    with pytest.raises(InvalidOption, match="quantised already"):
        build(out, quantize="int8", quantize_skip=("lm_head",))


def test_command_stores_int4_two_codes_a_byte_where_plain_orbax_finds_them(tmp_path, capsys):
    import orbax.checkpoint as ocp

    source = str(tiny.checkpoint("llama"))
    command = ["convert", source, str(tmp_path / "out"), "--quantize", "int4", "--quantize-skip", "self_attn"]
    for flags in (["--dry-run"], []):
        args = build_parser().parse_args(command + flags)
        args.run(args)
    assert "-> layers.0.mlp.up.weight [50, 64] int4 in groups of 32\n" in capsys.readouterr().out
    layer = ocp.StandardCheckpointer().restore(tmp_path / "out" / "weights")["layers"]["0"]
    assert layer["attention"]["q"]["weight"].dtype == np.float32
    up = layer["mlp"]["up"]["weight"]
    codes = np.stack([up["codes"] & 15, up["codes"] >> 4], axis=-1).reshape(50, 64) - np.float32(8)
    weight = codes * up["scales"].astype(np.float32)[:, up["groups"]]
    original = tiny.tensors("llama")["model.layers.0.mlp.up_proj.weight"]
    assert np.linalg.norm(weight - original) < 0.1 * np.linalg.norm(original)


def test_plain_orbax_restores_unpadded_weights_in_their_own_type(converted):
    import orbax.checkpoint as ocp

    tree, source = ocp.StandardCheckpointer().restore(converted / "weights"), tiny.tensors("granitemoe")
    np.testing.assert_array_equal(tree["embed"]["weight"], source["model.embed_tokens.weight"], strict=True)
    fused = source["model.layers.1.block_sparse_moe.input_linear.weight"]
    np.testing.assert_array_equal(tree["layers"]["1"]["mlp"]["experts"]["up"]["weight"], fused[:, 32:], strict=True)


def test_dry_run_gives_the_mapping_and_writes_nothing(tmp_path):
    lines = convert(tiny.checkpoint("mixtral"), tmp_path / "out", dry_run=True)
    assert "model.norm.weight -> head.norm.weight float32[64]" in lines
    experts = "model.layers.1.block_sparse_moe.experts.{0..3}.w3.weight"
    assert f"{experts} -> layers.1.mlp.experts.up.weight float32[4, 50, 64]" in lines
    assert not any(tmp_path.iterdir())


def test_existing_checkpoint_is_never_overwritten(copy):
    before = contents(copy.parent)
    with pytest.raises(CheckpointError, match="already exists"):
        convert(tiny.checkpoint("llama"), copy)
    assert contents(copy.parent) == before


def test_two_conversions_cannot_share_a_name(tmp_path):
    (tmp_path / ".out.partial" / "weights").mkdir(parents=True)
    other = os.open(tmp_path / ".out.partial", os.O_RDONLY)
    fcntl.flock(other, fcntl.LOCK_EX)
    with pytest.raises(CheckpointError, match="another process is writing"):
        convert(tiny.checkpoint("llama"), tmp_path / "out")
    os.close(other)
    assert (tmp_path / ".out.partial" / "weights").exists()


def test_disk_that_is_too_small_is_reported_before_writing(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    with pytest.raises(CheckpointError, match="GB free"):
        convert(tiny.checkpoint("llama"), tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_disk_that_fills_after_the_weights_leaves_nothing(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(CheckpointError, match="No space left on device"):
        convert(tiny.checkpoint("llama"), tmp_path / "out")
    assert not any(tmp_path.iterdir())


def convert_in_child(setup, out):
    script = f"import sys\nfrom jaxinfer.models.convert import convert\n{setup}\nconvert(*sys.argv[1:])"
    return subprocess.run([sys.executable, "-c", script, tiny.checkpoint("llama"), out], capture_output=True, text=True)


@pytest.mark.slow
def test_write_that_fails_among_the_weights_leaves_nothing(tmp_path):
    child = convert_in_child(
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000,) * 2)", tmp_path / "out"
    )
    assert child.stderr.splitlines()[-1].endswith(f"{tmp_path / 'out'} could not be written: File too large")
    assert not any(tmp_path.iterdir())


KILL_AT_TENTH_TENSOR = """
import itertools, os
from jaxinfer_convert.stored import Stored
fill, count = Stored.fill, itertools.count(1)
Stored.fill = lambda *args: os.kill(os.getpid(), 9) if next(count) == 10 else fill(*args)
"""


def test_killed_conversion_leaves_no_checkpoint_and_can_be_run_again(tmp_path):
    assert convert_in_child(KILL_AT_TENTH_TENSOR, tmp_path / "out").returncode == -signal.SIGKILL
    (leftover,) = tmp_path.iterdir()
    assert leftover.name == ".out.partial" and contents(leftover)
    with pytest.raises(CheckpointError, match=r"has no config\.json"):
        resolve(leftover)
    convert(tiny.checkpoint("llama"), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert_same_params(tmp_path / "out", tiny.checkpoint("llama"))


@pytest.mark.parametrize(
    ("name", "options"), [("float", {}), ("int4", {"quantize": "int4", "quantize_skip": ("self_attn",)})]
)
def test_folder_in_format_version_1_still_loads(name, options, tmp_path):
    """Each fixture was converted once from the checkpoint that this test rebuilds. Never regenerate them."""
    fixture = Path(__file__).parent / "format_1" / name
    source = smallest_mixtral(tmp_path, read_json(fixture / "config.json"))
    assert_same_params(fixture, source, ep=2, tp=2, **options)


def smallest_mixtral(folder, config):
    sizes = {64: 8, 32: 4, 50: 6, 301: 11, 4: 4}
    shapes = tiny.manifest("mixtral")["shapes"]
    shapes = {name: [sizes[n] for n in shape] for name, shape in shapes.items() if ".layers.1." not in name}
    return tiny.write_folder(folder, config, tiny.draw(config, shapes, seed=0))


def test_later_format_version_is_refused(copy):
    (copy / "jaxinfer.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(CheckpointError, match="format version 99"):
        build(copy)


@pytest.mark.parametrize(
    "damage",
    [lambda chunk: chunk.unlink(), lambda chunk: os.truncate(chunk, 100), lambda chunk: shutil.rmtree(chunk.parent)],
)
def test_damaged_tensor_is_named_and_not_read_as_zeros(damage, copy):
    damage(copy / "weights" / "embed.weight" / "0.0")
    with pytest.raises(CheckpointError, match=r"embed\.weight in .* is missing or truncated"):
        lazy_params(build(copy))["embed.table"].read()


@pytest.mark.real
@pytest.mark.exhaustive
def test_granite_converted_gives_the_tokens_of_transformers_on_another_mesh(tmp_path):
    convert(real.GRANITE, tmp_path / "out")
    case = real.cases(real.GRANITE)[0]
    with load(tmp_path / "out", ep=2, tp=2, step=32, dtype="bfloat16") as engine:
        logits = engine.logits(case.prompt + case.continuation)
    assert logits[len(case.prompt) - 1 : -1].argmax(axis=1).tolist() == case.continuation
    shutil.rmtree(tmp_path / "out")

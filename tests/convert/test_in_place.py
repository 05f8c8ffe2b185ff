"""Models that are read where they lie. A host is played by loading for some of this process's devices."""

import json
import threading
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx
from jaxinfer_convert import CheckpointError, locate, ranged
from safetensors.numpy import save

from jaxinfer.engine import params, startup
from jaxinfer.engine.options import EngineOptions
from jaxinfer.kernels import Kernels
from jaxinfer.models import Decoder, open_weights, read_config
from jaxinfer.models.convert import convert
from jaxinfer.models.loading import has_own_head
from jaxinfer.models.quantization import with_quantizer
from jaxinfer.parallel.mesh import make_mesh
from tests.convert.mock_hub import files_of
from tests.reference import tiny, tiny_quantized


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """In proportion to a tiny model: rows are joined, and experts are not."""
    monkeypatch.setattr(ranged, "GAP_BYTES", 256)
    monkeypatch.setattr(ranged, "REQUEST_BYTES", 4096)
    monkeypatch.setattr(ranged, "RETRY_SECONDS", (0, 0))


def in_place(store, files):
    model = replace(locate(store.upload("bucket/model", files)), in_place=True)
    model.download()
    return model


def lazy_params(folder, mesh, kernels="xla", quantize=None, quantize_skip=()):
    config = with_quantizer(read_config(folder), quantize, quantize_skip)
    kernels = Kernels.select(kernels, jax.devices()[0], jax.numpy.float32)
    return nnx.to_pure_dict(nnx.state(Decoder(config, open_weights(folder, config), mesh, kernels)))


def load_on_host(monkeypatch, lazy, mesh, devices):
    """Each leaf is the list of the slices that these devices hold."""

    def local(sharding, shape):
        return {device: sharding.devices_indices_map(shape)[device] for device in devices}

    with monkeypatch.context() as patch:
        patch.setattr(jax.NamedSharding, "addressable_devices_indices_map", local)
        patch.setattr(jax, "make_array_from_single_device_arrays", lambda shape, sharding, shards: shards)
        return params.load_params(lazy, mesh)


def assert_same_bytes(ours, theirs):
    for our, their in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.asarray(our).tobytes() == np.asarray(their).tobytes()


def served(store):
    return sum(end - start for _, start, end in store.ranges)


def sharded(weights):
    shards = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(weights)}
    files = {file: save({name: weights[name] for name in weights if shards[name] == file}) for file in shards.values()}
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": shards}).encode()}


@pytest.mark.parametrize("host", [0, 1])
def test_a_host_fetches_its_own_experts_and_rows_and_nothing_else(store, monkeypatch, host):
    folder, weights = tiny.checkpoint("mixtral"), tiny.tensors("mixtral")
    model = in_place(store, {"config.json": (folder / "config.json").read_bytes()} | sharded(weights))
    mesh = make_mesh(jax.devices(), ep=2, tp=2)
    devices, lazy = mesh.devices[0, host], lazy_params(model, mesh)
    store.ranges.clear()  # of the headers
    ours = load_on_host(monkeypatch, lazy, mesh, devices)
    assert_same_bytes(ours, load_on_host(monkeypatch, lazy_params(folder, mesh), mesh, devices))

    # Norms and routers are not split, and `o_proj` is split by columns, so every row of it is needed.
    whole = sum(value.nbytes for name, value in weights.items() if any(x in name for x in ("norm", "gate.", "o_proj")))
    halved = sum(value.nbytes for value in weights.values()) - whole
    assert served(store) == pytest.approx(whole + halved / 2, rel=0.02)
    assert not [name for name in store.downloads if name.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("name", "kernels"), [*((name, "xla") for name in tiny_quantized.CASES), ("fp8_block", "tpu"), ("mxfp4", "tpu")]
)
def test_every_byte_of_a_quantised_weight_is_fetched_ahead_and_once(store, monkeypatch, name, kernels):
    monkeypatch.setattr(ranged, "GAP_BYTES", 0)
    folder, options = tiny_quantized.checkpoint(name), tiny_quantized.CASES[name].options or {}
    mesh = make_mesh(jax.devices(), ep=2, tp=2)
    lazy = lazy_params(in_place(store, files_of(folder)), mesh, kernels, **options)
    store.ranges.clear()
    sizes, held = [], ranged.Prefetch.held
    monkeypatch.setattr(ranged.Prefetch, "held", lambda self, pool: (sizes.append(self.size), held(self, pool))[1])
    ours = params.load_params(lazy, mesh)
    assert served(store) == sum(sizes) <= (folder / "model.safetensors").stat().st_size
    assert_same_bytes(ours, params.load_params(lazy_params(folder, mesh, kernels, **options), mesh))


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss", "yi_vl"])
def test_fused_transposed_and_tower_tensors_are_the_same_without_fetching_ahead(store, name):
    folder, mesh = tiny.checkpoint(name), make_mesh(jax.devices(), tp=2)
    model = in_place(store, files_of(folder))
    assert read_config(model) == read_config(folder)
    for ours, theirs in zip(*(jax.tree.leaves(lazy_params(each, mesh)) for each in (model, folder)), strict=True):
        index = jax.NamedSharding(mesh, ours.spec).devices_indices_map(ours.shape)[jax.devices()[1]]
        np.testing.assert_array_equal(ours.read(index), theirs.read(index))


def test_requests_overlap_and_no_more_is_held_than_the_largest_weight(store, monkeypatch):
    model, mesh = in_place(store, files_of(tiny.checkpoint("mixtral"))), make_mesh(jax.devices())
    lazy = lazy_params(model, mesh)
    file = model.headers[model.folder / "model.safetensors"]["lm_head.weight"].file
    cat_file, load, totals = store.cat_file, params._load, []
    three_at_once, turns = threading.Barrier(3, timeout=600), iter(range(3))

    def meeting(path, start, end):
        if end - start == ranged.REQUEST_BYTES and next(turns, None) is not None:
            three_at_once.wait()
        return cat_file(path, start, end)

    def watched(*arguments, **settings):
        totals.append(sum(each.size for each in list(file.held)))
        return load(*arguments, **settings)

    monkeypatch.setattr(store, "cat_file", meeting)
    monkeypatch.setattr(params, "_load", watched)
    params.load_params(lazy, mesh)
    assert max(totals) == max(
        sum(np.prod(s.shape) * s.dtype.itemsize for s in x.tensor.sources) for x in jax.tree.leaves(lazy)
    )
    assert not file.held and not three_at_once.broken


@pytest.mark.parametrize("changed_row", [None, 0, 150, 300])
def test_hosts_share_out_the_comparison_of_a_stored_head(store, changed_row):
    weights = tiny.tensors("granitemoe")
    head = weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    if changed_row is not None:
        head[changed_row, -1] += 1
    model = in_place(store, files_of(tiny.checkpoint("granitemoe")) | {"model.safetensors": save(weights)})
    config = read_config(model, own_head=False)
    assert model.headers
    for host, rows in enumerate([range(75), range(75, 150), range(150, 225), range(225, 301)]):
        store.ranges.clear()
        assert has_own_head(model, config, host, 4) == (changed_row in rows)
        assert served(store) == 2 * head[rows].nbytes


def test_a_failed_or_short_read_is_tried_again_and_then_explained(store, monkeypatch):
    model = in_place(store, files_of(tiny.checkpoint("llama")))
    norm, cat_file = model.headers[model.folder / "model.safetensors"]["model.norm.weight"], store.cat_file
    faults = [ConnectionResetError("reset by peer"), b"short"]

    def flaky(path, start, end):
        fault = faults.pop(0) if faults else cat_file(path, start, end)
        if isinstance(fault, Exception):
            raise fault
        return fault

    monkeypatch.setattr(store, "cat_file", flaky)
    np.testing.assert_array_equal(norm.read(), tiny.tensors("llama")["model.norm.weight"])
    faults += [OSError("Forbidden")] * 1000
    mesh = make_mesh(jax.devices())
    with pytest.raises(CheckpointError, match=r"model/model\.safetensors could not be read in 3 tries: Forbidden"):
        params.load_params(lazy_params(model, mesh), mesh)


def test_a_file_that_is_replaced_during_the_load_is_refused(store):
    files = files_of(tiny.checkpoint("llama"))
    loader = startup.Loader(in_place(store, files), EngineOptions(tp=1, kv_cache_tokens=256), None, progress=False)
    store.upload("bucket/model", {"model.safetensors": files["model.safetensors"]})
    with pytest.raises(CheckpointError, match=r"model\.safetensors was replaced while it was being read"):
        loader.load({})


def test_a_truncated_upload_is_refused_by_its_header(store):
    files = files_of(tiny.checkpoint("llama"))
    model = in_place(store, files | {"model.safetensors": files["model.safetensors"][:-1]})
    with pytest.raises(CheckpointError, match=r"gs://bucket/model/model\.safetensors is truncated"):
        open_weights(model, read_config(model))


def test_files_in_the_cache_and_converted_folders_are_read_from_disk(store, tmp_path):
    url = store.upload("bucket/source", files_of(tiny.checkpoint("llama")))
    convert(url, tmp_path / "converted")
    for model in (replace(locate(url), in_place=True), in_place(store, files_of(tmp_path / "converted"))):
        assert not model.headers and lazy_params(model, make_mesh(jax.devices()))
    assert not store.ranges

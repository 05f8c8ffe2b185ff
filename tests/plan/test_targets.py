import os
from importlib.util import find_spec
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

from jaxinfer.errors import InvalidOption
from jaxinfer.parallel.mesh import make_mesh
from jaxinfer.plan import targets


@pytest.mark.parametrize(
    ("name", "canonical", "chips"),
    [
        ("v6e-8", "v6e-8", 8),
        ("v6e:2x4", "v6e-8", 8),
        ("v5e-64", "v5e-64", 64),
        ("v5p-8", "v5p-8", 4),
        ("H100", "h100", 1),
        ("h100x8", "h100x8", 8),
        ("h200x16", "h200x16", 16),
        ("a100", "a100", 1),
        ("rtx4090", "rtx4090", 1),
    ],
)
def test_targets_go_by_their_makers_names(name, canonical, chips):
    target = targets.parse(name)
    assert (target.name, target.count) == (canonical, chips)


def test_an_unknown_target_is_refused_with_the_nearest_known_ones():
    with pytest.raises(InvalidOption, match=r"'v6e-7' is not known; use one of v6e-1, v6e-4, v6e-8"):
        targets.parse("v6e-7")
    with pytest.raises(InvalidOption, match=r"'mi300'.*v5e-8.*h100"):
        targets.parse("mi300")


def test_a_missing_cuda_compiler_is_refused_with_the_extra_to_install(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(targets, "find_spec", lambda module: None)
    with pytest.raises(InvalidOption, match=r"pip install '\.\[cuda\]'"):
        targets.parse("h100").devices()


@pytest.mark.parametrize("name", ["v6e-8", "h100"])
def test_metadata_queries_are_off_before_any_compiler_loads(name, monkeypatch):
    """The environment and the loader are stand-ins, so nothing is loaded and nothing could be contacted."""
    monkeypatch.setattr(os, "environ", {"TPU_SKIP_MDS_QUERY": "0"})
    monkeypatch.setattr(targets, "find_spec", lambda module: True)
    seen = []
    topology = SimpleNamespace(devices=[])
    monkeypatch.setattr(
        targets.topologies, "get_topology_desc", lambda *_, **__: seen.append(dict(os.environ)) or topology
    )
    targets.parse(name).devices()
    assert [environment["TPU_SKIP_MDS_QUERY"] for environment in seen] == ["1"]


@pytest.mark.compile
@pytest.mark.parametrize("chip", targets.CHIPS, ids=lambda chip: chip.name)
def test_the_compilers_know_every_target(chip):
    if isinstance(chip, targets.Tpu) and not find_spec("libtpu"):
        pytest.skip("the TPU compiler, libtpu, is not installed")
    assert [len(target.devices()) for target in targets.sizes(chip)] == [target.count for target in targets.sizes(chip)]


@pytest.mark.compile
@pytest.mark.parametrize("name", [chip.name for chip in targets.CHIPS if isinstance(chip, targets.Gpu)])
def test_pallas_knows_every_gpu_by_its_name(name):
    """JAX 0.11.2 and 0.12.0 lower a Triton kernel for an absent card only if its name is in a table of theirs."""
    from jax.experimental.pallas import triton

    def double(x, out):
        out[...] = 2 * x[...]

    mesh, whole = make_mesh(targets.parse(name).devices()), jax.P()
    x = jax.ShapeDtypeStruct((128,), jnp.float32, sharding=jax.NamedSharding(mesh, whole))
    kernel = pl.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype), compiler_params=triton.CompilerParams())
    sharded = jax.shard_map(kernel, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        assert "xla.gpu.triton" in jax.jit(sharded).lower(x).compile().as_text()

"""Each kernel alone, through the real compilers, in shapes that the full-size models do not reach."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import NamedSharding, PartitionSpec

from jaxinfer.kernels import Kernels, triton
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.experts.weights import ExpertWeights
from jaxinfer.kernels.recurrence.chunked import Tokens
from jaxinfer.kernels.recurrence.state import Chunks
from jaxinfer.layers.activation import ACTIVATIONS, ClampedGlu, Glu
from jaxinfer.parallel.mesh import make_mesh
from jaxinfer.plan import targets
from jaxinfer.plan.executable import Executable
from tests.kernels.packing import FORMS
from tests.plan import absent_tpus
from tests.plan.hlo import copies_of, kernel_calls

pytestmark = [pytest.mark.compile, pytest.mark.filterwarnings("ignore:Some donated buffers")]
CACHE_TOKENS, SWIGLU = 2**18, Glu("silu")


def lower(target, program):
    """`program(kernels, array)` gives a function and its abstract arguments, the first of which is donated."""
    mesh, whole = make_mesh(targets.parse(target).devices()), PartitionSpec()
    function, args = program(mesh.devices.item(), partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, whole)))
    sharded = jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(sharded, donate_argnums=0).lower(*args)


def attention(tokens, heads, kv_heads, size, dtype="bfloat16", cache=CACHE_TOKENS, kv_cache_dtype="auto", **rest):
    def program(device, array):
        kernels, spec = (
            Kernels.select("auto", device, jnp.dtype(dtype)).with_cache(kv_cache_dtype),
            AttentionSpec(heads, kv_heads, size, 0.1, **rest),
        )
        page_size = kernels.attention_backend(spec).page_size(256, 2**17)
        pool = kernels.pool_shape(spec, cache // page_size, page_size)
        q, k = (array((tokens, count, size), dtype) for count in (heads, kv_heads))
        shapes = (tokens,), (tokens,), (257,), (256,), (256, 2**17 // page_size), (1,)
        layout = Layout(*(array(shape, jnp.int32) for shape in shapes))
        v, sinks = None if spec.latent_dim else k, array((heads,), dtype) if spec.sinks else None

        def function(pool, q, k, v, layout, sinks):
            return kernels.attention(q, k, v, pool, layout, spec, sinks)

        return function, (array(pool.shape, pool.dtype), q, k, v, layout, sinks)

    return program


def recurrence(tokens, spec, drafts):
    def program(device, array):
        kernels = Kernels.select("auto", device, jnp.bfloat16)
        state = jax.tree.map(lambda like: array(like.shape, like.dtype), spec.state_shape(64, drafts))
        keys, gates = array((tokens, spec.key_heads, spec.key_dim), "float32"), array((tokens, spec.heads), "float32")
        values = array((tokens, spec.heads, spec.value_dim), "float32")
        inputs = Tokens(keys, keys, values, gates, gates if spec.corrects else None)
        chunks = Chunks(*(array((size,), jnp.int32) for size in (tokens, 33, 32, 32)))
        return lambda state, inputs, chunks: kernels.recur(inputs, state, chunks), (state, inputs, chunks)

    return program


def dense(tokens, outputs, inputs, form, dtype="bfloat16"):
    def program(device, array):
        def function(x, weights):
            return Kernels.select("auto", device, jnp.dtype(dtype)).linear(x, weights)

        return function, (array((tokens, inputs), dtype), packed(form, (outputs, inputs), device, array))

    return program


def packed(form, shape, device, array):
    if form is None:
        return array(shape, "bfloat16")
    lazy = FORMS[form].lazy(shape, np.random.default_rng(0), turned=device.platform == "tpu")
    return jax.tree.map(lambda part: array(part.shape, part.dtype), lazy)


def experts(tokens, count, hidden, width, dtype="bfloat16", bias=False, activation=SWIGLU, form=None):
    def program(device, array):
        matrices = (count, 2 * width, hidden), (count, hidden, width)
        biases = [array(shape[:2], dtype) if bias else None for shape in matrices]
        stacks = [packed(form, shape, device, array) if form else array(shape, dtype) for shape in matrices]
        weights = ExpertWeights(*stacks, *biases)
        function = partial(Kernels.select("auto", device, jnp.dtype(dtype)).experts, activation=activation)
        routing = array((tokens, 6), jnp.int32), array((tokens, 6), jnp.float32)
        return function, (array((tokens, hidden), dtype), *routing, weights)

    return program


EVERYWHERE = {
    "size_64_window": attention(16, 9, 3, 64, window=128),
    "size_80_float32": attention(256, 4, 4, 80, "float32"),
    "size_128_group_7": attention(1024, 28, 4, 128),
    "size_128_twelve_kv_heads": attention(1, 36, 12, 128),
    "size_256": attention(1024, 16, 8, 256),
    "size_256_fp8": attention(64, 16, 8, 256, kv_cache_dtype="fp8"),
    "sinks": attention(16, 64, 8, 64, sinks=True),
    "sinks_one_head_fp8": attention(512, 8, 1, 64, kv_cache_dtype="fp8", cache=2**20, sinks=True, window=128),
    "latent": attention(256, 128, 1, 576, latent_dim=512),
    "latent_two_heads_fp8": attention(1, 2, 1, 576, kv_cache_dtype="fp8", latent_dim=512),
    "width_1728_bias": experts(128, 64, 2560, 1728, bias=True),
    "width_96_float32": experts(16, 128, 2048, 96, "float32"),
    "experts_mxfp4": experts(256, 32, 2880, 1440, bias=True, form="mxfp4"),
    "experts_gptq_act_order": experts(8, 16, 2048, 704, form="gptq_act_order"),
    "dense_awq": dense(1024, 8192, 28672, "awq"),
    "dense_fp8_in_blocks_float32": dense(1, 2112, 7168, "fp8_in_blocks", "float32"),
    "dense_fp8_by_row": dense(16, 16384, 4096, "fp8_by_row"),
}
ON_GPUS = {
    "experts_awq_float32": experts(1024, 8, 1024, 1024, "float32", form="awq"),
}


@pytest.mark.parametrize(
    ("target", "name"),
    [pytest.param("v6e-1", name, marks=absent_tpus.needs_libtpu) for name in EVERYWHERE]
    + [("rtx4090", name) for name in EVERYWHERE | ON_GPUS],
)
def test_compiles_without_copying_the_pool_or_the_experts(target, name):
    executable = Executable.of(lower(target, (EVERYWHERE | ON_GPUS)[name]).compile())
    assert kernel_calls(executable) or (target, name) == ("v6e-1", "dense_fp8_by_row")  # which XLA unpacks by itself
    assert executable.temp_bytes < 100e6  # every pool is larger
    if name.startswith(("width", "experts", "dense")):  # attention has no weights
        assert not copies_of(executable, "weights")


@pytest.mark.parametrize("name", EVERYWHERE)
def test_lowers_for_a_tpu_without_its_compiler(name):
    [device] = absent_tpus.devices("v6e-1")
    function, args = EVERYWHERE[name](device, jax.ShapeDtypeStruct)
    mesh, whole = make_mesh([device]).abstract_mesh, PartitionSpec()
    sharded = jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    has_kernel = "@tpu_custom_call" in absent_tpus.lower(mesh, jax.jit(sharded), *args)
    assert has_kernel == (name != "dense_fp8_by_row")  # which XLA unpacks by itself


@pytest.mark.parametrize("activation", [*map(Glu, ACTIVATIONS), ClampedGlu(7.0, 1.702)], ids=str)
def test_every_activation_can_be_lowered_for_a_gpu(activation):
    assert lower("h100", experts(1, 8, 64, 64, activation=activation)).as_text().count("__gpu$xla.gpu.triton") == 2


def test_the_compiler_would_refuse_a_kernel_too_large_for_shared_memory(monkeypatch):
    monkeypatch.setattr(triton, "TILE_BYTES", 4 * triton.TILE_BYTES)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"[Ss]hared memory"):
        lower("rtx4090", experts(1024, 8, 2560, 1728)).compile()


@pytest.mark.parametrize("target", [pytest.param("v6e-1", marks=absent_tpus.needs_libtpu), "h100"])
def test_a_transposed_weight_would_be_noticed(target):
    def program(device, array):
        function, args = experts(1, 8, 1024, 1024)(device, array)
        return lambda x, chosen, gates, weights: function(
            x, chosen, gates, weights._replace(down=weights.down.mT)
        ), args

    [copy] = copies_of(Executable.of(lower(target, program).compile()), "weights")
    assert copy.startswith("weights.down")


def triton_code(program, monkeypatch, capsys):
    monkeypatch.setattr(pl, "pallas_call", partial(pl.pallas_call, debug=True))
    lower("h100", program)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "program", [attention(1, 32, 8, 128, cache=2**21), experts(1, 256, 7168, 2048)], ids=["pool", "experts"]
)
def test_arrays_of_more_than_2_to_the_31_elements_get_64_bit_offsets(program, monkeypatch, capsys):
    code = triton_code(program, monkeypatch, capsys)
    loop_bodies = re.findall(r"scf\.for.*?scf\.yield", code, re.S)
    wide = [re.findall(r"tt\.addptr .*ptr<bf16>>, tensor<\w+xi64>", body) for body in loop_bodies]
    assert [len(loads) for loads in wide] in ([2], [1, 1])  # keys and values; gate and up, then down


def test_an_fp8_pool_of_2_to_4_gib_is_within_reach_of_the_offsets():
    kernels = Kernels.select("gpu", jax.devices("cpu")[0], jnp.bfloat16).with_cache("fp8")
    pool = kernels.pool_shape(AttentionSpec(32, 8, 128, 0.1), 3 * 2**15, 16)
    assert pool.size * pool.dtype.itemsize == 3 * 2**30 and triton.can_index(pool)


@pytest.mark.parametrize("name", ["size_80_float32", "width_96_float32"])
def test_float32_dots_are_not_tf32(name, monkeypatch, capsys):
    dots = re.findall(r"tt\.dot .*", triton_code(EVERYWHERE[name], monkeypatch, capsys))
    assert dots and not any("tf32" in dot for dot in dots)

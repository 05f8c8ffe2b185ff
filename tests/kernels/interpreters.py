"""What it takes to run the accelerator kernels on a CPU, as strictly as the hardware would."""

import functools
import inspect
import types

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as ragged

from jaxinfer.kernels import triton
from jaxinfer.kernels.attention import tpu as tpu_attention

# Three forms in JAX's kernel that its own interpreter lacks, and their equivalents.
SUBSTITUTIONS = (
    (".wait().reshape(", ".wait()[...].reshape("),
    ("ref.bitcast(jnp.uint32)", "pltpu.bitcast(ref, jnp.uint32)"),
    (
        "pltpu.store(ref, val, mask=jnp.logical_and(iota >= start, iota < end))",
        "ref[...] = jnp.where((iota >= start) & (iota < end), val, ref[...])",
    ),
)


jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
"""These programs run once or twice, so optimising them would take longer than it saves."""


@functools.cache
def ragged_attention(interpret):
    source = inspect.getsource(ragged)
    for old, new in SUBSTITUTIONS:
        assert source.count(old) == 1, f"JAX's kernel has changed around {old}"
        source = source.replace(old, new)
    source = source.replace("pl.pallas_call(", "functools.partial(pl.pallas_call, interpret=INTERPRET)(")
    module = types.ModuleType("interpretable_ragged_attention")
    module.INTERPRET = interpret
    exec(source, module.__dict__)
    return module.ragged_paged_attention


def spoilt_if_outside(value, ref, index, mask):
    """The interpreter clamps an index that is out of bounds, where a card would fault. This makes it show."""
    outside = functools.reduce(
        jnp.logical_or, [(at < 0) | (at >= size) for at, size in zip(index, ref.shape, strict=True)]
    )
    return jnp.where((outside & mask).any(), 2**30 if value.dtype == jnp.int32 else jnp.nan, value)


def install(monkeypatch):
    load, store = triton.load, triton.store

    def strict_load(ref, index, mask):
        return spoilt_if_outside(load(ref, index, mask), ref, index, mask)

    def strict_store(ref, index, value, mask):
        store(ref, index, spoilt_if_outside(value, ref, index, mask), mask)

    monkeypatch.setattr(triton, "load", strict_load)
    monkeypatch.setattr(triton, "store", strict_store)
    monkeypatch.setattr(tpu_attention, "ragged_paged_attention", ragged_attention(interpret=True))

"""What it takes to run the accelerator kernels on a CPU, as strictly as the hardware would."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxinfer.kernels import triton
from jaxinfer.kernels.hardware import PROCESSOR, Hardware
from jaxinfer.kernels.tiles import TileTable

jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
"""These programs run once or twice, so optimising them would take longer than it saves."""


def stand_in(backend, cores=4):
    """The hardware that a back end's module is written for, with a CPU in its place."""
    platform = backend.__name__.rpartition(".")[2]
    return Hardware("cpu") if platform == "xla" else Hardware(platform, interpret=True, cores=cores)


def as_hopper(card):
    return replace(card, compute_capability=(9, 0), shared_memory=227 * 1024)


def processor(vector_registers, multiplies_bfloat16=False):
    """A CPU, whatever this one has."""
    features = {"vector_registers": vector_registers, "multiplies_bfloat16": multiplies_bfloat16}
    return Hardware("cpu", tiles=TileTable({PROCESSOR: features}))


def spoilt_if_outside(value, ref, index, mask):
    """The interpreter clamps an index that is out of bounds, where a card would fault. This makes it show."""
    outside = functools.reduce(
        jnp.logical_or, [(at < 0) | (at >= size) for at, size in zip(index, ref.shape, strict=True)]
    )
    spoilt = {"int32": 2**30, "int16": 0x7F7F}.get(value.dtype.name, jnp.nan)  # the second is two NaNs in fp8
    return jnp.where((outside & mask).any(), spoilt, value)


def install(monkeypatch):
    load, store = triton.load, triton.store

    def strict_load(ref, index, mask):
        return spoilt_if_outside(load(ref, index, mask), ref, index, mask)

    def strict_store(ref, index, value, mask):
        store(ref, index, spoilt_if_outside(value, ref, index, mask), mask)

    monkeypatch.setattr(triton, "load", strict_load)
    monkeypatch.setattr(triton, "store", strict_store)

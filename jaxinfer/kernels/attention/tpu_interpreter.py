"""JAX's TPU attention kernel, made to run on a CPU.

It has no `interpret` argument, and uses three forms that Pallas's interpreter lacks. So a second copy of its module is
built in memory, with those forms replaced by their equivalents. A TPU runs the original.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel

from jaxinfer.errors import InvalidOption

SUBSTITUTIONS = {
    ".wait().reshape(": ".wait()[...].reshape(",
    "ref.bitcast(jnp.uint32)": "pltpu.bitcast(ref, jnp.uint32)",
    "pltpu.store(ref, val, mask=jnp.logical_and(iota >= start, iota < end))": (
        "ref[...] = jnp.where((iota >= start) & (iota < end), val, ref[...])"
    ),
    "pl.pallas_call(": "interpreted_call(",
}


@cache
def interpreted_attention(interpret: Any = True) -> Callable[..., Any]:
    """`ragged_paged_attention`. `interpret` is as in `pallas_call`."""
    source = inspect.getsource(kernel)
    for old, new in SUBSTITUTIONS.items():
        if source.count(old) != 1:
            raise InvalidOption(f"kernels='tpu' cannot run on a CPU with this JAX, whose kernel has changed at {old}")
        source = source.replace(old, new)
    module = ModuleType("interpreted_ragged_paged_attention")
    vars(module)["interpreted_call"] = partial(pl.pallas_call, interpret=interpret)
    exec(source, vars(module))
    return module.ragged_paged_attention

"""Loops in the forms that XLA's CPU compiler makes fast."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

State = TypeVar("State")

_HARMFUL_PASSES = (
    "tree_reduction_rewriter",  # cuts a sum off from the slicing, widening and multiplying that feed it
    "cse_barrier_expander",  # drops barriers before fusing, so a matmul's input is computed again for every row
    "small-while-loop-hoisting",  # takes the loop over experts for a small one, and runs it on one thread
)
CPU_OPTIONS = {
    "xla_disable_hlo_passes": ",".join(_HARMFUL_PASSES),
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",  # the library is not given sums
    "xla_cpu_prefer_vector_width": 512,  # where the processor has it
}
CPU_MATMUL_OPTIONS = {
    **CPU_OPTIONS,
    "xla_cpu_enable_fast_math": True,
    **{f"xla_cpu_fast_math_honor_{what}": True for what in ("nans", "infs", "division", "functions")},
}
"""For programs that use `sums_in_one_loop`, which is vectorised only if additions may be reordered."""

IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
"""For a gather or a scatter that need not check its indices."""

INTERPRETER_OPTIONS = {"xla_cpu_copy_insertion_use_region_analysis": True}
"""Pallas's interpreter writes every block back, and XLA would otherwise copy a whole stack of experts for each."""


def for_each(wanted: Bool[Array, " count"], body: Callable[[Array, State], State], out: State) -> State:
    """Run `body(index, out)` where `wanted`. A branch within a loop over all would not be spread over threads."""
    indices = (jnp.cumsum(wanted) <= jnp.arange(len(wanted))[:, None]).sum(axis=1, dtype=jnp.int32)
    return lax.fori_loop(0, wanted.sum(), lambda turn, out: body(indices[turn], out), out)


def sums_in_one_loop(terms: Sequence[Float[Array, "*shape n"]]) -> list[Float[Array, "*shape"]]:
    """Each array's sum over its last axis. What the terms have in common is loaded and computed once."""
    zeros, axis = [np.float32(0)] * len(terms), terms[0].ndim - 1
    return lax.optimization_barrier(lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), [axis]))

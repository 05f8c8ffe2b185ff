"""A stand-in for `lax.ragged_all_to_all`, which a CPU lacks, written from its documentation."""

import jax
import jax.numpy as jnp
from jax import lax


class RaggedStandIn:
    """It notes what a real one would get wrong or hang on, and fills memory that was never written with NaN."""

    def __init__(self, monkeypatch):
        self.sent_rows, self.faults = [], []
        monkeypatch.setattr(lax, "ragged_all_to_all", self)
        monkeypatch.setattr(lax, "empty", garbage)

    def __call__(self, operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name):
        me, rows = lax.axis_index(axis_name), jnp.arange(len(output))
        fault = (input_offsets + send_sizes > len(operand)).any() | (output_offsets + send_sizes > len(output)).any()
        everyone = lax.all_gather((operand, input_offsets, send_sizes, output_offsets), axis_name)
        for theirs, starts, sizes, targets, expected in zip(*everyone, recv_sizes, strict=True):
            within = rows - targets[me]
            arriving = theirs.at[starts[me] + within].get(mode="clip")
            output = jnp.where(((within >= 0) & (within < sizes[me]))[:, None], arriving, output)
            fault |= sizes[me] != expected
        jax.debug.callback(self._note, send_sizes.sum(), fault)
        return output

    def _note(self, rows, fault):
        self.sent_rows.append(int(rows))
        self.faults.append(bool(fault))


def garbage(shape, dtype):
    """As bits, a row is NaN at its start and then chooses expert 0."""
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.full(shape, jnp.nan, dtype)
    return jnp.zeros(shape, dtype).at[:, 0].set(jnp.iinfo(dtype).max)

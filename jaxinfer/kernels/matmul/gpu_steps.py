"""One turn of the GPU matmul's loop, for each form of weight: load `depth` inputs, and add their products to the sums.

Sums are `[band, lanes]`. A lane is a column of the tensor cores' result, and usually stands for one row of the input.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.kernels import triton
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.matmul.gpu_codes import Decoder

FEWEST_LANES = 8  # of a tensor-core product
MOST_LANES_SCALED_LATE = 16  # beyond which the wider product costs more than scaling each weight

Sums = Float[Array, "band lanes"]


class Block(NamedTuple):
    """What a block multiplies: some rows of the input, and a band of one group's weight."""

    x: Any
    source: Int[Array, "lanes 1"]  # each lane's row of `x`
    live: Bool[Array, "lanes 1"]
    group: Int[Array, ""]
    output: Int[Array, "band 1"]  # rows of the weight
    inside: Bool[Array, "band 1"]  # those that it has
    reach: int  # inputs that all blocks together step over, which may be more than there are

    @property
    def dtype(self) -> DTypeLike:
        return triton.dtype_of(self.x)

    def inputs(self, column: Array, wanted: Array | bool = True) -> Array:
        present = triton.below(column, self.x.shape[1], self.reach)
        return triton.load(self.x, (self.source, column), self.live & present & wanted)

    def band(self, array: Any, entry: Array, inputs_an_entry: int = 1) -> Array:
        """Of a weight, or of its codes, scales or zero points."""
        present = triton.below(entry, array.shape[2], -(-self.reach // inputs_an_entry))
        return triton.load(array, (self.group, self.output, entry), self.inside & present)

    def by_row(self, array: Any) -> Float[Array, "band 1"]:
        return triton.load(array, (self.group, self.output, 0), self.inside)


@dataclass(frozen=True)
class Step:
    """For a weight of floats."""

    weight: Any
    height: int
    depth: int

    @property
    def lanes_a_row(self) -> int:
        return 1

    @property
    def lanes(self) -> int:
        return max(self.height * self.lanes_a_row, FEWEST_LANES)

    def add(self, sums: Sums, block: Block, start: Array) -> Sums:
        column = start + jnp.arange(self.depth)[None, :]
        x = block.inputs(column)
        return sums + triton.dot(block.band(self.weight, column).astype(x.dtype), x, transpose=True)

    def finish(self, sums: Sums, block: Block) -> Float[Array, "band rows"]:
        return sums


@dataclass(frozen=True)
class _PackedStep(Step):
    """A scale for a whole row is applied after the last turn."""

    decoder: Decoder
    hardware: Hardware

    @property
    def run(self) -> int:
        """The inputs of one turn that share a scale."""
        return min(self.weight.run or self.depth, self.depth)

    @property
    def runs(self) -> int:
        return self.depth // self.run

    @property
    def shifted(self) -> bool:
        """Whether something must be subtracted from the decoded codes."""
        return self.decoder.offset != 0 or self.weight.zeros is not None

    def planes(self, block: Block, start: Array) -> list[Float[Array, "band bytes"]]:
        weight = self.weight
        byte = lax.div(start, weight.planes) + jnp.arange(self.depth // weight.planes)[None, :]
        return self.decoder(block.band(weight.codes, byte, weight.planes), weight.kind, block.dtype, self.hardware)

    def columns(self, start: Array) -> tuple[Int[Array, "1 bytes"], list[Int[Array, "1 bytes"]]]:
        """Each byte's run within this turn, and the input that it meets in each plane."""
        planes = self.weight.planes
        byte, run_bytes = jnp.arange(self.depth // planes)[None, :], self.run // planes
        run = lax.div(byte, run_bytes)
        low = start + (byte if planes == 1 else run * self.run + lax.rem(byte, run_bytes))
        return run, [low + plane * run_bytes for plane in range(planes)]

    def by_run(self, array: Any, block: Block, start: Array) -> Float[Array, "band runs"]:
        """The scales or zero points of this turn."""
        if self.weight.run is None:
            return block.by_row(array)
        return block.band(array, lax.div(start, self.weight.run) + jnp.arange(self.runs)[None, :], self.weight.run)

    def shift(self, block: Block, start: Array, dtype: DTypeLike) -> Float[Array, "#band #runs"]:
        """What to add to the decoded codes. These are small integers times the unit, so `dtype` holds them exactly."""
        if self.weight.zeros is None:
            return jnp.full((1, 1), -self.decoder.offset, dtype)
        return self.by_run(self.weight.zeros, block, start).astype(dtype) * -self.decoder.unit - self.decoder.offset

    def finish(self, sums: Sums, block: Block) -> Float[Array, "band rows"]:
        if self.lanes_a_row > 1:
            sums = sums.reshape(len(sums), -1, self.lanes_a_row).sum(axis=2)
        if self.weight.run is None:
            sums *= block.by_row(self.weight.scales).astype(jnp.float32)
        return sums * (1 / self.decoder.unit)


class ScaledLate(_PackedStep):
    """Multiply by the bare codes, and apply scales and zero points to the products.

    That needs a product for each run. A few rows leave lanes idle, so each row gets one lane for each run of a turn,
    which holds that run's inputs and zeros elsewhere. One product then gives all the runs' sums side by side.
    """

    @property
    def lanes_a_row(self) -> int:
        return self.runs

    def add(self, sums: Sums, block: Block, start: Array) -> Sums:
        run_of_lane = lax.rem(jnp.arange(self.lanes), self.runs)[:, None]
        run_of_byte, columns = self.columns(start)
        xs = [block.inputs(column, run_of_byte == run_of_lane) for column in columns]
        product = reduce(jnp.add, map(partial(triton.dot, transpose=True), self.planes(block, start), xs))
        if self.shifted:  # (code + shift) . x = code . x + shift * sum(x)
            own_columns = start + run_of_lane * self.run + jnp.arange(self.run)[None, :]
            x_sums = block.inputs(own_columns).astype(jnp.float32).sum(axis=1)[None, :]
            shift = self._by_lane(self.shift(block, start, jnp.float32))
            product = triton.multiply_add(shift, x_sums, product, self.hardware)
        if self.weight.run is None:
            return sums + product
        scales = self._by_lane(self.by_run(self.weight.scales, block, start).astype(jnp.float32))
        return triton.multiply_add(product, scales, sums, self.hardware)

    def _by_lane(self, values: Float[Array, "#band #runs"]) -> Float[Array, "#band #lanes"]:
        band, runs = values.shape
        if runs in (1, self.lanes):
            return values
        return jnp.broadcast_to(values[:, None, :], (band, self.lanes // runs, runs)).reshape(band, -1)


class ScaledEarly(_PackedStep):
    """Make each weight's value, and multiply by that. Many rows share the cost."""

    def add(self, sums: Sums, block: Block, start: Array) -> Sums:
        planes, dtype = self.planes(block, start), block.dtype
        if self.shifted:
            shift = self._by_byte(self.shift(block, start, dtype))
            planes = [plane + shift for plane in planes]
        if self.weight.run is not None:  # in float32 if the scales are, so that a value is rounded once
            scales = self._by_byte(self.by_run(self.weight.scales, block, start))
            planes = [(plane * scales).astype(dtype) for plane in planes]
        _, columns = self.columns(start)
        for plane, column in zip(planes, columns, strict=True):
            sums += triton.dot(plane, block.inputs(column), transpose=True)
        return sums

    def _by_byte(self, values: Float[Array, "#band #runs"]) -> Float[Array, "#band #bytes"]:
        band, runs = values.shape
        if runs == 1:
            return values
        return jnp.broadcast_to(values[:, :, None], (band, runs, self.run // self.weight.planes)).reshape(band, -1)


def step_for(weight: Any, dtype: DTypeLike, height: int, depth: int, hardware: Hardware) -> Step:
    if not isinstance(weight, Packed):
        return Step(weight, height, depth)
    fields = weight, height, depth, Decoder.of(weight.kind, dtype), hardware
    late = ScaledLate(*fields)
    cheaper = late.lanes <= MOST_LANES_SCALED_LATE or (late.runs == 1 and not late.shifted)
    return late if cheaper else ScaledEarly(*fields)

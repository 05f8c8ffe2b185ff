"""Copy pieces of arrays from device to device.

Every step here runs on one device, so the two sides need share no mesh, and nothing passes through the host. Positions
are arguments, so layers and experts that are alike share their few small programs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxinfer_convert.pieces import Piece, within
from jaxinfer_convert.quantized.computed import Constant
from jaxinfer_convert.tensor import Box, Shape, Source


@dataclass(frozen=True, eq=False)
class Shard(Source):
    """One slice of an array, on each of the devices that hold it."""

    copies: Mapping[jax.Device, jax.Array]

    def fill(self, box: Box, out: np.ndarray) -> None:
        # JAX keeps the host's copy of an array for as long as the array, so it is a temporary that is fetched.
        cut = self.cut([np.arange(span.start, span.stop) for span in box])
        out[...] = np.asarray(cut).view(self.dtype)

    def cut(self, indices: Sequence[np.ndarray], transposed: bool = False, near: jax.Device | None = None) -> jax.Array:
        device = near if near in self.copies else next(iter(self.copies))
        picks = [
            None if np.array_equal(each, np.arange(size)) else each.astype(np.int32)
            for each, size in zip(indices, self.shape, strict=True)
        ]
        return _cut(self.copies[device], jax.device_put(picks, device), transposed)


def pieces_of(array: jax.Array | np.ndarray, dtype: np.dtype | None = None) -> list[Piece]:
    """`dtype` is what an array that is held as bits stands for."""
    if isinstance(array, np.ndarray):
        return [Piece.of(Constant(array))]
    shape = array.sharding.shard_shape(array.shape)
    return [Piece.of(Shard(shape, dtype or array.dtype, "", copies), box) for box, copies in _slices(array)]


def overwritten(array: jax.Array, dtype: np.dtype, pieces: Sequence[Piece]) -> jax.Array:
    """A copy of `array` with the pieces in it, rounded to `dtype`. It shares no memory with them."""
    shards = []
    for box, copies in _slices(array):
        device, *others = copies
        shard = jnp.copy(copies[device])  # which is donated, while the user may still hold `array`
        for piece in (part for each in within(pieces, box) for part in each.unbroken()):
            corner = np.array([here[0] for here in piece.here], np.int32)
            shard = _paste(shard, *jax.device_put((_values(piece, device), corner), device), piece.shape, dtype)
        shards += [shard, *(jax.device_put(shard, other) for other in others)]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, jax.block_until_ready(shards))


def _slices(array: jax.Array) -> list[tuple[Box, dict[jax.Device, jax.Array]]]:
    slices: dict[str, tuple[Box, dict[jax.Device, jax.Array]]] = {}
    for shard in array.addressable_shards:
        box = tuple(slice(*span.indices(size)[:2]) for span, size in zip(shard.index, array.shape, strict=True))
        slices.setdefault(str(box), (box, {}))[1][shard.device] = shard.data
    return list(slices.values())


def _values(piece: Piece, near: jax.Device) -> jax.Array | np.ndarray:
    return piece.source.cut(piece.there, piece.transposed, near) if isinstance(piece.source, Shard) else piece.read()


@partial(jax.jit, static_argnames="transposed")
def _cut(array: jax.Array, picks: list[jax.Array | None], transposed: bool) -> jax.Array:
    for axis, indices in enumerate(picks):
        if indices is not None:
            array = jnp.take(array, indices, axis, mode="clip")
    return array.mT if transposed else array


@partial(jax.jit, static_argnames=("shape", "dtype"), donate_argnames="shard")
def _paste(shard: jax.Array, values: jax.Array, corner: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
    held = lax.bitcast_convert_type(values.reshape(shape).astype(dtype), shard.dtype)
    return lax.dynamic_update_slice(shard, held, list(corner))

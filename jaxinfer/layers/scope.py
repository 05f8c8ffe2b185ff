"""How a layer gets its parameters: it asks a `Scope` for tensors, and declares them without reading any."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec
from jaxinfer_convert.quantized.lazy import as_quantized
from jaxinfer_convert.quantized.packed import Packed, pack, turn
from jaxinfer_convert.rules import Weights
from jaxinfer_convert.tensor import Source, Tensor

from jaxinfer.kernels import Kernels
from jaxinfer.layers.quantizer import Quantizer
from jaxinfer.layers.sharding import Shards, Split
from jaxinfer.parallel.mesh import MODEL, TENSOR

Role = Literal["matrix", "experts", "table", "other"]
"""A matrix is [out, in], experts are [experts, out, in] and a table is [vocab, hidden]. A back end may lay these
three out in its own way, so layers hand them to `Kernels` unopened."""

REPLICATED = PartitionSpec()


@dataclass(frozen=True, eq=False)
class Lazy:
    """The value of a parameter until it is loaded: fused, padded, and arranged so that `spec` cuts it evenly."""

    tensor: Tensor
    dtype: np.dtype
    spec: PartitionSpec
    role: Role
    as_bits: bool = False  # held in uint16; `kernels.linear` says why a CPU wants bfloat16 so

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def paths(self) -> tuple[str, ...]:
        """The dotted PyTorch paths of the modules that this parameter is made from."""
        return self.tensor.paths

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        return self.tensor.read(index, self.dtype)

    def __repr__(self) -> str:
        return f"Lazy({self.role}, {self.dtype}{list(self.shape)}, {self.spec})"


class Projection(NamedTuple):
    """A matrix of the checkpoint as a `Linear` holds it, alone or fused with others."""

    name: str  # canonical
    path: str  # PyTorch's
    shape: tuple[int, ...]
    rows: Split | None
    columns: Split | None


@dataclass(frozen=True)
class Scope:
    """A place in the canonical tree. Layers must not keep it: those that are alike have to compare equal."""

    weights: Weights
    shards: Shards
    kernels: Kernels
    prefix: str = ""
    quantizer: Quantizer | None = None
    projections: dict[int, list[Projection]] | None = None  # if given, each `Linear` enters its parts, by its `id`

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self.weights.take(self.prefix + name, shape)
        return self.quantizer(self.prefix + name, tensor) if self.quantizer else tensor

    def note(self, linear: object, parts: Mapping[str, Split | None], columns: Split | None = None) -> None:
        """`parts` are tensors that have been taken, with how their rows are dealt out."""
        if self.projections is not None:
            named = [(self.prefix + name, self.weights.taken[self.prefix + name], rows) for name, rows in parts.items()]
            found = [Projection(name, tensor.paths[0], tensor.shape, rows, columns) for name, tensor, rows in named]
            self.projections[id(linear)] = found

    def find(self, name: str) -> Source | None:
        return self.weights.find(self.prefix + name)

    def param(self, tensor: Tensor, role: Role, spec: PartitionSpec = REPLICATED) -> nnx.Param:
        """A large weight, held in the engine's type or, if it is quantised, as a `Packed` of lazy parts."""
        if role != "other" and self.kernels.takes_codes and (packed := self._packed(tensor, role, spec)):
            return nnx.Param(packed)
        return nnx.Param(self._lazy(tensor, np.dtype(self.kernels.dtype), spec, role))

    def float32(self, tensor: Tensor, spec: PartitionSpec = REPLICATED) -> nnx.Param:
        """A small weight whose precision matters: a norm, a bias or a router."""
        return nnx.Param(Lazy(tensor, np.dtype(np.float32), spec, "other"))

    def _packed(self, tensor: Tensor, role: Role, spec: PartitionSpec) -> Packed | None:
        if (quantized := as_quantized(tensor)) is None:
            return None
        *stacks, rows, columns = spec
        cuts = {None: 1, TENSOR: self.shards.tp, MODEL: self.shards.count}
        packed = pack(quantized, cuts[columns])
        if packed.run and role == "table":  # a look-up needs rows that lie whole and in order
            return None
        backend = self.kernels.choice("experts" if role == "experts" else "matmul").backend
        if backend == "tpu" and (packed.run or role == "experts"):
            packed, spec = turn(packed, cuts[rows], cuts[columns]), PartitionSpec(*stacks, columns, rows)
        order = packed.order and Lazy(packed.order, packed.order.dtype, PartitionSpec(*stacks, columns), role)
        return replace(jax.tree.map(lambda part: self._lazy(part, part.dtype, spec, role), packed), order=order)

    def _lazy(self, tensor: Tensor, dtype: np.dtype, spec: PartitionSpec, role: Role) -> Lazy:
        as_bits = self.kernels.native_cpu and dtype == jnp.bfloat16 and role != "other"
        return Lazy(tensor, dtype, spec, role, as_bits)

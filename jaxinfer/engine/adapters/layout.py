"""The slots' arrays: their shapes and shardings, and how a PEFT folder's factors are cut to fit them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P
from jaxinfer_convert.merging import FLOAT32, Changes, InMemory
from jaxinfer_convert.model_files import locate_adapter
from jaxinfer_convert.peft import Change, Peft
from jaxinfer_convert.tensor import Source

from jaxinfer.engine.adapters.slots import Adapter
from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption
from jaxinfer.kernels import Kernels
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.scope import Lazy, Projection
from jaxinfer.layers.sharding import Split, arrange
from jaxinfer.models.adapted import changes_to
from jaxinfer.models.decoder import Layer, root_scope
from jaxinfer.models.loading import abstract_weights
from jaxinfer.parallel.mesh import MODEL

DEFAULT_RANK, DEFAULT_SLOTS = 16, 4
_REMEDY = "give its folder as the model instead, which merges it"


@dataclass(frozen=True)
class AdapterLayout:
    config: ModelConfig
    kernels: Kernels
    slots: int
    rank: int
    linears: dict[int, dict[str, list[Projection]]]  # by layer and dotted path: the parts of each that has slots
    left_out: list[Projection]  # by `lora_target_modules`
    permanent: Peft | None = None  # every token gets this one, and no other can be loaded

    @classmethod
    def of(cls, config: ModelConfig, options: EngineOptions, mesh: Mesh | AbstractMesh, kernels: Kernels) -> Self:
        rank = options.max_lora_rank or max(
            (Peft(locate_adapter(path), path).rank or 1 for path in options.adapters.values()), default=DEFAULT_RANK
        )
        slots = options.max_loras or min(len(options.adapters) or DEFAULT_SLOTS, DEFAULT_SLOTS)
        linears: dict[int, dict[str, list[Projection]]] = {index: {} for index in range(config.layers)}
        targets = [target for target in options.lora_target_modules if target != "all"]
        every_target, unmatched, left_out = not targets or "all" in options.lora_target_modules, set(targets), []
        for index, path, parts in _linears(config, mesh, kernels):
            matched = {name for name in targets for part in parts if f".{part.path}".endswith(f".{name}")}
            unmatched -= matched
            if matched or every_target:
                linears[index][path] = parts
            else:
                left_out += parts
        if unmatched:
            raise InvalidOption(f"lora_target_modules has {min(unmatched)}, which is no linear module of a layer")
        return cls(config, kernels, slots, rank, linears, left_out)

    @property
    def lazy_params(self) -> dict[int, Any]:
        """The `Factors` of each linear. They have shapes and no contents."""
        dtype = np.dtype(self.kernels.dtype)

        def stack(split: Split | None, size: int, *parts: int) -> Lazy:
            shape = (*parts, self.slots, self.rank, split.rows.size if split else size)
            spec = P(*[None] * (len(shape) - 1), MODEL if split else None)
            as_bits = self.kernels.native_cpu and dtype == jnp.bfloat16
            return Lazy(Source(shape, dtype, "slots"), dtype, spec, "other", as_bits)

        def factors(parts: list[Projection]) -> dict[str, Any]:
            a = stack(parts[0].columns, parts[0].shape[1], len(parts))
            return {"a": a, "b": [stack(part.rows, part.shape[0]) for part in parts]}

        return jax.tree.map(factors, self.linears, is_leaf=lambda node: isinstance(node, list))

    def read(self, peft: Peft) -> Adapter:
        """Its arrays follow the leaves of `lazy_params`: [parts, own rank, width], or None where it changes nothing."""
        for name, change in peft.changes.items():
            if unserved := _unserved(change):
                raise peft.error(f"{unserved} in {name}, which a slot cannot hold; {_REMEDY}")
        if peft.rank > self.rank:
            raise peft.error(f"has the rank {peft.rank}, but the slots have {self.rank}; raise max_lora_rank")
        changes, arrays = changes_to(self.config, peft), []
        for parts in jax.tree.leaves(self.linears, is_leaf=lambda node: isinstance(node, list)):
            pairs = [_pair(changes, part) for part in parts]
            arrays += [_stacked([a for a, _ in pairs]), *(_stacked([b]) for _, b in pairs)]
        for part in self.left_out:
            if changes.touches(part.name, part.shape):
                raise peft.error(f"changes {part.path}, which lora_target_modules leaves out")
        if unused := changes.unused():
            raise peft.error(f"changes {unused[0]}, which has no slots in this model; if it is the base, {_REMEDY}")

        digest, largest = hashlib.sha256(), float(jnp.finfo(self.kernels.dtype).max)
        for array in arrays:
            if array is not None and not (np.abs(array) <= largest).all():  # 0 * NaN would reach other requests
                raise peft.error("has values that are not finite")
            digest.update(b"none" if array is None else repr(array.shape).encode() + array.tobytes())
        return Adapter(digest.digest(), tuple(arrays))


def _linears(
    config: ModelConfig, mesh: Mesh | AbstractMesh, kernels: Kernels
) -> Iterator[tuple[int, str, list[Projection]]]:
    """Layers that are alike must compare equal, so they keep no names. Building them again shows those."""
    config = replace(config, scheme=None, quantizer=None)
    projections: dict[int, list[Projection]] = {}
    scope = replace(root_scope(config, abstract_weights(config), mesh, kernels), projections=projections)
    for index in range(config.layers):
        for path, module in nnx.iter_graph(Layer(scope / "layers" / index, config, index)):
            if isinstance(module, Linear):
                yield index, ".".join(map(str, path)), projections[id(module)]


def _unserved(change: Change) -> str | None:
    if change.magnitude:
        return "has DoRA"
    if change.tokens:
        return "has trainable tokens"
    if change.replacement:
        return "has a whole tensor (modules_to_save, a bias or an embedding)"
    return None if change.a else "has lora_bias"


def _pair(changes: Changes, part: Projection) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
    """A and the transpose of B, with their columns in the devices' order."""
    if (found := changes.find(part.name, part.shape)) is None:
        return None, None
    rule, (change,) = found
    b, a = (factor[0] for factor in change.factors())
    if (len(b), a.shape[1]) != (shape := rule.source_shape(part.shape)):
        problem = f"{part.path} has the shape {list(shape)}, and not {[len(b), a.shape[1]]}"
        raise changes.peft.error(f"does not fit this model: {problem}")
    b = rule.apply([InMemory.of(b, b.shape)]).read()
    return _dealt(a, part.columns), _dealt(b.T, part.rows)


def _dealt(factor: np.ndarray, split: Split | None) -> np.ndarray:
    return arrange([(InMemory.of(factor, factor.shape), split)], axis=1).read() if split else factor


def _stacked(factors: list[Any]) -> np.ndarray | None:
    if not (present := [factor for factor in factors if factor is not None]):
        return None
    stack = np.zeros((len(factors), max(map(len, present)), present[0].shape[1]), FLOAT32)
    for place, factor in zip(stack, factors, strict=True):
        if factor is not None:
            place[: len(factor)] = factor
    return stack

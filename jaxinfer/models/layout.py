"""The three forms that a model's weights take: a checkpoint's, the canonical one, and a param tree for some mesh.

The layers and the family's rules already say how each is made from the one before. Built over tensors that have
shapes but no contents, they say it for any weights.
"""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jaxinfer_convert.pieces import Contents, Piece, backwards, forwards
from jaxinfer_convert.quantized.packed import Packed
from jaxinfer_convert.rules import Weights
from jaxinfer_convert.tensor import Shape, Tensor

from jaxinfer.errors import InvalidOption
from jaxinfer.kernels import Kernels
from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.families import FAMILIES
from jaxinfer.models.trainable import plain_decoder

TRAINABLE_ROOT = "decoder"


@dataclass(frozen=True)
class Given:
    """An array of the caller's."""

    array: np.ndarray | jax.Array
    pieces: Sequence[Piece]

    @property
    def shape(self) -> Shape:
        return self.array.shape

    def repeats(self, other: "Given") -> bool:
        """PyTorch lists a tied table under both of its names. Arrays on a device are not fetched to be compared."""
        on_host = isinstance(self.array, np.ndarray) and isinstance(other.array, np.ndarray)
        return self.array is other.array or (on_host and np.array_equal(self.array, other.array))


class Layout:
    """`leaves` are the param tree's, by dotted path, as floats. They are made of the canonical `tensors`."""

    def __init__(self, config: ModelConfig, mesh: Mesh | AbstractMesh, kernels: Kernels, dp_attention: bool) -> None:
        self._config = replace(config, quantizer=None)
        weights = Weights(None, [], config.family)
        self.leaves = _leaves(Decoder(self._config, weights, mesh, kernels, dp_attention))
        self.tensors = weights.taken
        self._checkpoint = Weights(None, FAMILIES[config.family].rules(config), config.family)

    def from_trainable(self, given: Mapping[str, Given], whole: bool = False) -> Contents:
        """The canonical tensors in some leaves of `load_model`'s state, or with `whole`, in all."""
        for name, array in given.items():
            if name not in self._trainable_leaves:
                raise _unknown(name, self._trainable_leaves)
            _check_shape(name, array.shape, [self._trainable_leaves[name].shape])
        if whole and (missing := self._trainable_leaves.keys() - given.keys()):
            raise InvalidOption(f"this model lacks {min(missing)}, which the engine has; load the same model in both")
        return backwards((self._trainable_leaves[name], array.pieces) for name, array in given.items())

    def from_checkpoint(self, given: Mapping[str, Given]) -> Contents:
        """The canonical tensors in some of a checkpoint's. Those that loading would leave unread are passed over."""
        for name in given:
            if name not in self._targets and not self._checkpoint.drops(name):
                raise _unknown(name, self._targets)
        stored = {name: array.pieces for name, array in given.items()}
        targets = dict.fromkeys(target for name in given for target in self._targets.get(name, ()))
        return {target: forwards(self._form(target, given), stored) for target in targets}

    def _form(self, target: str, given: Mapping[str, Given]) -> Tensor:
        """The way to make `target` that has the names and shapes given."""
        shapes: dict[str, list[Shape]] = {}
        fitting: dict[str, Tensor] = {}
        for form in self._forms[target]:
            for source in form.sources:
                if source.name in given:
                    shapes.setdefault(source.name, []).append(source.shape)
                    if source.shape == given[source.name].shape:
                        fitting.setdefault(source.name, form)
        for name, wanted in shapes.items():
            _check_shape(name, given[name].shape, wanted)
        first, *others = fitting
        for other in others:
            if fitting[other] is not fitting[first] and not given[other].repeats(given[first]):
                raise InvalidOption(f"{first} and {other} are the same weight in this model; pass only one of them")
        return fitting[first]

    @cached_property
    def _forms(self) -> dict[str, list[Tensor]]:
        return {name: self._checkpoint.forms(name, tensor.shape) for name, tensor in self.tensors.items()}

    @cached_property
    def _targets(self) -> dict[str, list[str]]:
        """For each name that a checkpoint may have, the canonical tensors that it goes into."""
        targets: dict[str, list[str]] = {}
        for target, forms in self._forms.items():
            for source in (source for form in forms for source in form.sources):
                targets.setdefault(source.name, []).append(target)
        return targets

    @cached_property
    def _trainable_leaves(self) -> dict[str, Tensor]:
        decoder = plain_decoder(self._config, Weights(None, [], self._config.family), np.float32)
        return {f"{TRAINABLE_ROOT}.{name}": tensor for name, tensor in _leaves(decoder).items()}


def by_path(tree: Any) -> dict[str, Any]:
    """The leaves of nested dicts, under dotted paths. A quantised weight counts as one."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, Packed))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _leaves(decoder: Decoder) -> dict[str, Tensor]:
    return {name: lazy.tensor for name, lazy in by_path(nnx.to_pure_dict(nnx.state(decoder))).items()}


def _unknown(name: str, known: Collection[str]) -> InvalidOption:
    (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
    return InvalidOption(f"the model has no weight {name}; the nearest name is {nearest}")


def _check_shape(name: str, shape: Shape, wanted: Sequence[Shape]) -> None:
    if shape not in wanted:
        raise InvalidOption(f"{name} has shape {shape}, but the model needs {wanted[0]}")

"""Change the weights of a running engine, and read them back."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxinfer_convert.pieces import Contents, forwards
from jaxinfer_convert.quantized.packed import Packed
from jaxinfer_convert.tensor import FLOATS

from jaxinfer.engine.params import Params, adopt_params
from jaxinfer.engine.programs import Programs
from jaxinfer.engine.shards import overwritten, pieces_of
from jaxinfer.errors import InvalidOption
from jaxinfer.models.layout import TRAINABLE_ROOT, Given, Layout, by_path

Change = Callable[[Params], None]
"""Edits the runner's tree in place, so that each old leaf is freed as its successor is made. Making a `Change` does all
the checking, and alters nothing."""


class LiveWeights:
    def __init__(self, programs: Programs) -> None:
        self._engine_config, self._lazy_params = programs.engine_config, programs.lazy_params

    def change_to(self, weights: Any) -> Change:
        """For anything that `LLM.update_params` takes."""
        if isinstance(weights, nnx.Module):
            weights = nnx.state(weights)
        if isinstance(weights, nnx.State):
            return self._change(self._layout.from_trainable(_given(by_path(nnx.to_pure_dict(weights)))))
        if isinstance(weights, Mapping) and TRAINABLE_ROOT in weights:
            return self._change(self._layout.from_trainable(_given(by_path(weights))))
        if isinstance(weights, Mapping) and any("." in str(name) for name in weights):
            return self._change(self._layout.from_checkpoint(_given(weights)))
        adopted = adopt_params(weights, self._lazy_params, self._engine_config.mesh)
        return lambda params: params.update(adopted)

    @cached_property
    def _layout(self) -> Layout:
        own = self._engine_config
        return Layout(own.model_config, own.mesh, own.kernels, own.dp_attention)

    def _change(self, contents: Contents) -> Change:
        lazies = by_path(self._lazy_params)
        edits = {name: pieces for name, leaf in self._layout.leaves.items() if (pieces := forwards(leaf, contents))}
        if not edits:
            raise InvalidOption("the model reads none of these weights, so there is nothing to update")
        for name in edits:
            if isinstance(lazies[name], Packed):
                path = lazies[name].codes.paths[0]
                raise InvalidOption(f"{path} is quantised, and takes no floats; leave it out, or load it unquantised")

        def change(params: Params) -> None:
            for name, pieces in edits.items():
                parent, key = _place(params, name)
                parent[key] = overwritten(parent[key], lazies[name].dtype, pieces)

        return change


def _given(arrays: Mapping[str, Any]) -> dict[str, Given]:
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray | jax.Array) or isinstance(array, jax.core.Tracer):
            raise InvalidOption(f"{name} is a {type(array).__name__}; pass a NumPy or JAX array, outside jax.jit")
        if array.dtype.name not in FLOATS:
            raise InvalidOption(f"{name} has the type {array.dtype}; use one of {', '.join(FLOATS)}")
        if isinstance(array, jax.Array) and array.is_deleted():
            raise InvalidOption(f"{name} has been deleted or donated; pass the array that took its place")
    return {str(name): Given(array, pieces_of(array)) for name, array in arrays.items()}


def _place(params: Params, path: str) -> tuple[Params, str | int]:
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in parents:
        params = params[key]
    return params, last

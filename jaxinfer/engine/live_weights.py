"""Change the weights of a running engine, and read them back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxinfer_convert.pieces import Assembled, Contents, backwards, forwards
from jaxinfer_convert.quantized.packed import Packed
from jaxinfer_convert.tensor import FLOATS, Tensor

from jaxinfer.engine.params import Params, adopt_params, stage_params
from jaxinfer.engine.programs import Programs
from jaxinfer.engine.shards import overwritten, pieces_of
from jaxinfer.errors import InvalidOption
from jaxinfer.layers.scope import Lazy
from jaxinfer.models import Decoder, ModelConfig, open_weights, read_config
from jaxinfer.models.layout import TRAINABLE_ROOT, Given, Layout, by_path
from jaxinfer.models.quantization import with_quantizer

_OF_THE_FILES = ("scheme", "quantizer", "notices", "has_mtp", "base")  # fields of a config that the step does not see

Change = Callable[[Params], None]
"""Edits the runner's tree in place, so that each old leaf is freed as its successor is made. Making a `Change` does all
the checking, and alters nothing."""


class LiveWeights:
    def __init__(self, programs: Programs) -> None:
        self._engine_config, self._lazy_params = programs.engine_config, programs.lazy_params

    def change_to(self, weights: Any) -> Change:
        """For anything that `LLM.update_params` takes."""
        if whole := isinstance(weights, nnx.Module):
            weights = nnx.state(weights)
        if isinstance(weights, nnx.State):
            return self._change(self._layout.from_trainable(_given(by_path(nnx.to_pure_dict(weights))), whole))
        if isinstance(weights, Mapping) and TRAINABLE_ROOT in weights:
            return self._change(self._layout.from_trainable(_given(by_path(weights))))
        if isinstance(weights, Mapping) and any("." in str(name) for name in weights):
            return self._change(self._layout.from_checkpoint(_given(weights)))
        adopted = adopt_params(weights, self._lazy_params, self._engine_config.mesh)
        return lambda params: params.update(adopted)

    def change_to_folder(self, folder: Path) -> Change:
        """Every byte is read first, so a damaged file cannot leave the model half changed."""
        own = self._engine_config
        self._check_merged()
        config = _config_like(own.model_config, folder)
        decoder = Decoder(config, open_weights(folder, config), own.mesh, own.kernels, own.dp_attention)
        old, new = by_path(self._lazy_params), by_path(nnx.to_pure_dict(nnx.state(decoder)))
        for name in old | new:
            if _form(old.get(name)) != _form(new.get(name)):
                raise InvalidOption(f"{folder} has {name} in another shape or quantisation than the running model")
        staged = stage_params(new, own.mesh)

        def change(params: Params) -> None:
            for name in old:
                parent, key = _place(params, name)
                parent[key] = jax.tree.map(lambda place: place(), staged.pop(name))

        return change

    def canonical(self, params: Params) -> dict[str, Tensor]:
        """The canonical tree, as lazy tensors that read the devices' `params`."""
        lazies, arrays = by_path(self._lazy_params), by_path(params)
        if path := _first_quantised(lazies.values()):
            raise InvalidOption(f"{path} is quantised, and cannot be saved; save floats, then convert with --quantize")
        leaves = self._layout.leaves.items()
        contents = backwards((leaf, pieces_of(arrays[name], lazies[name].dtype)) for name, leaf in leaves)
        tensors = dict(self._engine_config.tensors)  # an fp8 cache's scales stay as the checkpoint has them
        for name, pieces in contents.items():
            tensors[name] = Assembled(tensors[name].shape, pieces[0].source.dtype, name, pieces, tensors[name].paths)
        return tensors

    @cached_property
    def _layout(self) -> Layout:
        own = self._engine_config
        return Layout(own.model_config, own.mesh, own.kernels, own.dp_attention)

    def _check_merged(self) -> None:
        """New weights would hold the adapter already, and its slot would add it again."""
        if (adapters := self._engine_config.adapters) and adapters.permanent:
            raise InvalidOption("the running model is an adapter beside packed weights; restart with the new model")

    def _change(self, contents: Contents) -> Change:
        self._check_merged()
        lazies = by_path(self._lazy_params)
        edits = {name: pieces for name, leaf in self._layout.leaves.items() if (pieces := forwards(leaf, contents))}
        if not edits:
            raise InvalidOption("the model reads none of these weights, so there is nothing to update")
        if path := _first_quantised(lazies[name] for name in edits):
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


def _config_like(running: ModelConfig, folder: Path) -> ModelConfig:
    """The folder's, rounded as the running one is. What the step was compiled for must be the same."""
    if any(folder.glob("adapter_model.*")):
        raise InvalidOption(f"{folder} holds an adapter, and not a model's own weights; merge it with jaxinfer convert")
    config = read_config(folder)
    if quantizer := running.quantizer:
        config = with_quantizer(config, quantizer.kind, quantizer.skip)
    if running.long_rope:  # the engine chose by its context
        config = replace(config, rope=running.rope)
    for name in (field.name for field in fields(config) if field.name not in _OF_THE_FILES):
        if (theirs := getattr(config, name)) != (ours := getattr(running, name)):
            raise InvalidOption(f"{folder} has {name}={theirs!r}, but the running model has {ours!r}")
    return config


def _form(weight: Lazy | Packed | None) -> object:
    parts, structure = jax.tree.flatten(weight)
    return structure, [(part.shape, part.dtype) for part in parts]


def _first_quantised(weights: Iterable[Lazy | Packed]) -> str | None:
    return next((weight.codes.paths[0] for weight in weights if isinstance(weight, Packed)), None)


def _place(params: Params, path: str) -> tuple[Params, str | int]:
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in parents:
        params = params[key]
    return params, last

"""The compiled functions that turn images into embeddings, and bring those into a forward pass.

A step that holds an image is launched layer by layer, with these in between. Any other runs none of them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.engine.compiled import RANK, WHOLE, Program, Shape, abstract_input, put
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.params import Params
from jaxinfer.engine.sizes import bucket_for
from jaxinfer.engine.stack import module_function
from jaxinfer.kernels.loops import CPU_MATMUL_OPTIONS, INTERPRETER_OPTIONS
from jaxinfer.layers.batch import Batch
from jaxinfer.layers.vision import patches
from jaxinfer.layers.vision.mrope import MOST_IMAGES
from jaxinfer.layers.vision.tower import Vision
from jaxinfer.models.decoder import Hidden

Grids = Int[Array, "slots images 3"]
"""For M-RoPE: the start, rows and columns of each slot's images."""


class Shown(NamedTuple):
    """The images of one step, by its rows."""

    embeddings: Float[Array, "max_step_tokens streams*hidden"]  # as `Vision.leave` gives them; zeros for text
    ends: Int[Array, " max_step_tokens"]  # the row after the image's last; 0 for text


class Tower:
    """Layers that are alike share a program, and a view is padded to one of a few sizes."""

    def __init__(self, engine_config: EngineConfig, vision: Vision) -> None:
        self._mesh, self._config, kernels = engine_config.mesh, vision.config, engine_config.kernels
        self.buckets = engine_config.sizes.view_buckets(vision.config.most_tokens, not vision.config.image_size)
        options: Any = CPU_MATMUL_OPTIONS if kernels.native_cpu else kernels.hardware.interpret and INTERPRETER_OPTIONS
        program, graph = partial(Program, self._mesh, ins=WHOLE, outs=WHOLE, options=options), nnx.graphdef(vision)
        self._enter, self._leave = program(_method(graph, Vision.enter)), program(_method(graph, Vision.leave))
        graphs = [nnx.graphdef(layer) for layer in vision.layers]
        kinds = {kind: program(module_function(kind)) for kind in set(graphs)}
        self._layers = [kinds[kind] for kind in graphs]

    def __call__(self, params: Params, pixels: np.ndarray) -> Float[Array, "bucket streams*hidden"]:
        bucket = bucket_for(self._config.tokens(pixels), self.buckets)
        view = put(self._mesh, patches.cut(self._config, pixels, bucket), WHOLE)
        x, layout = self._enter(params, view)
        earlier = []
        for index, layer in enumerate(self._layers):
            x = layer(params["layers"][index], x, layout)
            if index in self._config.deepstack:
                earlier.append(x)
        return self._leave(params, x, earlier, view.places)

    def shapes(self, params: Params, bucket: int) -> tuple[list[Shape], Any]:
        """And the result. Both it and `params` are abstract."""
        blank = patches.blank(self._config, bucket)
        view = patches.Patches(*(abstract_input(self._mesh, WHOLE, part.shape, part.dtype) for part in blank))
        x, layout = self._enter.abstract_results(params, view)
        leaving = params, x, [x] * len(self._config.deepstack), view.places
        shapes = [Shape(f"patches, {bucket} tokens", self._enter, (params, view), tuned=True)]
        seen = set()
        for index, layer in enumerate(self._layers):
            args = params["layers"][index], x, layout
            if (kind := (layer, *jax.tree.leaves(args))) not in seen:
                seen.add(kind)
                shapes.append(Shape(f"tower layer {index} and its like, {bucket} tokens", layer, args, tuned=True))
        shapes.append(Shape(f"projector, {bucket} tokens", self._leave, leaving, tuned=True))
        return shapes, self._leave.abstract_results(*leaving)


class VisionPrograms:
    def __init__(self, engine_config: EngineConfig, vision: Vision) -> None:
        self.config, self.tower = vision.config, Tower(engine_config, vision)
        self._mesh, mesh, sizes = engine_config.mesh, engine_config.mesh, engine_config.sizes
        self.step_buckets = sizes.image_step_buckets(vision.config.most_tokens if vision.config.bidirectional else 1)
        width = (1 + len(vision.config.deepstack)) * engine_config.model_config.hidden_size
        blank = partial(_blank, sizes.max_step_tokens, width, engine_config.kernels.activation_dtype)
        self.blank = Program(mesh, blank, (), RANK)
        self.splice = Program(mesh, _splice, (RANK, WHOLE, RANK), RANK, donate=(0,))
        self.set_grids = Program(mesh, _set_grids, (RANK, RANK, WHOLE), RANK, donate=(0,))
        self._show = Program(mesh, _show, RANK, RANK)
        self._deepen = [Program(mesh, partial(_deepen, 1 + n), RANK, RANK) for n in range(len(self.config.deepstack))]

    def show(self, x: Hidden, batch: Batch, shown: Shown) -> tuple[Hidden, Batch]:
        """Put the images' embeddings in the place of their placeholders'."""
        x, ends = self._show(x, shown)
        return x, batch._replace(image_ends=ends) if self.config.bidirectional else batch

    def deepened(self, layers: list[Any], shown: Shown) -> list[Any]:
        """A decoder's compiled layers, of which the first few now add the deepstack to their outputs."""

        def call(layer: Callable[..., Any], deepen: Program, *args: Any) -> Any:
            x, *rest = layer(*args)
            return deepen(x, shown), *rest

        first = [partial(call, layer, deepen) for layer, deepen in zip(layers, self._deepen, strict=False)]
        return first + layers[len(first) :]

    def shapes(self, params: Params, grids: Grids | None) -> Iterator[Shape]:
        """The arguments are abstract."""
        shown, from_host = self.blank.abstract_results(), partial(abstract_input, self._mesh)
        yield Shape("no images", self.blank, ())
        for bucket in self.tower.buckets:
            shapes, embeddings = self.tower.shapes(params, bucket)
            yield from shapes
            yield Shape(f"splice, {bucket} tokens", self.splice, (shown, embeddings, from_host(RANK, (3,))))
        if grids is not None:
            yield Shape("grids", self.set_grids, (grids, from_host(RANK, (1,)), from_host(WHOLE, (MOST_IMAGES, 3))))

    def step_shapes(self, size: str, x: Hidden, batch: Batch) -> tuple[list[Shape], Batch]:
        """Those of `show` and `deepened`, and the batch that the layers then get. The arguments are abstract."""
        args = x, self.blank.abstract_results()
        shapes = [Shape(f"images, {size}", program, args) for program in (self._show, *self._deepen)]
        _, ends = self._show.abstract_results(*args)
        return shapes, batch._replace(image_ends=ends) if self.config.bidirectional else batch


def _method(graph: nnx.GraphDef, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(params: Params, *args: Any) -> Any:
        return method(nnx.merge(graph, params), *args)

    return call


def _blank(rows: int, width: int, dtype: Any) -> Shown:
    return Shown(jnp.zeros((rows, width), dtype), jnp.zeros(rows, jnp.int32))


def _splice(shown: Shown, embeddings: Array, run: Int[Array, "3"]) -> Shown:
    first_row, first_token, count = run
    offsets = jnp.arange(len(shown.ends)) - first_row
    inside = (offsets >= 0) & (offsets < count)
    own = embeddings.at[first_token + offsets].get(mode="clip").astype(shown.embeddings.dtype)
    return Shown(jnp.where(inside[:, None], own, shown.embeddings), jnp.where(inside, first_row + count, shown.ends))


def _show(x: Hidden, shown: Shown) -> tuple[Hidden, Int[Array, " tokens"]]:
    ends = shown.ends[: len(x)]
    return jnp.where((ends > 0)[:, None], _stream(shown, 0, x), x), ends


def _deepen(stream: int, x: Hidden, shown: Shown) -> Hidden:
    return x + _stream(shown, stream, x)


def _stream(shown: Shown, number: int, x: Hidden) -> Hidden:
    tokens, hidden = x.shape
    return lax.slice(shown.embeddings, (0, number * hidden), (tokens, (number + 1) * hidden))


def _set_grids(grids: Grids, slot: Array, own: Array) -> Grids:
    return grids.at[slot].set(own)

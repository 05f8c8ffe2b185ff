"""The decoder as a plain Flax module: the engine's own layers, with no mesh, no cache and no custom kernel."""

from dataclasses import replace
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxinfer_convert import resolve
from jaxinfer_convert.rules import Weights
from jaxtyping import Array, Float, Int

from jaxinfer.errors import InvalidOption, InvalidRequest
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.plain import PlainKernels
from jaxinfer.layers.batch import Batch, PageTable, Spans
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.embedding import make_batch
from jaxinfer.models.decoder import Decoder, Hidden
from jaxinfer.models.loading import log_notices, open_weights, read_config
from jaxinfer.parallel.mesh import ONE_DEVICE
from jaxinfer.weight_options import check_revision

DTYPES = ("float32", "bfloat16")

Logits = Float[Array, "*batch tokens vocab"]
HiddenStates = tuple[Float[Array, "*batch tokens hidden"], ...]


class Model(nnx.Module):
    """Its weights lie under `decoder`, as those of an engine on one device do. See docs/training.md."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder

    def __call__(
        self, ids: ArrayLike, mask: ArrayLike | None = None, *, hidden_states: bool = False
    ) -> Logits | tuple[Logits, HiddenStates]:
        """Float32 logits for `ids[*batch, tokens]`.

        `mask` is false for padding, which may lie anywhere, takes no position, and gets zeros. The hidden states are
        as transformers gives them: the embeddings, then each layer's output, the last of them after the final norm.
        """
        ids = jnp.asarray(ids)
        live = jnp.ones(ids.shape, bool) if mask is None else jnp.asarray(mask).astype(bool)
        _check_inputs(ids, live)
        shape = ids.shape
        ids, live = ids.reshape(-1, shape[-1]), live.reshape(-1, shape[-1])

        # No token sees a later one, so padding that is moved to the end of its row needs no mask.
        order = jnp.argsort(~live, axis=1)
        *states, last = self._states(jnp.take_along_axis(jnp.where(live, ids, 0), order, axis=1))
        rows = jnp.argsort(order, axis=1) + shape[-1] * jnp.arange(len(ids))[:, None]

        def put_back(x: Hidden) -> Array:
            return jnp.where(live[..., None], x[rows], 0).reshape(*shape, -1)

        head, table = self.decoder.head, self.decoder.embed.table
        final = put_back(head.norm(last))
        logits = head.project(final.reshape(ids.size, -1), table).reshape(*shape, -1)
        return (logits, (*map(put_back, states), final)) if hidden_states else logits

    def _states(self, ids: Int[Array, "seqs tokens"]) -> list[Hidden]:
        decoder, tokens = self.decoder, ids.ravel()
        states = [decoder.embed(tokens)]
        batch = _whole_sequences(decoder.config, *ids.shape)
        batch = batch._replace(layer_inputs=decoder.embed.layer_inputs(tokens, states[0]))
        memories: dict[int, Any] = {}
        for index, layer in enumerate(decoder.layers):
            owner = decoder.config.cache_owner(index)
            if layer.recurrence is not None:
                empty = layer.recurrence.spec.state_shape(rows=len(ids), drafts=0)
                memories[owner] = jax.tree.map(jnp.zeros_like, empty)
            x, memories[owner] = layer(states[-1], memories.get(owner), batch.through(0, index))
            states.append(x)
        return states


def load_model(
    model: str | PathLike[str],
    dtype: DTypeLike = "float32",
    *,
    revision: str | None = None,
    base_model: str | None = None,
) -> Model:
    """The text model of a hub id or a folder, on JAX's default device. Quantised weights are read as floats."""
    if (name := getattr(dtype, "__name__", str(dtype))) not in DTYPES:
        raise InvalidOption(f"dtype={dtype!r} is not known; use {' or '.join(DTYPES)}")
    check_revision(revision)
    where: dict[str, Any] = {"revision": revision, "base_model": base_model and str(base_model)}
    read_config(resolve(model, weights=False, **where))  # an unknown model is refused before the download
    folder = resolve(model, **where)
    config = read_config(folder)
    if not config.generates:
        raise InvalidOption(f"{model} has no language-model head to give logits; LLM can embed or score with it")
    weights = open_weights(folder, config)
    decoder = plain_decoder(config, weights, name)
    log_notices(config, weights)
    nnx.update(decoder, jax.tree.map(lambda lazy: jnp.asarray(lazy.read()), nnx.state(decoder)))
    return Model(decoder)


def plain_decoder(config: ModelConfig, weights: Weights, dtype: DTypeLike) -> Decoder:
    """What a `Model` holds, with its parameters still lazy."""
    kernels = PlainKernels(Hardware("cpu"), jnp.dtype(dtype))
    decoder = Decoder(config, weights, ONE_DEVICE, kernels)
    decoder.vision = None
    return decoder


def _whole_sequences(config: ModelConfig, seqs: int, length: int) -> Batch:
    if config.long_rope:
        config = replace(config, rope=config.long_rope.for_length(length))
    positions, slots = jnp.tile(jnp.arange(length), seqs), jnp.arange(seqs)
    spans = Spans(positions, length * jnp.arange(seqs + 1), jnp.full(seqs, length), jnp.array([seqs]), slots)
    no_pages = PageTable(jnp.zeros((seqs, 0), int), jnp.zeros_like(positions))
    return make_batch(config, spans, (no_pages,))


def _check_inputs(ids: Array, live: Array) -> None:
    if not jnp.issubdtype(ids.dtype, jnp.integer) or not ids.ndim or not ids.size:
        raise InvalidRequest(f"ids must be integers of shape [batch, tokens], not {ids.dtype}{list(ids.shape)}", "ids")
    if live.shape != ids.shape:
        raise InvalidRequest(f"mask has shape {list(live.shape)}, but ids have {list(ids.shape)}", "mask")

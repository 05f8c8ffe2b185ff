"""Routing left to XLA, on any device."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.routing.spec import Routing, RoutingSpec


def route(
    logits: Float[Array, "tokens experts"],
    selection_bias: Float[Array, " experts"] | None,
    live: Bool[Array, " tokens"],
    spec: RoutingSpec,
    hardware: Hardware,
) -> Routing:
    scores = jax.nn.sigmoid(logits) if spec.scoring == "sigmoid" else jax.nn.softmax(logits)
    merit = scores if selection_bias is None else scores + selection_bias
    if spec.top_groups < spec.groups:
        merit = _keep_best_groups(merit, spec)
    gates, chosen = lax.top_k(merit, spec.top_k)
    if selection_bias is not None:
        gates = jnp.take_along_axis(scores, chosen, axis=-1)
    if spec.renormalise:
        gates /= gates.sum(axis=-1, keepdims=True) + spec.renormalise_eps
    return Routing(jnp.where(live[:, None], chosen, -1), gates * spec.scale)


def _keep_best_groups(merit: Float[Array, "tokens experts"], spec: RoutingSpec) -> Float[Array, "tokens experts"]:
    groups = merit.reshape(len(merit), spec.groups, -1)
    _, best = lax.top_k(lax.top_k(groups, spec.group_top_k)[0].sum(axis=-1), spec.top_groups)
    eligible = (best[:, :, None] == jnp.arange(spec.groups)).any(axis=1)
    return jnp.where(eligible[:, :, None], groups, -jnp.inf).reshape(merit.shape)

"""Routing for NVIDIA GPUs in one launch, where XLA takes one for each of the scores, the sort and the weights.

A warp holds a token's scores in registers, and picks the best that is left, `top_k` times.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.kernels import triton
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.routing.spec import Routing, RoutingSpec


class Blocking(NamedTuple):
    warps: int  # and as many tokens


def route(
    logits: Float[Array, "tokens experts"],
    selection_bias: Float[Array, " experts"] | None,
    live: Bool[Array, " tokens"],
    spec: RoutingSpec,
    hardware: Hardware,
) -> Routing:
    tokens, experts = logits.shape
    default = Blocking(warps=1 if tokens <= hardware.cores else 4)
    warps = hardware.tiling("route", {"tokens": tokens, "experts": experts}, default, warps=(1, 2, 4, 8)).warps
    out = [jax.ShapeDtypeStruct((tokens, spec.top_k), dtype) for dtype in (jnp.int32, jnp.float32)]
    kernel = triton.launch(partial(_kernel, spec, warps), "route", out, (pl.cdiv(tokens, warps),), hardware, warps)
    return Routing(*kernel(logits, selection_bias, live))


def _kernel(spec: RoutingSpec, rows: int, logits: Any, selection_bias: Any, live: Any, chosen: Any, gates: Any) -> None:
    tokens, experts = logits.shape
    token, expert = pl.program_id(0) * rows + jnp.arange(rows)[:, None], jnp.arange(pl.next_power_of_2(experts))[None]
    real_token, real_expert = token < tokens, expert < experts

    values = jnp.where(real_expert, triton.load(logits, (token, expert), real_token & real_expert), -jnp.inf)
    if spec.scoring == "sigmoid":
        scores = jax.nn.sigmoid(values)
    else:
        weights = jnp.exp(values - values.max(axis=1, keepdims=True))
        scores = weights / weights.sum(axis=1, keepdims=True)
    merit = scores if selection_bias is None else scores + triton.load(selection_bias, (expert,), real_expert)
    if spec.top_groups < spec.groups:
        merit = jnp.where(_in_best_groups(merit, experts, spec), merit, -jnp.inf)

    choice = jnp.arange(pl.next_power_of_2(spec.top_k))[None, :]
    picks, shares = jnp.zeros((rows, choice.size), jnp.int32), jnp.zeros((rows, choice.size), jnp.float32)
    for rank, (share, pick) in enumerate(_best(merit, real_expert, spec.top_k)):
        if selection_bias is not None:
            share = jnp.where(expert == pick, scores, 0).sum(axis=1, keepdims=True)
        picks, shares = jnp.where(choice == rank, pick, picks), jnp.where(choice == rank, share, shares)
    if spec.renormalise:
        shares /= shares.sum(axis=1, keepdims=True) + spec.renormalise_eps

    inside = real_token & (choice < spec.top_k)
    triton.store(chosen, (token, choice), jnp.where(triton.load(live, (token,), real_token), picks, -1), inside)
    triton.store(gates, (token, choice), shares * spec.scale, inside)


def _in_best_groups(
    merit: Float[Array, "rows experts"], experts: int, spec: RoutingSpec
) -> Bool[Array, "rows experts"]:
    group = jnp.arange(pl.next_power_of_2(spec.groups))[None, :]
    group_of_expert = lax.div(jnp.arange(merit.shape[1]), experts // spec.groups)[None, :]
    members = group_of_expert[:, None, :] == group[:, :, None]  # [1, groups, experts]
    first, *others = (value for value, _ in _best(merit[:, None, :], members, spec.group_top_k))
    group_merit = sum(others, first).reshape(len(merit), -1)

    eligible = jnp.full(merit.shape, False)
    for _, pick in _best(group_merit, group < spec.groups, spec.top_groups):
        eligible |= group_of_expert == pick
    return eligible


def _best(
    values: Float[Array, "*rows size"], allowed: Bool[Array, "#*rows size"], count: int
) -> Iterator[tuple[Float[Array, "*rows 1"], Int[Array, "*rows 1"]]]:
    """The largest allowed values along the last axis, with their places. No place comes twice, even among NaNs."""
    size = values.shape[-1]
    place = jnp.arange(size)
    for _ in range(count):
        value = jnp.where(allowed, values, -jnp.inf).max(axis=-1, keepdims=True)
        pick = jnp.where(allowed & ~(values < value), place, size).min(axis=-1, keepdims=True)
        yield value, pick
        allowed &= place != pick

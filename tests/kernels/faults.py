"""Ways in which a kernel could go wrong on a device, though it is right under the interpreter."""

from dataclasses import replace

import jax.numpy as jnp

from jaxinfer.engine import startup
from jaxinfer.kernels.attention import gpu as attention
from jaxinfer.kernels.experts import gpu as experts
from jaxinfer.kernels.matmul import gpu as matmul
from jaxinfer.kernels.routing import gpu as routing


def check_at_start(setattr):
    """As an accelerator does."""
    setattr(startup, "needs_check", lambda kernels: True)


def attention_misses_a_key(setattr):
    attend = attention.attend

    def short_sighted(q, k, v, pool, layout, spec, *rest):
        return attend(q, k, v, pool, layout._replace(lengths=jnp.maximum(layout.lengths - 1, 1)), spec, *rest)

    setattr(attention, "attend", short_sighted)


def experts_do_not_compile(setattr):
    def fail(*_):
        raise NotImplementedError("Unimplemented primitive\nand pages of detail")

    setattr(experts, "experts", fail)


def routing_takes_the_worst(setattr):
    route = routing.route
    setattr(routing, "route", lambda logits, *rest: route(-logits, *rest))


def matmul_drops_the_scales(setattr):
    dense = matmul.dense

    def unscaled(x, weight, *rest):
        if hasattr(weight, "scales"):
            weight = replace(weight, scales=jnp.full_like(weight.scales, weight.scales.mean()))
        return dense(x, weight, *rest)

    setattr(matmul, "dense", unscaled)

"""Mixers that keep a state of fixed size in place of a cache: Gated DeltaNet and Mamba-2.

Both project, convolve, recur, normalise under a gate, and project back. Mamba's C, B and x are the queries, keys and
values here, and its groups the key heads.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxinfer.kernels.recurrence.chunked import Gates, Keys, Tokens, Values
from jaxinfer.kernels.recurrence.convolution import convolve
from jaxinfer.kernels.recurrence.state import RecurrenceSpec, State
from jaxinfer.layers.activation import ACTIVATIONS
from jaxinfer.layers.batch import Batch
from jaxinfer.layers.config import ModelConfig, RecurrentConfig
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.norm import RmsNorm
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.sharding import Split, arrange, split_heads
from jaxinfer.parallel.mesh import MODEL


class Recurrence(nnx.Module):
    """Each device has some key heads, with the heads that read them."""

    def __init__(self, scope: Scope, config: ModelConfig, own: RecurrentConfig) -> None:
        heads, key_heads = split_heads(own.heads, own.key_heads, scope.shards.count)
        keys, values = key_heads.times(own.key_dim), heads.times(own.value_dim)
        channels, corrects = {"q": keys, "k": keys, "v": values}, own.kind == "delta"

        def by_channel(kind: str, *rest: int) -> nnx.Param:
            parts = [(scope.take(f"conv.{name}.{kind}", rows.size, *rest), rows) for name, rows in channels.items()]
            return scope.float32(arrange(parts, axis=0), P(MODEL))

        self.qkvz = Linear.split_outputs(scope, config.hidden_size, channels | {"z": values}, own.bias)
        # These stay apart, since a checkpoint that quantises the others may leave them as floats.
        gates = dict.fromkeys(("step", "strength") if corrects else ("step",), heads)
        self.gates = Linear.split_outputs(scope, config.hidden_size, gates, own.bias)
        self.conv = by_channel("weight", 1, own.taps)
        self.conv_bias = by_channel("bias") if own.conv_bias else None
        self.log_rate = _dealt(scope, "log_rate", heads)
        self.step_bias = _dealt(scope, "step_bias", heads)
        self.out = Linear.split_inputs(scope / "out", values, config.hidden_size, own.bias)
        self.spec = RecurrenceSpec(heads.local, key_heads.local, own.key_dim, own.value_dim, own.taps, corrects)
        self.activation, self.step_limits = own.activation, own.step_limits
        self.kernels = scope.kernels

    def __call__(
        self, x: Float[Array, "tokens hidden"], state: State, batch: Batch
    ) -> tuple[Float[Array, "tokens hidden"], State]:
        """This device's term of the output, and the state after these tokens."""
        spec, chunks = self.spec, batch.chunks
        qkv, z = jnp.split(self.qkvz(x).astype(jnp.float32), [2 * spec.key_width + spec.value_width], axis=1)
        qkv, inputs = convolve(qkv, self.conv[...][:, 0].T, state.inputs, chunks)
        qkv = ACTIVATIONS[self.activation](qkv if self.conv_bias is None else qkv + self.conv_bias[...])
        q, k, v = jnp.split(qkv, [spec.key_width, 2 * spec.key_width], axis=1)
        q, k = (part.reshape(len(x), spec.key_heads, spec.key_dim) for part in (q, k))
        v, z = (part.reshape(len(x), spec.heads, spec.value_dim) for part in (v, z))

        step, strength = jnp.split(self.gates(x).astype(jnp.float32), [spec.heads], axis=1)
        step = jnp.clip(jax.nn.softplus(step + self.step_bias[...]), *self.step_limits)
        tokens = self.enter(Tokens(q, k, v, -jnp.exp(self.log_rate[...]) * step, strength), step)
        y, state = self.kernels.recur(tokens, state._replace(inputs=inputs), chunks)
        return self.out(self.leave(y, v, jax.nn.silu(z)).reshape(len(x), -1).astype(x.dtype)), state

    def enter(self, raw: Tokens, step: Gates) -> Tokens:
        """What the recurrence is given."""
        raise NotImplementedError

    def leave(self, y: Values, v: Values, gate: Values) -> Values:
        """What becomes of its output."""
        raise NotImplementedError


class DeltaNet(Recurrence):
    def __init__(self, scope: Scope, config: ModelConfig, own: RecurrentConfig) -> None:
        super().__init__(scope, config, own)
        self.norm = RmsNorm(scope / "norm", own.value_dim, config.norm_eps)  # no offset, whatever the other norms have

    def enter(self, raw: Tokens, step: Gates) -> Tokens:
        assert raw.strength is not None
        q, k = _unit_length(raw.q) * self.spec.key_dim**-0.5, _unit_length(raw.k)
        return raw._replace(q=q, k=k, strength=jax.nn.sigmoid(raw.strength))

    def leave(self, y: Values, v: Values, gate: Values) -> Values:
        return self.norm(y) * gate


class Mamba(Recurrence):
    """Its norm spans a group of heads. If a group is on several devices, that costs an all-reduce of a few numbers."""

    def __init__(self, scope: Scope, config: ModelConfig, own: RecurrentConfig) -> None:
        super().__init__(scope, config, own)
        heads, groups = split_heads(own.heads, own.key_heads, scope.shards.count)
        self.skip = _dealt(scope, "skip", heads)
        self.norm = _dealt(scope, "norm.weight", heads.times(own.value_dim))
        self.group_width, self.eps = own.heads // own.key_heads * own.value_dim, config.norm_eps
        # Where groups are spread out, the one that each device has a part of.
        self.spread = tuple(groups.rows.ravel().tolist()) if groups.held > groups.size else None
        self.shards = scope.shards

    def enter(self, raw: Tokens, step: Gates) -> Tokens:
        return raw._replace(v=raw.v * step[..., None], strength=None)

    def leave(self, y: Values, v: Values, gate: Values) -> Values:
        groups = ((y + self.skip[...][:, None] * v) * gate).reshape(len(y), self.spec.key_heads, -1)
        squares = jnp.square(groups).sum(axis=-1, keepdims=True)
        if self.spread:
            own = jnp.arange(max(self.spread) + 1) == jnp.array(self.spread)[lax.axis_index(MODEL)]
            squares = (self.shards.sum(squares * own) * own).sum(axis=-1, keepdims=True)
        normalised = groups * lax.rsqrt(squares / self.group_width + self.eps)
        return normalised.reshape(y.shape) * self.norm[...].reshape(y.shape[1:])


RECURRENCES: dict[str, type[Recurrence]] = {"delta": DeltaNet, "mamba": Mamba}


def _dealt(scope: Scope, name: str, split: Split) -> nnx.Param:
    return scope.float32(arrange([(scope.take(name, split.size), split)], axis=0), P(MODEL))


def _unit_length(x: Keys) -> Keys:
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-6)

"""What the three kinds of draft model have in common. Inside `shard_map`, one draft is:

x = ends.enter(token, state, target)
x, pools = model(x, pools, batch)
logits, state = ends.logits(x, target), ends.next_state(x)
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flax import nnx
from jaxtyping import Array, Float, Int

from jaxinfer.layers.batch import Batch
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.embedding import Embedding, Head
from jaxinfer.models.decoder import Hidden, LayerFunction


class Target(NamedTuple):
    """The parts of the target model that a head borrows."""

    embed: Embedding
    head: Head


class Ends(nnx.Module):
    """All of a draft model but its layers. A head pairs each token with a state from the position before it."""

    def enter(self, tokens: Int[Array, " tokens"], state: Hidden, target: Target) -> Array:
        """The first layer's input."""
        raise NotImplementedError

    def logits(self, x: Hidden, target: Target) -> Float[Array, "rows vocab"]:
        """From the last layer's output, over the target's ids."""
        raise NotImplementedError

    def state(self, tapped: Float[Array, "tokens taps*hidden"], target: Target) -> Hidden:
        """Where the target has computed the position."""
        return tapped

    def next_state(self, x: Hidden) -> Hidden:
        """Where it has not, the last layer's output stands in."""
        return x


class DraftModel(nnx.Module):
    """Its params are lazy. `taps` say after how many of the target's layers a head reads; a whole model has none."""

    def __init__(self, config: ModelConfig, ends: Ends, layers: Sequence[Any], taps: tuple[int, ...]) -> None:
        self.config, self.taps = config, taps
        self.ends = ends
        self.layers = nnx.List(layers)

    @property
    def pools(self) -> int:
        return len(self.layers)

    @property
    def attention_layers(self) -> list[Any]:
        return list(self.layers)

    def __call__(
        self, x: Array, pools: Sequence[Array], batch: Batch, layers: Sequence[LayerFunction]
    ) -> tuple[Hidden, tuple[Array, ...]]:
        """Each layer has a pool of its own, and `batch` has one page table. `layers` are the compiled ones."""
        pools = list(pools)
        for index, layer in enumerate(layers):
            x, pools[index] = layer(x, pools[index], batch)
        return x, tuple(pools)

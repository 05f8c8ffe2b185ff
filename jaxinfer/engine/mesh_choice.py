"""Which of the meshes that the options allow is the best for a model and the devices' memory."""

import math
from dataclasses import dataclass

import jax
from flax import nnx

from jaxinfer.errors import InvalidOption
from jaxinfer.kernels import Kernels
from jaxinfer.models import Decoder, ModelConfig, abstract_weights
from jaxinfer.parallel.mesh import DATA, ONE_DEVICE, Parallelism

WEIGHTS_SHARE = 0.75  # of a device's memory. The rest is for the least useful cache, and for a step to run


@dataclass(frozen=True)
class WeightBytes:
    """One copy of a model, by how it is sharded. Padding and repeated KV heads are left out."""

    replicated: int
    split: int
    experts: int

    @classmethod
    def of(cls, config: ModelConfig, kernels: Kernels) -> "WeightBytes":
        model = Decoder(config, abstract_weights(config), ONE_DEVICE, kernels)
        sizes = {"replicated": 0, "split": 0, "experts": 0}
        for lazy in jax.tree.leaves(nnx.state(model)):
            kind = "experts" if lazy.role == "experts" else "split" if any(lazy.spec) else "replicated"
            sizes[kind] += math.prod(lazy.shape) * lazy.dtype.itemsize
        return cls(**sizes)

    @property
    def total(self) -> int:
        return self.replicated + self.split + self.experts

    def on_a_device(self, candidate: Parallelism) -> float:
        holders = candidate.mesh.size if candidate.dp_attention else candidate.width
        return self.replicated + self.split / candidate.width + self.experts / holders


def best_mesh(candidates: list[Parallelism], config: ModelConfig, kernels: Kernels, memory: int | None) -> Parallelism:
    """Narrow, independent copies communicate least, so they win if they fit. Otherwise the largest cache does."""
    if len(candidates) == 1 or memory is None:
        return candidates[0]
    try:
        weights = WeightBytes.of(config, kernels)
    except InvalidOption:  # `quantize_skip` names modules as only the checkpoint does
        return max(candidates, key=lambda each: (each.width, not each.dp_attention))

    def room(candidate: Parallelism) -> float:
        return WEIGHTS_SHARE * memory - weights.on_a_device(candidate)

    def capacity(candidate: Parallelism) -> float:
        """Of all the ranks' caches, without repeats. Where there is no room, the least shortfall counts most."""
        distinct = candidate.mesh.shape[DATA] * min(candidate.width, config.cache_heads)
        return room(candidate) * (distinct if room(candidate) > 0 else 1)

    if not candidates[0].dp_attention and room(candidates[0]) >= 0:
        return candidates[0]
    # A hybrid's memory goes to its states, which a wide rank splits without repeats.
    unshared = [each for each in candidates if config.recurrent and not each.dp_attention and room(each) >= 0]
    return max(unshared or candidates, key=capacity)

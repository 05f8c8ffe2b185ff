"""Everything about an engine that can be settled without touching a device or reading a weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.sizes import Sizes
from jaxinfer.errors import InvalidOption
from jaxinfer.kernels import Kernels
from jaxinfer.models import Decoder, ModelConfig, abstract_weights
from jaxinfer.models.quantization import with_quantizer
from jaxinfer.parallel.mesh import candidate_meshes
from jaxinfer.sampling import initial_state

GPU_MEMORY_SHARE = 0.92  # what JAX is allowed to take
USABLE_MEMORY = 0.95  # the rest is left to fragmentation and the compiled programs
WEIGHTS_SHARE = 0.75  # above this, a wider mesh is preferred, to leave room for the cache
CPU_CACHE_TOKENS, CPU_CACHE_BYTES = 32_768, 1 << 30  # a CPU's memory is shared with everything else


class DoesNotFit(InvalidOption):
    """The model and the least useful cache need more memory than the devices have."""


@dataclass(frozen=True)
class Blueprint:
    config: ModelConfig
    mesh: Mesh
    kernels: Kernels
    model: Decoder  # its params are lazy
    sizes: Sizes

    @classmethod
    def draw(
        cls,
        config: ModelConfig,
        weights: Any,
        options: EngineOptions,
        devices: Sequence[jax.Device],
        memory: int | None = None,
    ) -> "Blueprint":
        """`memory` is the free bytes of one device, if that is known."""
        config = with_quantizer(config, options.quantize, options.quantize_skip)
        kernels = Kernels(devices[0], jnp.float32 if options.dtype == "float32" else jnp.bfloat16)
        *preferred, mesh = candidate_meshes(devices, options, config.num_experts, config.kv_heads)
        mesh = next((m for m in preferred if _suits(config, m, kernels, memory)), mesh)
        model = Decoder(config, weights, mesh, kernels)
        return cls(config, mesh, kernels, model, _choose_sizes(config, model, mesh, kernels, options, memory))


def weight_bytes(model: Decoder, mesh: Mesh) -> int:
    """What one device holds."""
    return sum(
        math.prod(NamedSharding(mesh, lazy.spec).shard_shape(lazy.shape)) * jnp.dtype(lazy.dtype).itemsize
        for lazy in jax.tree.leaves(nnx.state(model))
    )


def _suits(config: ModelConfig, mesh: Mesh, kernels: Kernels, memory: int | None) -> bool:
    try:
        model = Decoder(config, abstract_weights(config), mesh, kernels)
    except InvalidOption:
        return False
    return memory is None or weight_bytes(model, mesh) <= WEIGHTS_SHARE * memory


def _choose_sizes(
    config: ModelConfig, model: Decoder, mesh: Mesh, kernels: Kernels, options: EngineOptions, memory: int | None
) -> Sizes:
    on_cpu = kernels.platform == "cpu"
    step_tokens = options.max_step_tokens or (512 if on_cpu else 2048)
    seqs = options.max_num_seqs or min(step_tokens, 32 if on_cpu else 256)
    if seqs > step_tokens:
        raise InvalidOption(f"max_num_seqs={seqs} cannot run in steps of {step_tokens} tokens; raise max_step_tokens")
    context = options.max_model_len or config.max_positions
    if context > config.max_positions:
        raise InvalidOption(f"max_model_len={context} is more than the model's {config.max_positions} positions")

    specs = [layer.attention_spec for layer in model.layers]
    page_size = options.page_size or max(kernels.attention_backend(s).page_size(seqs, context) for s in set(specs))
    page_bytes = _bytes([kernels.pool_shape(spec, 1, page_size) for spec in specs])
    room = None
    if memory is not None:
        weights = weight_bytes(model, mesh)
        state = jax.eval_shape(partial(initial_state, seqs + 1, config.vocab_size, context))
        working = 4 * (8 * seqs * config.vocab_size + 48 * step_tokens * config.hidden_size)  # sampler and one layer
        room = int(USABLE_MEMORY * memory - weights - _bytes(state) - working) // page_bytes - 1
        if room * page_size < min(context, 256):
            raise DoesNotFit(
                f"the weights take {weights / 1e9:.1f} GB of each device's {memory / 1e9:.1f} GB, which leaves no "
                "room to run; try quantize=int8 or int4, more devices, or a smaller max_num_seqs"
            )

    pages_wanted = seqs * -(-context // page_size)
    if options.kv_cache_tokens:
        pages = -(-options.kv_cache_tokens // page_size)
    elif on_cpu or room is None:
        modest = min(CPU_CACHE_TOKENS // page_size, CPU_CACHE_BYTES // page_bytes, pages_wanted, room or pages_wanted)
        pages = max(modest, -(-(options.max_model_len or 1) // page_size))
    else:
        pages = min(room, pages_wanted)
    if room is not None and pages > room:
        raise DoesNotFit(f"a cache of {pages * page_size} tokens does not fit; there is room for {room * page_size}")

    if context > pages * page_size:
        if options.max_model_len:
            raise DoesNotFit(
                f"max_model_len={context} is more than the cache's {pages * page_size} tokens; "
                "lower it, or raise kv_cache_tokens"
            )
        context = pages * page_size
    # Padding costs a CPU as much as real tokens do, so its buckets lie closer together.
    return Sizes(context, seqs, step_tokens, page_size, pages, bucket_stride=64 if on_cpu else 1024)


def _bytes(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))

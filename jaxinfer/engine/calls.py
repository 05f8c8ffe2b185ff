"""The kernel calls that a model's step makes on one device, as probes."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.params import shard_of
from jaxinfer.engine.sizes import bucket_for
from jaxinfer.kernels.experts.weights import ExpertWeights
from jaxinfer.kernels.probes.attention import AttentionProbe, Chunk, typical_chunks
from jaxinfer.kernels.probes.base import Probe
from jaxinfer.kernels.probes.matmuls import ExpertsProbe, MatmulProbe
from jaxinfer.kernels.probes.recurrence import RecurrenceProbe
from jaxinfer.kernels.probes.routing import RoutingProbe
from jaxinfer.layers.dispatch import rows_at_once
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.moe import Experts
from jaxinfer.layers.recurrence import Recurrence

BATCH = 64


def main_buckets(engine_config: EngineConfig, batch: int = BATCH) -> list[int]:
    """The sizes of step at which kernels differ most: one token, a batch and a long prompt."""
    buckets = engine_config.sizes.token_buckets
    return sorted({1, bucket_for(min(batch, engine_config.sizes.max_num_seqs), buckets), buckets[-1]})


def distinct_calls(engine_config: EngineConfig, tokens: int, context: int) -> list[Probe]:
    """Those of a typical step of `tokens`, whose sequences have about `context` tokens cached."""
    chunks = typical_chunks(tokens, engine_config.sizes.max_num_seqs, context, engine_config.sizes.max_model_len)
    return list(dict.fromkeys(all_calls(engine_config, tokens, chunks)))


def all_calls(engine_config: EngineConfig, tokens: int, chunks: tuple[Chunk, ...]) -> Iterator[Probe]:
    """With one pass through the layers of a draft model, if there is one."""
    model, sizes = engine_config.model, engine_config.sizes

    def local(param: nnx.Param | None) -> Any:
        return (
            None if param is None else jax.tree.map(lambda lazy: shard_of(lazy, engine_config.mesh), param.get_value())
        )

    table_shape = min(tokens, sizes.max_num_seqs), sizes.pages_per_seq
    for layer, experts in ((layer, each.config.experts) for each in engine_config.models for layer in each.layers):
        if layer.attention is not None:
            yield AttentionProbe(tokens, layer.attention_spec, chunks, table_shape, sizes.page_size)
        for _, module in nnx.iter_graph(layer):
            if isinstance(module, Linear):
                yield MatmulProbe(tokens, local(module.weight))
            elif isinstance(module, Recurrence):
                yield RecurrenceProbe(tokens, module.spec, chunks, sizes.max_drafts)
            elif isinstance(module, Experts) and experts:
                yield RoutingProbe(tokens, experts, experts.count, experts.selection_bias)
                stacks = module.gate_up, module.down, module.gate_up_bias, module.down_bias
                rows = rows_at_once(module.shards, tokens)
                yield ExpertsProbe(rows, ExpertWeights(*map(local, stacks)), module.gate, experts.count, experts.top_k)
    if tokens <= sizes.max_num_seqs:  # the head takes one row a sequence
        head = model.embed.table if model.head.weight is None else model.head.weight
        yield MatmulProbe(bucket_for(tokens, sizes.row_buckets), local(head), jnp.float32)

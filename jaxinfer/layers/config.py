"""A model's architecture, in words that belong to no one family. The defaults are Llama's."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jaxinfer_convert.quantized.scheme import Scheme

from jaxinfer.kernels.routing.spec import RoutingSpec
from jaxinfer.layers.activation import Gate
from jaxinfer.layers.quantizer import Quantizer
from jaxinfer.layers.rope import LongRope, Rope
from jaxinfer.layers.vision.config import VisionConfig


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig(RoutingSpec):
    count: int
    width: int
    dense_layers: frozenset[int] = frozenset()  # these have a plain MLP instead
    bias: bool = False  # on the router and on every expert
    latent_size: int = 0  # if not 0, the experts work between projections to this size and back
    shared_width: int = 0  # of an MLP that every token goes through as well
    shared_gate: bool = False  # a learnt sigmoid scales that MLP's output
    selection_bias: bool = False  # learnt offsets that affect which experts are chosen, but not their weights
    gates_scale_input: bool = False  # an expert's gate multiplies what goes into it, not what comes out
    side_by_side: bool = False  # the router, the experts and the shared MLP each have norms of their own


class HeadSizes(NamedTuple):
    kv_heads: int
    head_dim: int


class QueryGrowth(NamedTuple):
    """Queries are scaled by `1 + rate · ln(1 + ⌊(position + 1) / period⌋)`, to keep attention sharp in a long text."""

    rate: float
    period: int


@dataclass(frozen=True, kw_only=True)
class LatentConfig:
    """Multi-head latent attention. The rotary part of a head has `ModelConfig.head_dim` entries."""

    query_rank: int  # 0: queries come straight from the hidden state
    rank: int
    plain_dim: int
    value_dim: int
    interleaved: bool  # RoPE pairs neighbours


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig:
    """Gated DeltaNet or Mamba-2, whose groups, state size and head size are `key_heads`, `key_dim` and `value_dim`."""

    kind: Literal["delta", "mamba"]
    layers: frozenset[int]  # these have it in place of attention
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    activation: str  # after it
    bias: bool = False  # on the projections
    conv_bias: bool = False
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def channels(self) -> dict[str, int]:
        """Of the convolution."""
        keys = self.key_heads * self.key_dim
        return {"q": keys, "k": keys, "v": self.heads * self.value_dim}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str  # the `model_type` of config.json
    vocab_size: int
    max_positions: int
    layers: int
    hidden_size: int
    tied: bool  # the head is the embedding table
    generates: bool = True  # false for a checkpoint that has no such head, and only embeds or classifies
    labels: int = 0  # of a classifier

    heads: int
    kv_heads: int
    head_dim: int
    attention_scale: float
    rope: Rope
    rope_interleaved: bool = False  # it pairs neighbours. Latent attention has its own setting
    long_rope: LongRope | None = None  # the engine picks `rope` from it, by the context that it is to serve
    layers_without_rope: frozenset[int] = frozenset()
    query_growth: QueryGrowth | None = None  # in those layers
    window: int | None = None
    sliding_layers: frozenset[int] = frozenset()  # those that have the window
    sliding_rope: Rope | None = None  # theirs, if it differs
    sliding_heads: HeadSizes | None = None  # theirs, if they differ
    chunked: bool = False  # their window does not slide: a token sees its own block of `window` positions
    first_sharing_layer: int | None = None  # from here on, layers have no keys or values: see `cache_owner`
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None  # what one RMSNorm of queries or keys spans
    unit_qk: bool = False  # after RoPE, each query and key head is normalised without a weight
    unit_values: bool = False  # so is each value head
    values_from_keys: bool = False  # layers without a window have one projection for both
    qkv_limit: float | None = None
    sinks: bool = False
    attention_gate: bool = False  # the sigmoid of a fourth projection scales attention's output
    latent: LatentConfig | None = None
    recurrent: RecurrentConfig | None = None
    layers_without_mixer: frozenset[int] = frozenset()  # these have neither attention nor a recurrence
    layers_without_mlp: frozenset[int] = frozenset()

    mlp_width: int
    sharing_mlp_width: int | None = None  # from `first_sharing_layer` on, if it differs
    gate: Gate
    mlp_bias: bool = False
    experts: ExpertsConfig | None = None

    norm_eps: float
    norm_offset: float = 0.0  # added to every norm's weight
    input_norms: bool = True  # each branch's input is normalised
    output_norms: bool = False  # each branch's output is

    layer_input_size: int = 0  # a token has an embedding of this size for each layer, besides its main one
    layer_scales: bool = False  # each layer ends by scaling the whole hidden state by a learnt number

    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    has_mtp: bool = False  # the checkpoint holds a head for multi-token prediction, as one layer more
    vision: VisionConfig | None = None
    lacks_tower: bool = False  # config.json describes one, but the checkpoint does not hold it
    scheme: Scheme | None = None  # how the checkpoint itself is quantised
    quantizer: Quantizer | None = None  # rounds float weights as they are read
    base: "ModelConfig | None" = None  # of an adapter that is merged into it
    notices: tuple[str, ...] = field(default=(), compare=False)  # logged when the model is loaded or converted

    @property
    def layers_without_attention(self) -> list[int]:
        absent = self.layers_without_mixer | (self.recurrent.layers if self.recurrent else frozenset())
        return [index for index in range(self.layers) if index in absent]

    @property
    def num_experts(self) -> int:
        return self.experts.count if self.experts else 0

    @property
    def cache_heads(self) -> int:
        """The parts that devices can split a token's cache into. A latent serves all heads, and cannot be split."""
        return 1 if self.latent else self.kv_heads

    def cache_owner(self, layer: int) -> int:
        """The layer whose keys and values `layer` attends to: itself, or the last of its kind that has any."""
        if self.first_sharing_layer is None or layer < self.first_sharing_layer:
            return layer
        slides = layer in self.sliding_layers
        return max(other for other in range(self.first_sharing_layer) if (other in self.sliding_layers) == slides)

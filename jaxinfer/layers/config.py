"""A model's architecture, in words that belong to no one family. The defaults are Llama's."""

from dataclasses import dataclass
from typing import Literal

from jaxinfer_convert.quantized.scheme import Scheme

from jaxinfer.layers.activation import Gate
from jaxinfer.layers.quantizer import Quantizer
from jaxinfer.layers.rope import Rope


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    top_k: int
    width: int
    dense_layers: frozenset[int] = frozenset()  # these have a plain MLP instead
    bias: bool = False  # on the router and on every expert
    shared_width: int = 0  # of an MLP that every token goes through as well
    shared_gate: bool = False  # a learnt sigmoid scales that MLP's output
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: bool = False  # learnt offsets that affect which experts are chosen, but not their weights
    groups: int = 1  # runs of consecutive experts, of which the best `top_groups` are eligible
    top_groups: int = 1
    group_top_k: int = 1  # a group scores the sum of this many of its best experts
    renormalise: bool = True  # divide the chosen scores by their sum plus `renormalise_eps`
    renormalise_eps: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class LatentConfig:
    """Multi-head latent attention. The rotary part of a head has `ModelConfig.head_dim` entries."""

    query_rank: int  # 0: queries come straight from the hidden state
    rank: int
    plain_dim: int
    value_dim: int
    interleaved: bool  # RoPE pairs neighbours


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """A CLIP tower, its projector, and the pixels that they expect."""

    folder: str  # of the tower, inside the model's
    image_size: int
    patch_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pad: bool  # pad an image to a square with the mean colour, rather than crop it
    width: int
    mlp_width: int
    heads: int
    layers: int  # those that run; the checkpoint may have more
    norm_eps: float
    activation: str
    keep_class: bool  # the class token becomes an embedding too
    projector_norms: bool

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def tokens(self) -> int:
        """Embeddings for one image."""
        return self.patches + self.keep_class


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str  # the `model_type` of config.json
    vocab_size: int
    max_positions: int
    layers: int
    hidden_size: int
    tied: bool  # the head is the embedding table

    heads: int
    kv_heads: int
    head_dim: int
    attention_scale: float
    rope: Rope
    window: int | None = None
    sliding_layers: frozenset[int] = frozenset()  # those that have the window
    sliding_rope: Rope | None = None  # theirs, if it differs
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None  # what one RMSNorm of queries or keys spans
    qkv_limit: float | None = None
    sinks: bool = False
    latent: LatentConfig | None = None

    mlp_width: int
    gate: Gate
    mlp_bias: bool = False
    experts: ExpertsConfig | None = None

    norm_eps: float
    norm_offset: float = 0.0  # added to every norm's weight
    output_norms: bool = False  # each branch's output is normalised too

    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    vision: VisionConfig | None = None
    scheme: Scheme | None = None  # how the checkpoint itself is quantised
    quantizer: Quantizer | None = None  # rounds float weights as they are read

    @property
    def num_experts(self) -> int:
        return self.experts.count if self.experts else 0

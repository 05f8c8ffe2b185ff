"""EAGLE-3 heads, as EAGLE and SpecForge save them, and as the speculators library does."""

from dataclasses import dataclass, replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jaxinfer_convert import CheckpointError
from jaxinfer_convert.checkpoint import open_checkpoint
from jaxinfer_convert.rules import Drop, Rule, Rules, Weights
from jaxtyping import Array, Float, Int

from jaxinfer.kernels import Kernels
from jaxinfer.kernels.attention.layout import AttentionSpec
from jaxinfer.layers.attention import Attention
from jaxinfer.layers.batch import Batch
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.embedding import Embedding, Head
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.mlp import Mlp
from jaxinfer.layers.norm import RmsNorm
from jaxinfer.layers.scope import REPLICATED, Lazy, Scope
from jaxinfer.models.decoder import Hidden, root_scope
from jaxinfer.models.drafters.base import DraftModel, Ends, Target
from jaxinfer.models.families import FAMILIES, llama
from jaxinfer.models.fields import Fields
from jaxinfer.models.quantization import read_scheme


@dataclass(frozen=True, kw_only=True)
class Eagle3Config:
    layer: ModelConfig
    taps: tuple[int, ...]
    target_size: int  # of the target's hidden states
    draft_vocab_size: int  # the head predicts only the commonest ids
    norm_before_residual: bool
    norm_before_fc: bool  # one norm over all the tapped states
    fc_norm: bool  # a norm for each
    norm_output: bool  # a draft's state is normalised for the next


def describes(fields: Fields) -> bool:
    named = [*fields.texts("architectures"), str(fields.values.get("speculators_model_type"))]
    return "draft_vocab_size" in fields or any("eagle3" in name.lower() for name in named)


def read(fields: Fields, target: ModelConfig) -> Eagle3Config:
    layer_fields = fields
    if speculators := "speculators_model_type" in fields:
        fields.choice("speculators_model_type", ("eagle3",))
        layer_fields = fields.section("transformer_layer_config")
    family = FAMILIES[layer_fields.choice("model_type", ("llama", "qwen3"), "llama")]
    layer = replace(family.read(layer_fields), tied=False, scheme=read_scheme(fields))
    if layer.layers != 1:
        raise fields.error(f"an EAGLE-3 head of {layer.layers} layers is not supported; it must have one")
    target_size = fields.size("target_hidden_size", layer.hidden_size)
    if (target_size, layer.vocab_size) != (target.hidden_size, target.vocab_size):
        raise fields.error(
            f"this head is for a model with a hidden size of {target_size} and {layer.vocab_size} ids, "
            f"not {target.hidden_size} and {target.vocab_size}"
        )
    return Eagle3Config(
        layer=layer,
        taps=_read_taps(fields, target.layers),
        target_size=target_size,
        draft_vocab_size=fields.size("draft_vocab_size", layer.vocab_size),
        norm_before_residual=fields.flag("norm_before_residual", speculators),
        norm_before_fc=fields.flag("norm_before_fc"),
        fc_norm=fields.flag("fc_norm"),
        norm_output=fields.flag("norm_output"),
    )


def _read_taps(fields: Fields, layers: int) -> tuple[int, ...]:
    """The older layout numbers the layers whose outputs are read, and the newer those whose inputs are."""
    key = "eagle_aux_hidden_state_layer_ids"
    outputs = fields.section("eagle_config").numbers(key)
    taps = fields.numbers(key) or tuple(layer + 1 for layer in outputs) or (2, layers // 2, layers - 3)
    if not all(tap in range(layers + 1) for tap in taps):
        raise fields.error(
            f"the head reads the states after {list(taps)} layers, but the model has {layers}; see {key}"
        )
    return tuple(map(int, taps))


def open_head(folder: Path | None, config: Eagle3Config) -> Weights:
    """With no folder, the weights are abstract."""
    tensors = open_checkpoint(folder) if folder else None
    if tensors is not None:
        offsets, wanted = tensors.get("d2t"), (config.draft_vocab_size,)
        if (offsets.shape if offsets else (config.layer.vocab_size,)) != wanted:
            raise CheckpointError(f"{folder} needs a tensor d2t of shape {list(wanted)}, to map its ids to the model's")
    return Weights(tensors, _rules(config.layer), str(folder or "the EAGLE-3 head"), config.layer.scheme)


def _rules(config: ModelConfig) -> Rules:
    """Llama's names without their `model.`, and with either name for the layer."""
    own = llama.in_layer("state_norm.weight", "hidden_norm.weight")
    rules = [rule for rule in (own, *llama.rules(config)) if isinstance(rule, Rule)]
    renamed = [
        replace(rule, source=rule.source.replace("model.layers.{layer}.", layer).removeprefix("model."))
        for layer in ("layers.0.", "midlayer.")
        for rule in rules
    ]
    return [*renamed, Drop("t2d"), Drop("*.rotary_emb.*")]


def build(
    config: Eagle3Config, weights: Weights, mesh: Mesh | AbstractMesh, kernels: Kernels, dp_attention: bool
) -> DraftModel:
    scope = root_scope(config.layer, weights, mesh, kernels, dp_attention)
    ends, layer = Eagle3Ends(scope, config), Eagle3Layer(scope / "layers" / 0, config)
    weights.check_all_used()
    return DraftModel(config.layer, ends, [layer], config.taps)


class Eagle3Ends(Ends):
    def __init__(self, scope: Scope, config: Eagle3Config) -> None:
        layer, taps, size = config.layer, len(config.taps), config.target_size
        has_table = scope.find("embed.weight") is not None or layer.hidden_size != size
        self.embed = Embedding(scope / "embed", layer) if has_table else None
        self.input_norm = RmsNorm(scope / "input_norm", taps * size, layer.norm_eps) if config.norm_before_fc else None
        self.fc_norms = nnx.List(
            [RmsNorm(scope / "fc_norm" / tap, size, layer.norm_eps) for tap in range(taps) if config.fc_norm]
        )
        self.fc = Linear.replicated(scope / "fc", taps * size, layer.hidden_size, bias=False)
        self.head = Head(scope / "head", replace(layer, vocab_size=config.draft_vocab_size))
        offsets = scope.find("d2t")
        self.id_offsets = None if offsets is None else nnx.Param(Lazy(offsets, np.dtype(np.int32), REPLICATED, "other"))
        self.norm_output = config.norm_output

    def enter(self, tokens: Int[Array, " tokens"], state: Hidden, target: Target) -> Float[Array, "tokens 2*hidden"]:
        embed = target.embed if self.embed is None else self.embed
        return jnp.concatenate([embed(tokens), state], axis=1)

    def logits(self, x: Hidden, target: Target) -> Float[Array, "rows vocab"]:
        logits = self.head(x, None)
        ids = jnp.arange(logits.shape[1]) + (0 if self.id_offsets is None else self.id_offsets[...])
        return jnp.full((len(x), target.head.config.vocab_size), -jnp.inf).at[:, ids].set(logits)

    def state(self, tapped: Float[Array, "tokens taps*hidden"], target: Target) -> Hidden:
        if self.input_norm is not None:
            tapped = self.input_norm(tapped)
        if len(self.fc_norms):
            parts = zip(self.fc_norms, jnp.split(tapped, len(self.fc_norms), axis=1), strict=True)
            tapped = jnp.concatenate([norm(part) for norm, part in parts], axis=1)
        return self.fc(tapped)

    def next_state(self, x: Hidden) -> Hidden:
        return self.head.norm(x) if self.norm_output else x


class Eagle3Layer(nnx.Module):
    """A Llama layer whose attention reads an embedding and a state side by side. Only the state goes round it."""

    def __init__(self, scope: Scope, config: Eagle3Config) -> None:
        layer = config.layer

        def norm(name: str) -> RmsNorm:
            return RmsNorm(scope / name, layer.hidden_size, layer.norm_eps)

        self.embed_norm = norm("attention_norm")
        self.state_norm = norm("state_norm")
        self.attention = Attention(scope / "attention", layer, layer.window, inputs=2 * layer.hidden_size)
        self.mlp_norm = norm("mlp_norm")
        self.mlp = Mlp(scope / "mlp", layer, layer.mlp_width)
        self.norm_before_residual = config.norm_before_residual
        self.shards = scope.shards

    @property
    def attention_spec(self) -> AttentionSpec:
        return self.attention.spec

    def __call__(self, pair: Float[Array, "tokens 2*hidden"], memory: Array, batch: Batch) -> tuple[Hidden, Array]:
        embedding, state = jnp.split(pair, 2, axis=1)
        normed = self.state_norm(state)
        term, memory = self.attention(jnp.concatenate([self.embed_norm(embedding), normed], axis=1), memory, batch)
        x = (normed if self.norm_before_residual else state) + self.shards.sum(term)
        return x + self.shards.sum(self.mlp(self.mlp_norm(x))), memory

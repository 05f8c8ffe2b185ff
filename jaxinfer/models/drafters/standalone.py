"""A draft model: a small decoder of any family, with the target's tokenizer."""

import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jaxinfer_convert.rules import Weights
from jaxtyping import Array, Float, Int

from jaxinfer.kernels import Kernels
from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.decoder import Decoder, Hidden
from jaxinfer.models.drafters.base import DraftModel, Ends, Target
from jaxinfer.models.quantization import with_quantizer
from jaxinfer.parallel.mesh import DATA, EXPERT


def build(
    config: ModelConfig, weights: Weights, mesh: Mesh | AbstractMesh, kernels: Kernels, dp_attention: bool
) -> DraftModel:
    if kernels.native_cpu and kernels.dtype == jnp.bfloat16 and not (config.scheme or config.quantizer):
        config = with_quantizer(config, "int8", skip=())  # quicker to read, and its guesses are about as good
    divides = config.num_experts % (mesh.shape[DATA] * mesh.shape[EXPERT]) == 0  # or else each rank has a copy
    decoder = Decoder(config, weights, mesh, kernels, dp_attention and divides)
    return DraftModel(config, StandaloneEnds(decoder), list(decoder.layers), taps=())


class StandaloneEnds(Ends):
    """Models of one family pad their vocabularies to different sizes."""

    def __init__(self, decoder: Decoder) -> None:
        self.embed = decoder.embed
        self.head = decoder.head

    def enter(self, tokens: Int[Array, " tokens"], state: Hidden, target: Target) -> Hidden:
        return self.embed(jnp.minimum(tokens, self.embed.config.vocab_size - 1))

    def logits(self, x: Hidden, target: Target) -> Float[Array, "rows vocab"]:
        vocab_size = target.head.config.vocab_size
        logits = self.head(x, self.embed.table)[:, :vocab_size]
        return jnp.pad(logits, ((0, 0), (0, vocab_size - logits.shape[1])), constant_values=-jnp.inf)

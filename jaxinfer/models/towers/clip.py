"""CLIP and SigLIP, which read square views of one size."""

from typing import Any

from jaxinfer_convert.rules import Rule, Rules

from jaxinfer.layers.activation import ACTIVATIONS
from jaxinfer.layers.vision.config import VisionConfig
from jaxinfer.layers.vision.framing import Framing
from jaxinfer.models.fields import Fields
from jaxinfer.models.towers.preprocessor import Colour

_NAMES = {
    "patches.{kind}": "embeddings.patch_embedding.{kind}",
    "class_token": "embeddings.class_embedding",
    "positions.weight": "embeddings.position_embedding.weight",
    "norm.{kind}": "pre_layrnorm.{kind}",
    "layers.{layer}.attention_norm.{kind}": "encoder.layers.{layer}.layer_norm1.{kind}",
    "layers.{layer}.attention.{x}.{kind}": "encoder.layers.{layer}.self_attn.{x}_proj.{kind}",
    "layers.{layer}.mlp_norm.{kind}": "encoder.layers.{layer}.layer_norm2.{kind}",
    "layers.{layer}.mlp.up.{kind}": "encoder.layers.{layer}.mlp.fc1.{kind}",
    "layers.{layer}.mlp.down.{kind}": "encoder.layers.{layer}.mlp.fc2.{kind}",
    "projector.norm.{kind}": "post_layernorm.{kind}",
}


def read(tower: Fields, framing: Framing, mean: Colour, std: Colour, projector: Any, merge: int = 1) -> VisionConfig:
    """The defaults are SigLIP's."""
    image_size, patch_size = tower.size("image_size", 224), tower.size("patch_size", 16)
    width, heads, side = tower.size("hidden_size"), tower.size("num_attention_heads"), image_size // patch_size
    if width % heads:
        raise tower.error(f"the tower's {heads} attention heads do not divide its hidden_size of {width}")
    if not side or side % merge:
        raise tower.error(f"the tower's {side} patches a side cannot be taken {merge} at a time")
    return VisionConfig(
        framing=framing,
        mean=mean,
        std=std,
        image_size=image_size,
        most_tokens=(side // merge) ** 2,
        patch_size=patch_size,
        position_side=side,
        width=width,
        mlp_width=tower.size("intermediate_size"),
        heads=heads,
        layers=tower.size("num_hidden_layers"),
        norm_eps=tower.number("layer_norm_eps", 1e-6),
        activation=tower.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
        merge=merge,
        projector=projector,
    )


def rules(*homes: str) -> Rules:
    """The tower's tensors are under the first of these prefixes that has them."""
    prefixes = [home + inner for home in homes for inner in ("vision_model.", "")]
    return [Rule(f"vision.{target}", prefix + source) for prefix in prefixes for target, source in _NAMES.items()]

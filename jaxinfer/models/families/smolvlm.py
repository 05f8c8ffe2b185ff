"""SmolVLM and Idefics3: Llama behind a SigLIP tower, which reads a picture in tiles."""

from dataclasses import replace

from jaxinfer_convert.rules import Rule, Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.vision.config import VisionConfig
from jaxinfer.layers.vision.framing import LANCZOS, Tiles
from jaxinfer.models.families import llama
from jaxinfer.models.fields import Fields
from jaxinfer.models.towers import clip, preprocessor

ARCHITECTURES: tuple[str, ...] = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")

# Checkpoints may leave out every value that equals transformers' default.
_TEXT = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "num_hidden_layers": 32}
_TOWER = {"hidden_size": 1152, "intermediate_size": 3072, "num_attention_heads": 16, "num_hidden_layers": 12}
LONGEST_SIDE = 4096


def read(fields: Fields) -> ModelConfig:
    text = fields.section("text_config").with_defaults(**_TEXT)
    text.choice("model_type", ("llama",), "llama")
    vision = _read_vision(fields) if "vision_config" in fields else None
    return replace(llama.read(text), tied=fields.flag("tie_word_embeddings"), vision=vision)


def _read_vision(fields: Fields) -> VisionConfig:
    tower, pixels = fields.section("vision_config").with_defaults(**_TOWER, patch_size=32), preprocessor.read(fields)
    side = tower.size("image_size", 224)
    if pixels.section("max_image_size").size("longest_edge", side) != side:
        raise pixels.error(f"max_image_size must have a longest_edge of {side}, as the tower's image_size is")
    if (long_side := pixels.section("size").size("longest_edge", 4 * side)) > LONGEST_SIDE:
        raise pixels.error(f"size has a longest_edge of {long_side}; the limit is {LONGEST_SIDE}")
    framing = Tiles(long_side, side, pixels.flag("do_image_splitting", True), preprocessor.resample(pixels, LANCZOS))
    merge = fields.size("scale_factor", 2)
    vision = clip.read(tower, framing, *preprocessor.statistics(pixels), projector="linear", merge=merge)
    return replace(vision, marker="<image>", placeholder=fields.count("image_token_id", 128257))


def rules(config: ModelConfig) -> Rules:
    return [
        *(replace(rule, source=rule.source.replace("model.", "model.text_model.", 1)) for rule in llama.rules(config)),
        *clip.rules("model."),
        Rule("vision.projector.out.weight", "model.connector.modality_projection.proj.weight"),
    ]

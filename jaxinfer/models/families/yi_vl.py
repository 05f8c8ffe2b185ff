"""Yi-VL: Llama behind a CLIP tower, which has a folder of its own, and a projector."""

from dataclasses import replace

from jaxinfer_convert.files import inner_path
from jaxinfer_convert.rules import Drop, Rule, Rules

from jaxinfer.layers.activation import ACTIVATIONS
from jaxinfer.layers.config import ModelConfig, VisionConfig
from jaxinfer.models.families import llama
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = (
    "LlavaLlamaForCausalLM",
    "YiVLForCausalLM",
)

_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
_TOWER = {
    "patches.weight": "embeddings.patch_embedding.weight",
    "class_token": "embeddings.class_embedding",
    "positions.weight": "embeddings.position_embedding.weight",
    "norm.{kind}": "pre_layrnorm.{kind}",
    "layers.{layer}.attention_norm.{kind}": "encoder.layers.{layer}.layer_norm1.{kind}",
    "layers.{layer}.attention.{x}.{kind}": "encoder.layers.{layer}.self_attn.{x}_proj.{kind}",
    "layers.{layer}.mlp_norm.{kind}": "encoder.layers.{layer}.layer_norm2.{kind}",
    "layers.{layer}.mlp.up.{kind}": "encoder.layers.{layer}.mlp.fc1.{kind}",
    "layers.{layer}.mlp.down.{kind}": "encoder.layers.{layer}.mlp.fc2.{kind}",
}


def read(fields: Fields) -> ModelConfig:
    if "mm_vision_tower" not in fields:
        raise fields.error("mm_vision_tower is missing; of the LLaVA layouts, only Yi-VL's is supported")
    if fields.flag("mm_use_im_start_end"):
        raise fields.error("mm_use_im_start_end is true, which is not supported")
    name = inner_path(fields.values["mm_vision_tower"], fields.path)
    if set(name) & set("{}[]*?"):  # it becomes part of the rules' patterns
        raise fields.error(f"mm_vision_tower is {name!r}; give the folder a name without brackets or wildcards")
    folder = fields.path.parent / name
    if not folder.is_dir():
        raise fields.error(
            f"{name}/config.json is missing; the vision tower must be a folder of the model, as in Yi-VL"
        )
    tower = Fields.read(folder / "config.json")
    tower = tower.section("vision_config") if "vision_config" in tower else tower
    path = folder / "preprocessor_config.json"
    pixels = Fields.read(path) if path.exists() else Fields({}, path)
    depth, selected = tower.size("num_hidden_layers"), fields.integer("mm_vision_select_layer", -2)
    vision = VisionConfig(
        folder=name,
        image_size=tower.size("image_size", 224),
        patch_size=tower.size("patch_size", 32),
        mean=pixels.numbers("image_mean", _CLIP_MEAN),
        std=pixels.numbers("image_std", _CLIP_STD),
        pad=fields.choice("image_aspect_ratio", ("pad", "square"), "square") == "pad",
        width=tower.size("hidden_size"),
        mlp_width=tower.size("intermediate_size"),
        heads=tower.size("num_attention_heads"),
        layers=selected if selected >= 0 else depth + 1 + selected,  # hidden state 0 is the first layer's input
        norm_eps=tower.number("layer_norm_eps", 1e-5),
        activation=tower.choice("hidden_act", ACTIVATIONS, "quick_gelu"),
        keep_class=fields.choice("mm_vision_select_feature", ("patch", "cls_patch"), "patch") == "cls_patch",
        projector_norms=fields.choice("mm_projector_type", ("mlp2x_gelu_Norm", "mlp2x_gelu")).endswith("_Norm"),
    )
    if not 0 <= vision.layers <= depth:
        raise fields.error(f"mm_vision_select_layer is {selected}, but the tower has {depth} layers")
    if vision.width % vision.heads:
        raise tower.error(f"{vision.heads} attention heads do not divide a hidden_size of {vision.width}")
    if len(vision.mean) != 3 or len(vision.std) != 3 or min(vision.std) <= 0:
        raise pixels.error("image_mean and image_std must each have three numbers, and image_std's must be positive")
    return replace(llama.read(fields), vision=vision)


def rules(config: ModelConfig) -> Rules:
    assert config.vision
    folder = config.vision.folder
    # The makers load the subfolder. The main shards may hold a copy, which serves if the subfolder has no weights.
    homes = [
        home + inner for home in (f"{folder}/", "model.vision_tower.vision_tower.") for inner in ("vision_model.", "")
    ]
    with_norms = {"first": 0, "first_norm": 1, "second": 3, "second_norm": 4}
    projector = with_norms if config.vision.projector_norms else {"first": 0, "second": 2}
    return [
        *(Rule(f"vision.{target}", home + source) for home in homes for target, source in _TOWER.items()),
        *(Rule(f"vision.projector.{x}.{{kind}}", f"model.mm_projector.{n}.{{kind}}") for x, n in projector.items()),
        Drop(f"{folder}/*"),  # the last layers, and often CLIP's whole text half
        Drop("model.vision_tower.*"),
        *llama.rules(config),
    ]

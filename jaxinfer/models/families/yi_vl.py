"""Yi-VL: Llama behind a CLIP tower, which has a folder of its own, and a projector."""

from dataclasses import replace

from jaxinfer_convert.files import inner_path
from jaxinfer_convert.rules import Drop, Rule, Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.vision.framing import CentreCrop
from jaxinfer.models.families import llama
from jaxinfer.models.fields import Fields
from jaxinfer.models.towers import clip, preprocessor

ARCHITECTURES: tuple[str, ...] = (
    "LlavaLlamaForCausalLM",
    "YiVLForCausalLM",
)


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
    tower = tower.with_defaults(layer_norm_eps=1e-5, hidden_act="quick_gelu", patch_size=32)
    mean, std = preprocessor.statistics(preprocessor.find(folder), preprocessor.CLIP_MEAN, preprocessor.CLIP_STD)
    pad = fields.choice("image_aspect_ratio", ("pad", "square"), "square") == "pad"
    framing = CentreCrop(tower.size("image_size", 224), tuple(int(255 * value) for value in mean) if pad else None)
    depth, selected = tower.size("num_hidden_layers"), fields.integer("mm_vision_select_layer", -2)
    keep_class = fields.choice("mm_vision_select_feature", ("patch", "cls_patch"), "patch") == "cls_patch"
    norms = fields.choice("mm_projector_type", ("mlp2x_gelu_Norm", "mlp2x_gelu")).endswith("_Norm")
    vision = clip.read(tower, framing, mean, std, projector="normed_mlp" if norms else "mlp")
    vision = replace(
        vision,
        folder=name,
        patch_bias=False,
        class_token=True,
        keep_class=keep_class,
        most_tokens=vision.most_tokens + keep_class,
        layers=selected if selected >= 0 else depth + 1 + selected,  # hidden state 0 is the first layer's input
    )
    if not 0 <= vision.layers <= depth:
        raise fields.error(f"mm_vision_select_layer is {selected}, but the tower has {depth} layers")
    return replace(llama.read(fields), vision=vision)


def rules(config: ModelConfig) -> Rules:
    assert config.vision
    folder = config.vision.folder
    # The makers load the subfolder. The main shards may hold a copy, which serves if the subfolder has no weights.
    with_norms = {"first": 0, "first_norm": 1, "second": 3, "second_norm": 4}
    projector = with_norms if config.vision.projector == "normed_mlp" else {"first": 0, "second": 2}
    return [
        *clip.rules(f"{folder}/", "model.vision_tower.vision_tower."),
        *(Rule(f"vision.projector.{x}.{{kind}}", f"model.mm_projector.{n}.{{kind}}") for x, n in projector.items()),
        Drop(f"{folder}/*"),  # the last layers, and often CLIP's whole text half
        Drop("model.vision_tower.*"),
        *llama.rules(config),
    ]

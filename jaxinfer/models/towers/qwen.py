"""The towers of Qwen2.5-VL and Qwen3-VL, which read a picture at its own size, and the M-RoPE that goes with them."""

import math
from dataclasses import replace

from jaxinfer_convert.rules import Rule, Rules

from jaxinfer.layers.activation import ACTIVATIONS
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.vision.config import VisionConfig
from jaxinfer.layers.vision.framing import BICUBIC, OwnSize
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import rope_fields
from jaxinfer.models.towers import preprocessor

_NAMES = [
    ("patches.{kind}", "patch_embed.proj.{kind}"),
    ("positions.weight", "pos_embed.weight"),
    ("layers.{layer}.attention_norm.{kind}", "blocks.{layer}.norm1.{kind}"),
    ("layers.{layer}.attention.qkv.{kind}", "blocks.{layer}.attn.qkv.{kind}"),
    ("layers.{layer}.attention.out.{kind}", "blocks.{layer}.attn.proj.{kind}"),
    ("layers.{layer}.mlp_norm.{kind}", "blocks.{layer}.norm2.{kind}"),
]
_QWEN2_5_NAMES = [
    ("layers.{layer}.mlp.{x}.{kind}", "blocks.{layer}.mlp.{x}_proj.{kind}"),
    ("projector.norm.weight", "merger.ln_q.weight"),
    ("projector.first.{kind}", "merger.mlp.0.{kind}"),
    ("projector.second.{kind}", "merger.mlp.2.{kind}"),
]
_QWEN3_NAMES = [
    ("layers.{layer}.mlp.up.{kind}", "blocks.{layer}.mlp.linear_fc1.{kind}"),
    ("layers.{layer}.mlp.down.{kind}", "blocks.{layer}.mlp.linear_fc2.{kind}"),
    *(
        (f"{target}.{ours}.{{kind}}", f"{source}.{theirs}.{{kind}}")
        for target, source in (("projector", "merger"), ("deepstack.{n}", "deepstack_merger_list.{n}"))
        for ours, theirs in (("norm", "norm"), ("first", "linear_fc1"), ("second", "linear_fc2"))
    ),
]


def read_qwen2_5(fields: Fields, text: Fields, config: ModelConfig) -> VisionConfig:
    """`fields` is the whole config.json, and `config` what its `text` part says."""
    defaults = {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14, "hidden_act": "silu"}
    tower = fields.section("vision_config").with_defaults(**defaults)
    statistics = {"image_mean": list(preprocessor.CLIP_MEAN), "image_std": list(preprocessor.CLIP_STD)}
    vision = _read(fields, tower, preprocessor.read(fields).with_defaults(**statistics))
    if not (window := tower.size("window_size", 112) // vision.block_size):
        raise tower.error(f"window_size must be at least {vision.block_size} pixels")
    sections = _sections(text, (16, 24, 24))
    if sum(sections) != config.rope.dim // 2:
        raise text.error(f"mrope_section must add up to the {config.rope.dim // 2} pairs of a head")
    return replace(
        vision,
        patch_bias=False,
        rms_norm=True,
        gated=True,
        window=window,
        full_layers=frozenset(map(int, tower.numbers("fullatt_block_indexes", (7, 15, 23, 31)))),
        rope_axes=tuple(axis for axis, pairs in enumerate(sections) for _ in range(pairs)),
    )


def read_qwen3(
    fields: Fields, text: Fields, config: ModelConfig, sections: tuple[int, ...], deepstack: bool
) -> VisionConfig:
    """As `read_qwen2_5`. `sections` is the default `mrope_section`."""
    defaults = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
    tower = fields.section("vision_config").with_defaults(**defaults)
    vision = _read(fields, tower, preprocessor.read(fields))
    tapped = tuple(map(int, tower.numbers("deepstack_visual_indexes", (8, 16, 24)))) if deepstack else ()
    if list(tapped) != sorted(set(tapped) & set(range(vision.layers))):
        raise tower.error(f"deepstack_visual_indexes must be some of the tower's {vision.layers} layers, in order")
    sections = _sections(text, sections)
    # The pairs take turns, for as long as the row and the column have any left.
    axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(config.rope.dim // 2))
    side = math.isqrt(tower.size("num_position_embeddings", 2304))
    return replace(vision, position_side=side, deepstack=tapped, rope_axes=axes)


def rules(config: ModelConfig) -> Rules:
    names = _NAMES + (_QWEN2_5_NAMES if config.vision and config.vision.gated else _QWEN3_NAMES)
    return [
        Rule(f"vision.{target}", home + source) for home in ("model.visual.", "visual.") for target, source in names
    ]


def _read(fields: Fields, tower: Fields, pixels: Fields) -> VisionConfig:
    patch, merge = tower.size("patch_size"), tower.size("spatial_merge_size", 2)
    frames, width, heads = tower.size("temporal_patch_size", 2), tower.size("hidden_size"), tower.size("num_heads", 16)
    if width % (4 * heads):
        raise tower.error(f"the tower's hidden_size of {width} must be a multiple of 4 times its {heads} heads")
    for key, value in (("patch_size", patch), ("merge_size", merge), ("temporal_patch_size", frames)):
        if pixels.size(key, value) != value:
            raise pixels.error(f"{key} is {pixels.size(key)}, but the tower's is {value}")
    size = pixels.section("size")
    least = pixels.size("min_pixels", size.size(size.spelling("shortest_edge", "min_pixels"), 56 * 56))
    most = pixels.size("max_pixels", size.size(size.spelling("longest_edge", "max_pixels"), 28 * 28 * 1280))
    framing = OwnSize(patch * merge, least, most, preprocessor.resample(pixels, BICUBIC))
    mean, std = preprocessor.statistics(pixels)
    return VisionConfig(
        framing=framing,
        mean=mean,
        std=std,
        image_size=None,
        most_tokens=framing.most_blocks,
        patch_size=patch,
        frames=frames,
        rope_theta=tower.section("rope_parameters").number("rope_theta", 10000.0),
        width=width,
        mlp_width=tower.size("intermediate_size"),
        heads=heads,
        layers=tower.size("depth"),
        norm_eps=1e-6,
        activation=tower.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
        fused_qkv=True,
        merge=merge,
        projector="merger",
        marker="<|image_pad|>",
        placeholder=fields.count("image_token_id", 151655),
    )


def _sections(text: Fields, default: tuple[int, ...]) -> tuple[int, ...]:
    sections = rope_fields(text).numbers("mrope_section", default)
    if len(sections) != 3 or any(pairs < 0 or pairs != int(pairs) for pairs in sections):
        raise text.error(f"mrope_section is {list(sections)}, but must count the pairs for time, rows and columns")
    return tuple(map(int, sections))

"""Qwen3.5 and 3.6, dense or with experts: Qwen3-Next with its input projections stored apart, and Qwen3-VL's tower."""

from dataclasses import replace

from jaxinfer_convert.rules import Drop, Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import qwen3_next
from jaxinfer.models.families.llama import cut_rules, in_layer
from jaxinfer.models.fields import Fields
from jaxinfer.models.towers import qwen

ARCHITECTURES: tuple[str, ...] = (
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
)


def read(fields: Fields) -> ModelConfig:
    text = fields.text_model()
    config = _read_text(text)
    vision = qwen.read_qwen3(fields, text, config, (11, 11, 10), deepstack=False) if "vision_config" in fields else None
    return replace(config, tied=fields.flag("tie_word_embeddings", text.flag("tie_word_embeddings")), vision=vision)


def _read_text(text: Fields) -> ModelConfig:
    if "moe_intermediate_size" not in text:
        return qwen3_next.read_dense(text)
    # Every layer has experts, whose weights are renormalised, whatever the keys of earlier families say.
    fixed = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [], "intermediate_size": 1}
    text = text.with_values(**fixed).with_defaults(num_experts_per_tok=8)
    return qwen3_next.with_experts(qwen3_next.read_dense(text), text)


def rules(config: ModelConfig) -> Rules:
    assert config.recurrent
    text = [
        *cut_rules("recurrence.{}.weight", "linear_attn.in_proj_qkv.weight", config.recurrent.channels),
        in_layer("recurrence.z.weight", "linear_attn.in_proj_z.weight"),
        in_layer("recurrence.step.weight", "linear_attn.in_proj_a.weight"),
        in_layer("recurrence.strength.weight", "linear_attn.in_proj_b.weight"),
        *qwen3_next.shared_rules(config),
    ]
    wrapped = [replace(rule, source=rule.source.replace("model.", "model.language_model.", 1)) for rule in text]
    return [*wrapped, *text, *(qwen.rules(config) if config.vision else [Drop("model.visual.*")])]

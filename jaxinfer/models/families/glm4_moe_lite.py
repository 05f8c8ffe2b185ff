"""GLM-4.7-Flash: DeepSeek-V3 with other defaults."""

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import deepseek_v3
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("Glm4MoeLiteForCausalLM",)

DEFAULTS = {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
}

rules = deepseek_v3.rules


def read(fields: Fields) -> ModelConfig:
    own = {"q_lora_rank": 768, "first_k_dense_replace": 1, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8}
    return deepseek_v3.read(fields.with_defaults(**DEFAULTS, **own))
